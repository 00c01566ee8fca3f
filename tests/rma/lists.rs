//! Index lists.

use anyhow::Result;
use osc_core::{Element, ErrorKind, Layout, Number, Op, World};
use osc_tests::{Arena, Flavor, Job, Transport, on_threads, same};

use crate::{batches, everywhere, mixed, neighbours, refused, with_stats};

const LEN: usize = 3000;

/// Long enough for several batches, with many repeats.
fn indices(seed: usize, count: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| rng.usize(..LEN)).collect()
}

fn copies<T: Element + PartialEq + std::fmt::Debug>(
    world: &World,
    count: usize,
    value: fn(usize) -> T,
) -> Result<()> {
    Arena::<T>::each(world, Flavor::ALL, LEN, |window| {
        let (epoch, (_, peer), list) = (window.lock_all()?, neighbours(world), indices(1, count));
        let (at, data) = (
            Vec::from_iter(list.iter().map(|&it| window.at(it))),
            Vec::from_iter((0..count).map(value)),
        );
        let mut model = osc_core::bytemuck::zeroed_vec(LEN);
        list.iter().zip(&data).for_each(|(&index, &value)| model[index] = value);
        epoch.scatter(&data, peer, &at)?;
        epoch.flush(peer)?;
        let mut found = vec![T::zeroed(); count];
        epoch.gather(&mut found, peer, &at)?;
        same(&found, &Vec::from_iter(list.iter().map(|&index| model[index])))?;
        epoch.scatter(&[value(7)], peer, &at)?;
        epoch.flush(peer)?;
        same(&epoch.request_gather(found, peer, &at)?.wait()?, &vec![value(7); count])
    })
}

#[test]
fn elements_of_any_size_are_scattered_and_gathered_and_the_last_of_a_repeat_stays() {
    mixed(3).run(|world| {
        copies(world, 20_000, |at| at as u64)?;
        copies(world, 5000, |at| at as u32)?;
        copies(world, 5000, |at| [at as u8; 3])?;
        copies(world, 500, |at| [at as u16; 128])?;
        copies(world, 50, |at| [at as u16; 129])
    });
}

/// Every thread of every rank draws tickets from the same counters, between plain atomics.
fn tickets<T: Number + Into<f64>>(world: &World, one: T, is_locked: bool) -> Result<()> {
    const COUNT: usize = 6000;
    Arena::<T>::each(world, Flavor::BASIC, LEN, |window| {
        let (epoch, drawn) = (window.lock_all()?, std::sync::Mutex::new(vec![0.0; LEN]));
        if is_locked {
            epoch.accumulate(Op::Sum, &[T::zeroed(); 64], 0, 0)?;
        }
        on_threads(2, |thread| {
            let (list, mut old) = (indices(2 * world.rank() + thread, COUNT), vec![one; COUNT]);
            let (first, rest) = old.split_at_mut(1);
            first[0] = epoch.fetch_op(Op::Sum, one, 0, list[0])?;
            epoch.scatter_get_accumulate(Op::Sum, &[one], rest, 0, &list[1..])?;
            let mut drawn = drawn.lock().unwrap();
            list.iter().zip(old).for_each(|(&index, ticket)| drawn[index] += ticket.into());
            Ok(epoch.scatter_accumulate(Op::Sum, &[one; COUNT], 1, &list)?)
        })?;
        epoch.unlock()?;
        let (mut drawn, mut counts) = (drawn.into_inner().unwrap(), vec![0.0; LEN]);
        world.all_reduce(Op::Sum, &mut drawn)?;
        (0..2 * world.size())
            .flat_map(|seed| indices(seed, COUNT))
            .for_each(|index| counts[index] += 1.0);
        same(&drawn, &Vec::from_iter(counts.iter().map(|count| count * (count - 1.0) / 2.0)))?;
        let own = Vec::from_iter(window.contents()?.into_iter().map(Into::into));
        if world.rank() < 2 { same(&own, &counts) } else { Ok(()) }
    })
}

#[test]
fn accumulating_lists_are_atomic_against_each_other_and_single_atomics() {
    everywhere(3).transports([Transport::Shm, Transport::Mixed]).run(|world| {
        [false, true].into_iter().try_for_each(|is_locked| {
            tickets(world, 1u32, is_locked)?;
            tickets(world, 1f64, is_locked)?;
            tickets(world, 1u8, is_locked)
        })
    });
}

#[test]
fn a_bad_list_is_refused_by_name_and_changes_nothing() {
    mixed(3).run(|world| {
        Arena::<u64>::each(world, Flavor::BASIC, 10, |window| {
            let (epoch, mut found) = (window.lock_all()?, [5; 3]);
            for target in 0..3 {
                for bad in [10, usize::MAX / 8 + 1, usize::MAX] {
                    let (list, words) = ([1, bad, 2], format!("index {bad}, at place 1 of the list, is outside rank {target}'s window of 10"));
                    refused(epoch.scatter(&[1], target, &list), ErrorKind::Range, &words);
                    refused(epoch.gather(&mut found, target, &list), ErrorKind::Range, &words);
                    refused(epoch.request_scatter_accumulate(Op::Sum, vec![1; 3], target, &list), ErrorKind::Range, &words);
                }
                refused(epoch.scatter(&[1, 2], target, &[0; 3]), ErrorKind::Argument, "2 values");
                refused(epoch.gather(&mut found, target, &[0; 2]), ErrorKind::Argument, "2 indices cannot fill 3");
                epoch.scatter(&[], target, &[])?;
                let (row, layout) = (Layout::contiguous(4), Layout::indexed([(1, 1), (2, 1), (40, 1), (0, 1)])?);
                refused(epoch.put_layout(&[1; 4], &row, target, 0, &layout), ErrorKind::Range, "elements 40..41 are");
            }
            refused(epoch.scatter(&[1], 3, &[0]), ErrorKind::Rank, "rank 3");
            epoch.unlock()?;
            world.barrier()?;
            assert_eq!((found, window.contents()?), ([5; 3], vec![0; 10]));
            Ok(())
        })
    });
}

#[test]
fn a_list_that_leaves_its_region_of_a_dynamic_window_changes_nothing() {
    mixed(3).run(|world| {
        let (window, (_, peer)) =
            (Arena::<u64>::new(world, Flavor::Dynamic, 4)?, neighbours(world));
        let epoch = window.lock_all()?;
        epoch.scatter(&[1], peer, &[window.at(0), window.at(4)])?;
        refused(epoch.unlock(), ErrorKind::Range, "not within one region");
        world.barrier()?;
        same(&window.contents()?, &[0; 4])
    });
}

#[test]
fn a_window_of_word_atomics_takes_lists_of_words_only() {
    mixed(3).run(|world| {
        let (words, bytes) = (
            world.window().word_atomics(true).allocate::<u64>(4)?,
            world.window().word_atomics(true).allocate::<u8>(4)?,
        );
        let (epoch, mut old) = (words.lock_all()?, [9; 3]);
        epoch.scatter_accumulate(Op::Sum, &[1], 2, &[3, 0, 3])?;
        epoch.flush(2)?;
        world.barrier()?;
        epoch.scatter_get_accumulate(Op::NoOp, &[], &mut old, 2, &[3, 1, 0])?;
        refused(
            bytes.lock_all()?.scatter_accumulate(Op::Sum, &[1], 2, &[0]),
            ErrorKind::Operation,
            "promised",
        );
        same(&old, &[6, 0, 3])
    });
}

#[test]
fn a_list_travels_over_tcp_in_four_bytes_for_each_index() {
    with_stats(Job::new(2).transports([Transport::Tcp]), |world| {
        let (window, list) = (world.allocate::<u64>(LEN)?, indices(1, 160_000));
        let epoch = window.lock_all()?;
        let sent = batches(world, || {
            Ok(epoch.scatter_accumulate(Op::Sum, &[1], 1 - world.rank(), &list)?)
        })?;
        assert!((9..=10).contains(&sent), "{sent} batches");
        Ok(())
    });
}
