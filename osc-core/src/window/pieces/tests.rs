//! Random layouts, and their pairing, against a list of every element.

use std::ptr;

use fastrand::Rng;

use super::*;
use crate::ErrorKind;
use crate::memory::reduction::{Kernel, Op, Scalar};

/// A layout of `len` elements, with their offsets. Its numbers are small, so blocks often merge.
fn random_layout(rng: &mut Rng, len: usize, depth: usize) -> (Layout, Vec<isize>) {
    let (mut layout, mut cells) = (Layout::default(), Vec::<isize>::new());
    while cells.len() < len {
        let room = len - cells.len();
        let block = rng.usize(1..=room.min(if depth == 0 { 3 } else { 6 }));
        let count = rng.usize(..=(room / block).min(4));
        let offset = cells.last().map_or(0, |last| last + 1) + rng.isize(-2..=2);
        let stride = rng.isize(-6..=9);
        let mut inner = Vec::from_iter(0..block as isize);
        if depth == 0 || rng.bool() {
            layout.push(offset, block, count, stride).unwrap();
        } else {
            let copied;
            (copied, inner) = random_layout(rng, block, depth - 1);
            layout.push_copies(&copied, offset, count, stride).unwrap();
        }
        for copy in 0..count as isize {
            cells.extend(inner.iter().map(|cell| offset + copy * stride + cell));
        }
        if rng.u8(..8) == 0 {
            layout = layout.at(3);
            cells.iter_mut().for_each(|cell| *cell += 3);
        }
    }
    (layout, cells)
}

/// Each byte's offset in the target, the source and the result, in the order transferred.
fn expand(layouts: &Layouts<'_>) -> [Vec<isize>; 3] {
    let kernel = Kernel::new(Scalar::U8, Op::Sum).unwrap();
    let operation = Operation::get_accumulate(kernel, ptr::null(), ptr::null_mut());
    let mut sides = [const { Vec::new() }; 3];
    for Descriptor { target, source, source_stride, result, result_stride, .. } in
        zip(operation, layouts, 0)
    {
        assert!(target.block != 0 && target.count != 0);
        let starts = [target.offset, source.addr(), result.addr()];
        let strides = [target.stride, source_stride, result_stride];
        for ((side, start), stride) in sides.iter_mut().zip(starts).zip(strides) {
            let blocks = (0..target.count as isize).map(|index| start as isize + index * stride);
            side.extend(blocks.flat_map(|block| (block..).take(target.block)));
        }
    }
    sides
}

fn offsets(layout: &Layout) -> Vec<isize> {
    let [target, ..] = expand(&Layouts::new(layout, layout));
    target
}

#[test]
fn three_random_layouts_are_paired_element_by_element() {
    for seed in 0..5_000 {
        let mut rng = Rng::with_seed(seed);
        let (len, scale) = (rng.usize(1..40), rng.usize(1..4));
        let sides = [(); 3].map(|()| random_layout(&mut rng, len, 2));
        let [(target, _), (source, _), (result, _)] = &sides;
        let found = expand(&Layouts::new(source, target).with_result(result).in_units_of(scale));
        for ((layout, cells), found) in sides.iter().zip(found) {
            let bytes = cells.iter().flat_map(|cell| (cell * scale as isize..).take(scale));
            assert_eq!(found, Vec::from_iter(bytes), "seed {seed}");
            // Bounds are all that keeps an operation inside its buffers.
            let (least, most) = (found.iter().min().unwrap(), found.iter().max().unwrap());
            assert_eq!(layout.bounds(scale), *least as i128..*most as i128 + 1, "seed {seed}");
            assert_eq!(layout.len(), len, "seed {seed}");
            let is_whole = |run: &Run| run.block.is_multiple_of(layout.granule());
            assert!(layout.runs.iter().all(is_whole), "seed {seed}");
        }
    }
}

#[test]
fn a_random_subarray_covers_its_box_in_row_major_order() {
    for seed in 0..2_000 {
        let mut rng = Rng::with_seed(seed);
        let array: Vec<usize> = (0..rng.usize(..5)).map(|_| rng.usize(1..6)).collect();
        let sizes: Vec<usize> = array.iter().map(|&all| rng.usize(..=all)).collect();
        let starts: Vec<usize> =
            array.iter().zip(&sizes).map(|(a, s)| rng.usize(..=a - s)).collect();
        let mut cells = vec![0];
        for axis in 0..array.len() {
            let along = |outer: &isize| {
                (outer * array[axis] as isize + starts[axis] as isize..).take(sizes[axis])
            };
            cells = cells.iter().flat_map(along).collect();
        }
        assert_eq!(
            offsets(&Layout::subarray(&array, &sizes, &starts).unwrap()),
            cells,
            "seed {seed}"
        );
    }
}

#[test]
fn evenly_spaced_blocks_make_one_transfer_however_they_are_given() {
    let indexed = Layout::indexed((0..1000).map(|index| (5 * index, 2))).unwrap();
    let (boxed, dense) = (
        Layout::subarray(&[10, 100, 4], &[10, 100, 2], &[0; 3]).unwrap(),
        Layout::contiguous(2000),
    );
    for layouts in [Layouts::new(&dense, &indexed), Layouts::new(&indexed, &boxed)] {
        assert_eq!(zip(Operation::put(ptr::null()), &layouts, 0).count(), 1);
    }
}

#[test]
fn a_layout_that_cannot_exist_is_refused() {
    const HALF: usize = 1 << 63;
    for (made, kind) in [
        (Layout::strided(HALF, 2, 2), ErrorKind::Range),
        (Layout::strided(5, 1, HALF / 4), ErrorKind::Range),
        (Layout::strided(1, 1, HALF), ErrorKind::Range),
        (Layout::indexed([(0, HALF - 1), (0, 1)]), ErrorKind::Range),
        (Layout::subarray(&[HALF, 4], &[1, 1], &[0, 0]), ErrorKind::Range),
        (Layout::subarray(&[4], &[2], &[3]), ErrorKind::Argument),
        (Layout::subarray(&[4], &[2], &[usize::MAX]), ErrorKind::Argument),
        (Layout::subarray(&[4, 4], &[2], &[0, 0]), ErrorKind::Argument),
    ] {
        assert_eq!(made.unwrap_err().kind(), kind);
    }
}
