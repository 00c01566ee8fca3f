//! Random layouts, and their pairing, against a list of every element.

use std::ptr;

use fastrand::Rng;

use super::*;
use crate::ErrorKind;
use crate::memory::layout::Layout;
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

/// `items` times `len` elements: copies of one item, which may overlap, or plain blocks.
fn random_array(rng: &mut Rng, len: usize, items: usize) -> (Layout, Vec<isize>) {
    let (item, cells) = match rng.u8(..4) {
        0 => return (Layout::contiguous(len * items), Vec::from_iter(0..(len * items) as isize)),
        1 => {
            let cells = Vec::from_iter((0..).step_by(2).take(len * items));
            return (Layout::strided(len * items, 1, 2).unwrap(), cells);
        }
        _ => random_layout(rng, len, 1),
    };
    let (mut layout, stride) = (Layout::default(), rng.isize(-40..60));
    layout.push_copies(&item, 5, items, stride).unwrap();
    let copy = |index| cells.iter().map(move |cell| 5 + index * stride + cell);
    (layout, (0..items as isize).flat_map(copy).collect())
}

/// The bytes by their offset on one side. Those at one offset stay in the order transferred.
fn by_offset(sides: &[Vec<isize>; 3], side: usize) -> Vec<[isize; 3]> {
    let mut bytes = Vec::from_iter((0..sides[0].len()).map(|at| sides.each_ref().map(|it| it[at])));
    bytes.sort_by_key(|offsets| offsets[side]);
    bytes
}

fn elements(layout: &Layout) -> Vec<isize> {
    layout.blocks().flat_map(|(start, len)| (start..).take(len)).collect()
}

#[test]
fn three_random_layouts_are_paired_element_by_element() {
    let mut reordered = 0;
    for seed in 0..5_000 {
        let mut rng = Rng::with_seed(seed);
        let (len, scale) = (rng.usize(1..40), rng.usize(1..4));
        let (items, is_array) = (rng.usize(1..50), seed % 3 == 0);
        let sides = [(); 3].map(|()| match is_array {
            true => random_array(&mut rng, len % 12 + 1, items),
            false => random_layout(&mut rng, len, 2),
        });
        let len = sides[0].1.len();
        let [(target, _), (source, _), (result, _)] = &sides;
        let found = expand(&Layouts::new(source, target).with_result(result).in_units_of(scale));
        let bytes = |cell: &isize| (cell * scale as isize..).take(scale);
        let expected = sides.each_ref().map(|side| Vec::from_iter(side.1.iter().flat_map(bytes)));
        for side in 0..3 {
            assert_eq!(by_offset(&found, side), by_offset(&expected, side), "seed {seed}");
        }
        reordered += usize::from(found != expected);
        for ((layout, cells), found) in sides.iter().zip(found) {
            // Bounds are all that keeps an operation inside its buffers.
            let (least, most) = (found.iter().min().unwrap(), found.iter().max().unwrap());
            assert_eq!(layout.bounds(scale), *least as i128..*most as i128 + 1, "seed {seed}");
            assert_eq!(layout.len(), len, "seed {seed}");
            let is_whole = |(_, block): (isize, usize)| block.is_multiple_of(layout.granule());
            assert!(layout.blocks().all(is_whole), "seed {seed}");
            assert_eq!(&elements(layout), cells, "seed {seed}");
            let short = rng.usize(..=len);
            assert_eq!(elements(&layout.prefix(short).unwrap()), cells[..short], "seed {seed}");
            assert_eq!(&elements(&layout.prefix(len + 1).unwrap()), cells, "seed {seed}");
            let (start, block) = layout.blocks().next().unwrap();
            let starts = [block, block + 1].map(|len| layout.prefix(len).unwrap().as_block());
            let goes_on = cells.get(block).is_none_or(|&next| next == start + block as isize);
            assert!(starts[0] == Some(start) && (goes_on || starts[1].is_none()), "seed {seed}");
        }
    }
    assert!(reordered > 100, "only {reordered} were taken field by field");
}

#[test]
fn an_array_of_structs_costs_by_its_type() {
    const COUNT: usize = 1 << 40;
    let (item, mut array) =
        (Layout::indexed([(0, 8), (12, 4), (24, 16)]).unwrap(), Layout::default());
    array.push_copies(&item, 0, COUNT, 48).unwrap();
    let mut arrays = Layout::default();
    arrays.push_copies(&array, 0, 1000, 49 * COUNT as isize).unwrap();
    let short = arrays.prefix(28 * COUNT * 500 + 10).unwrap();
    assert_eq!(short.bounds(1), 0..49 * COUNT as i128 * 500 + 14);

    let (some, packed) = (array.prefix(28 * 17_000).unwrap(), Layout::contiguous(28 * 17_000));
    for layouts in [Layouts::new(&some, &some), Layouts::new(&packed, &some)] {
        assert_eq!(zip(Operation::put(ptr::null()), &layouts, 0).count(), 3 * 100);
    }

    let (long, mut few) =
        (Layout::indexed([(0, COUNT), (COUNT + 1, COUNT + 1)]).unwrap(), Layout::default());
    few.push_copies(&long, 0, 5, 3 * COUNT as isize).unwrap();
    let fine = Layout::strided(few.len(), 1, 2).unwrap();
    assert_eq!(zip(Operation::put(ptr::null()), &Layouts::new(&few, &fine), 0).count(), 10);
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
            elements(&Layout::subarray(&array, &sizes, &starts).unwrap()),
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
