//! A bad argument gets an error that names it, and changes no memory.

use osc_core::ErrorKind::{Argument, Mismatch, Range, Rank, Resource};
use osc_core::{COUNTERS, Epoch, Error, Layout, LockKind, Op, Result};
use osc_tests::{Arena, Flavor, Job, same};

use crate::{mixed, neighbours, refused};

/// Tries every operation on one element, with buffers that must come back untouched.
fn every_operation(epoch: &Epoch<u64>, target: usize, at: usize) -> Vec<Result<()>> {
    let (one, mut into) = (Layout::contiguous(1), [7]);
    let hands_back = |started: Result<_, osc_core::Refused<Vec<u64>>>| {
        started.map(drop::<osc_core::Request<_>>).map_err(|refused| {
            let (error, buffer) = refused.into_parts();
            assert_eq!(buffer, [7]);
            error
        })
    };
    let results = vec![
        epoch.put(&[7], target, at),
        epoch.get(&mut into, target, at),
        epoch.put_notify(&[7], target, at, 0),
        epoch.put_layout(&[7], &one, target, at, &one),
        epoch.get_layout(&mut into, &one, target, at, &one),
        epoch.accumulate(Op::Sum, &[7], target, at),
        epoch.accumulate_layout(Op::Sum, &[7], &one, target, at, &one),
        epoch.get_accumulate(Op::Sum, &[7], &mut into, target, at),
        epoch.fetch_op(Op::Sum, 7, target, at).map(drop),
        epoch.compare_swap(0, 7, target, at).map(drop),
        epoch.scope(|s| s.put(&[7], target, at)),
        epoch.scope(|s| s.get(&mut into, target, at)),
        hands_back(epoch.request_put(vec![7], target, at)),
        hands_back(epoch.request_get(vec![7], target, at)),
        hands_back(epoch.request_accumulate(Op::Sum, vec![7], target, at)),
        hands_back(epoch.request_get_accumulate(Op::Sum, &[7], vec![7], target, at)),
    ];
    assert_eq!(into, [7]);
    results
}

/// Asserts that every operation on `target` at `at` is refused.
#[track_caller]
pub fn all_refused(
    epoch: &Epoch<u64>,
    (target, at): (usize, usize),
    kind: osc_core::ErrorKind,
    words: &str,
) {
    for result in every_operation(epoch, target, at) {
        refused(result, kind, words);
    }
}

#[test]
fn a_rank_or_range_out_of_bounds_is_refused_by_every_operation() {
    mixed(3).run(|world| {
        Arena::each(world, [Flavor::Allocate, Flavor::Shared, Flavor::Create], 10, |window| {
            let epoch = window.lock_all()?;
            for rank in [3, usize::MAX] {
                let words = format!("rank {rank} is not in the window's group of 3");
                all_refused(&epoch, (rank, 0), Rank, &words);
                let calls = [Epoch::flush, Epoch::flush_thread, Epoch::flush_local];
                calls.into_iter().for_each(|call| refused(call(&epoch, rank), Rank, &words));
                refused(epoch.notify(rank, 0), Rank, &words);
                refused(epoch.view(rank), Rank, &words);
                refused(window.len(rank), Rank, &words);
            }
            for target in 0..3 {
                // This opens the inline path, where there is one.
                epoch.get(&mut [0], target, 9)?;
                // The last three wrap around to offsets in the window, if they are let.
                for at in [10, 1 << 32, 1 << 61, 1 << 63, usize::MAX] {
                    let end = at as u128 + 1;
                    let words = format!("{at}..{end} are outside rank {target}'s window of 10");
                    all_refused(&epoch, (target, at), Range, &words);
                }
                refused(epoch.put(&[7; 3], target, 8), Range, "elements 8..11");
                refused(epoch.put(&[7; 11], target, 0), Range, "elements 0..11");
                refused(epoch.put(&[], target, 11), Range, "elements 11..11");
            }
            epoch.unlock()?;
            world.barrier()?;
            assert!(!window.test_notify(0, 1)?);
            same(&window.contents()?, &[0; 10])
        })
    });
}

#[test]
fn bad_layouts_lengths_and_counters_are_refused() {
    mixed(3).run(|world| {
        let (window, (_, peer)) = (world.allocate::<u64>(10)?, neighbours(world));
        let (epoch, data, four) = (window.lock_all()?, [7; 4], Layout::contiguous(4));
        let put = |origin: &Layout, at, target: &Layout| {
            epoch.put_layout(&data, origin, peer, at, target)
        };
        let (spread, mut backwards) = (Layout::strided(4, 1, 3)?, Layout::default());
        backwards.push(0, 1, 4, -1)?;
        refused(put(&four, 1, &spread), Range, "elements 1..11 are outside rank");
        refused(put(&four, 2, &backwards), Range, "elements -1..3 are outside rank");
        refused(put(&four, 0, &four.clone().at(usize::MAX)), Range, "outside rank");
        refused(put(&spread, 0, &four), Range, "elements 0..10 are outside a buffer of 4");
        refused(put(&backwards, 0, &four), Range, "elements -3..1 are outside a buffer of 4");
        refused(put(&four, 0, &Layout::contiguous(3)), Argument, "covers 4 and the target's 3");
        let fetch = epoch.get_accumulate(Op::Sum, &data, &mut [0; 3], peer, 0);
        refused(fetch, Argument, "4 operands cannot give 3");

        let words = "counter 256 is not below 256";
        refused(epoch.put_notify(&data, peer, 0, COUNTERS), Argument, words);
        refused(epoch.notify(peer, COUNTERS), Argument, words);
        refused(window.wait_notify(COUNTERS, 1, None), Argument, words);
        refused(window.test_notify(COUNTERS, 1), Argument, words);
        epoch.unlock()?;
        world.barrier()?;
        same(&window.local().to_vec(), &[0; 10])
    });
}

#[test]
fn a_window_that_one_rank_cannot_make_is_refused_on_all_and_they_go_on() {
    Job::new(2).run(|world| {
        let odd = world.rank() == 1;
        let typed = if odd {
            world.allocate::<f64>(1).map(drop)
        } else {
            world.allocate::<u64>(1).map(drop)
        };
        refused(typed.clone(), Mismatch, "u64");
        refused(typed, Mismatch, "f64");
        match odd {
            true => refused(world.allocate::<u8>(2), Mismatch, "create"),
            false => assert_eq!(world.create(vec![1u8, 2]).unwrap_err().into_inner(), [1, 2]),
        }
        refused(
            world.allocate::<u64>(if odd { usize::MAX } else { 1 }),
            Resource,
            &usize::MAX.to_string(),
        );
        refused(world.allocate::<u8>(if odd { 1 << 60 } else { 1 }), Resource, "");
        refused(world.allocate::<()>(1), Argument, "0 bytes");

        let window = world.allocate::<u64>(1)?;
        refused(window.lock(2, LockKind::Shared), Rank, "rank 2");
        refused(window.try_lock(2, LockKind::Shared), Rank, "rank 2");
        refused(window.start(&[0, 2]), Rank, "rank 2");
        refused(window.post(&[1, 1]), Rank, "rank 1 is listed twice");
        assert_eq!(window.free().map_err(Error::from)?, None);
        Ok(())
    });
}

#[test]
fn eight_bytes_fit_at_the_end_of_a_window_in_use_and_no_further() {
    mixed(3).run(|world| {
        Arena::<u16>::each(world, Flavor::BASIC, 7, |window| {
            let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
            epoch.put(&[1; 4], peer, 0)?;
            epoch.flush(peer)?;
            epoch.put(&[2; 4], peer, 3)?;
            refused(epoch.put(&[9; 4], peer, 4), Range, "4..8 are outside");
            epoch.unlock()?;
            world.barrier()?;
            same(&window.contents()?, &[1, 1, 1, 2, 2, 2, 2])
        })
    });
}
