//! Distributed arrays.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use osc_core::Distribution::{self, Block, Cyclic, Whole};
use osc_core::{Array, ErrorKind, LockKind, Op, World};
use osc_tests::{Job, Transport, on_threads, same};

use crate::{mixed, refused};

const DISTRIBUTIONS: [Distribution; 4] = [Block, Cyclic(1), Cyclic(3), Whole];

fn range(rng: &mut Rng, len: usize) -> Range<usize> {
    let start = rng.usize(..=len);
    start..rng.usize(start..=len)
}

/// The ranks take turns at random operations, which all of them play on a model.
fn play(world: &World, shape: [usize; 2], distribution: [Distribution; 2]) -> Result<()> {
    let (number, len) = (|[row, column]: [usize; 2]| row * shape[1] + column, shape[0] * shape[1]);
    let mut array = Array::from_fn(world, shape, distribution, number)?;
    let (mut model, rng) = (Vec::from_iter(0..len), &mut Rng::with_seed(len as u64));
    let mut epoch = array.window().fence()?;
    for step in 0..14 {
        let tile = shape.map(|len| range(rng, len));
        let cells: Vec<[usize; 2]> = match step % 7 {
            0..3 => {
                tile[0].clone().flat_map(|row| tile[1].clone().map(move |it| [row, it])).collect()
            }
            _ => {
                (0..rng.usize(..=len.min(40))).map(|_| shape.map(|len| rng.usize(..len))).collect()
            }
        };
        let data = Vec::from_iter(cells.iter().map(|_| rng.usize(..1000)));
        let (mut expected, mut found) = (Vec::new(), data.clone());
        for (&cell, &value) in cells.iter().zip(&data) {
            let old = model[number(cell)];
            model[number(cell)] =
                [old, value, old + value, old, value, old + value, old + value][step % 7];
            expected.push(if [0, 3, 6].contains(&(step % 7)) { old } else { value });
        }
        if world.rank() == step % world.size() {
            match step % 7 {
                0 => array.get(&epoch, &mut found, tile)?,
                1 => array.put(&epoch, &data, tile)?,
                2 => array.accumulate(&epoch, Op::Sum, &data, tile)?,
                3 => array.gather(&epoch, &mut found, &cells)?,
                4 => array.scatter(&epoch, &data, &cells)?,
                5 => array.scatter_accumulate(&epoch, Op::Sum, &data, &cells)?,
                _ => array.scatter_get_accumulate(&epoch, Op::Sum, &data, &mut found, &cells)?,
            }
            same(&found, &expected)?;
        }
        epoch.next_phase()?;
    }
    epoch.end()?;
    let own = Vec::from_iter(array.local_indices());
    assert!(
        own.iter().enumerate().all(|(at, &it)| array.locate(it).ok() == Some((world.rank(), at)))
    );
    assert_eq!(world.all_gather(&own)?.len(), len);
    let expected = Vec::from_iter(own.into_iter().map(|it| model[number(it)]));
    array.with_local(|part| same(part, &expected))??;
    Ok(array.free().map_err(osc_core::Error::from)?)
}

#[test]
fn tiles_and_lists_agree_with_a_model_in_every_distribution() {
    for ranks in [3, 4] {
        mixed(ranks).paths([None::<osc_core::Path>]).run(|world| {
            let mut pairs =
                DISTRIBUTIONS.into_iter().flat_map(|it| DISTRIBUTIONS.map(|other| [it, other]));
            pairs.try_for_each(|pair| {
                [[13, 22], [2, 1], [0, 5]].into_iter().try_for_each(|it| play(world, it, pair))
            })
        });
    }
}

#[test]
fn a_long_vector_takes_ranges_and_lists_from_many_threads() {
    const LEN: usize = 100_003;
    mixed(3).run(|world| {
        [Block, Cyclic(1), Cyclic(1000)].into_iter().try_for_each(|distribution| {
            let array = Array::from_fn(world, LEN, distribution, |index| index)?;
            let (epoch, backwards) = (array.lock_all()?, Vec::from_iter((0..LEN).rev()));
            on_threads(2, |_| {
                Ok(array.scatter_accumulate(&epoch, Op::Sum, &backwards, &backwards)?)
            })?;
            epoch.flush_all()?;
            world.barrier()?;
            let (mut whole, mut listed) = (vec![0; LEN - 1], vec![0; LEN]);
            array.get(&epoch, &mut whole, 1..LEN)?;
            array.gather(&epoch, &mut listed, &backwards)?;
            same(&whole, &Vec::from_iter((1..LEN).map(|index| 7 * index)))?;
            same(&listed, &Vec::from_iter(backwards.iter().map(|index| 7 * index)))?;
            Ok(world.barrier()?)
        })
    });
}

#[test]
fn a_ranks_own_part_is_a_slice_and_an_ndarray_view() {
    Job::new(4).run(|world| {
        let mut array =
            Array::from_fn(world, [4, 5], [Block, Cyclic(2)], |[row, column]| 10 * row + column)?;
        let (rows, columns) = (2 * (world.rank() / 2), [&[0, 1, 4][..], &[2, 3]][world.rank() % 2]);
        assert_eq!(array.local_shape(), [2, columns.len()]);
        array.with_local_view(|mut view| {
            assert_eq!(
                (view.dim(), view[[1, 1]]),
                ((2, columns.len()), 10 * (rows + 1) + columns[1])
            );
            view.row_mut(1).fill(0);
        })?;
        let first_row = columns.iter().map(|column| 10 * rows + column);
        let parts = array.read_only()?;
        same(parts.local(), &Vec::from_iter(first_row.chain(vec![0; columns.len()])))?;
        Ok(parts.end()?)
    });
}

#[test]
fn a_bad_shape_index_or_epoch_is_refused_and_changes_nothing() {
    Job::new(2).transports([Transport::Tcp]).run(|world| {
        refused(Array::<u8>::new(world, 4, Cyclic(0)), ErrorKind::Argument, "blocks of 0");
        refused(
            Array::<u8>::new(world, 4 + world.rank(), Block),
            ErrorKind::Mismatch,
            "an array of 5 x u8",
        );
        refused(
            Array::<u8, _>::new(world, [1 << 40; 2], [Block; 2]),
            ErrorKind::Resource,
            "no array can have",
        );
        let (array, other) =
            (Array::<f32, _>::new(world, [4, 4], [Block; 2])?, world.allocate::<f32>(16)?);
        refused(
            array.put(&*other.lock_all()?, &[1.0], [0..1, 0..1]),
            ErrorKind::Sync,
            "another window's",
        );
        refused(
            array.put(&*array.window().lock(0, LockKind::Shared)?, &[1.0], [0..1, 0..1]),
            ErrorKind::Sync,
            "lock_all or a fence",
        );
        let epoch = array.lock_all()?;
        refused(
            array.put(&epoch, &[1.0; 5], [0..5, 0..1]),
            ErrorKind::Range,
            "[0..5, 0..1] is outside an array of [4, 4]",
        );
        refused(
            array.put(&epoch, &[1.0; 5], [0..4, 0..1]),
            ErrorKind::Argument,
            "has 4 elements, and the buffer 5",
        );
        refused(
            array.scatter(&epoch, &[1.0], &[[0, 0], [0, 4]]),
            ErrorKind::Range,
            "index [0, 4], at place 1",
        );
        refused(array.scatter(&epoch, &[1.0; 2], &[[0, 0]; 3]), ErrorKind::Argument, "2 values");
        refused(
            array.accumulate(&epoch, Op::BitOr, &[1.0], [0..1, 0..1]),
            ErrorKind::Operation,
            "BitOr",
        );
        refused(array.locate([4, 0]), ErrorKind::Range, "index [4, 0]");
        epoch.unlock()?;
        world.barrier()?;
        same(&array.window().local().to_vec(), &[0.0; 8])
    });
}
