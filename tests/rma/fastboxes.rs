//! Round trips within a node, which go through a fastbox once there have been a few.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use osc_core::{Epoch, ErrorKind, Op, World};
use osc_tests::{Arena, Flavor, Job, on_threads, same};

use crate::{neighbours, pattern, refused, with_stats};

const BY_MESSAGE: [Flavor; 2] = [Flavor::Create, Flavor::Dynamic];

fn by_fastbox(world: &World) -> u64 {
    world.stats().unwrap().hatch_batches
}

/// Makes round trips to rank 1 until one has gone through a fastbox.
fn take_fastbox(world: &World, epoch: &Epoch<u8>, offset: usize) -> Result<()> {
    let before = by_fastbox(world);
    while by_fastbox(world) == before {
        epoch.fetch_op(Op::NoOp, 0, 1, offset)?;
    }
    Ok(())
}

#[test]
fn messages_of_every_length_near_a_limit_arrive_whole_in_both_directions() {
    const LONGEST: usize = 16_700;
    with_stats(Job::new(2), |world| {
        Arena::<u8>::each(world, BY_MESSAGE, LONGEST, |window| {
            let (epoch, at) = (window.lock_all()?, window.at(0));
            let exchange = |_| {
                for len in (1..130).chain(4090..4100).chain((15_900..LONGEST).step_by(7)) {
                    let data = Vec::from_iter((len..2 * len).map(|byte| byte as u8));
                    let (mut got, mut old) = (vec![0; len], vec![0; len]);
                    take_fastbox(world, &epoch, at)?;
                    epoch.put(&data, 1, at)?;
                    epoch.flush(1)?;
                    epoch.get(&mut got, 1, at)?;
                    epoch.get_accumulate(Op::BitXor, &data, &mut old, 1, at)?;
                    same(&got, &data).and(same(&old, &data))?;
                    epoch.get_accumulate(Op::NoOp, &[], &mut old, 1, at)?;
                    same(&old, &vec![0; len])?;
                }
                Ok(())
            };
            if world.rank() == 0 {
                exchange(0).and_then(|()| on_threads(1, exchange))?;
            }
            Ok(world.barrier()?)
        })
    });
}

#[test]
fn a_refusal_comes_back_and_the_fastbox_serves_on() {
    with_stats(Job::new(2), |world| {
        Arena::<u8>::each(world, [Flavor::Dynamic], 8, |window| {
            let epoch = window.lock_all()?;
            for _ in 0..if world.rank() == 0 { 20 } else { 0 } {
                take_fastbox(world, &epoch, window.at(0))?;
                refused(epoch.get(&mut [0; 9], 1, window.at(0)), ErrorKind::Range, "region");
            }
            Ok(world.barrier()?)
        })
    });
}

#[test]
fn atomics_keep_their_order_between_a_fastbox_and_the_batches_behind_it() {
    const LEN: usize = 5000;
    Job::new(2).run(|world| {
        Arena::<u64>::each(world, BY_MESSAGE, LEN, |window| {
            let ((_, peer), epoch, at) = (neighbours(world), window.lock_all()?, window.at(0));
            for round in 0..200 {
                let (values, mut sums) =
                    (pattern(round, LEN - 7 * round), vec![0; LEN - 7 * round]);
                for (index, chunk) in values.chunks(1500).enumerate() {
                    epoch.accumulate(Op::Replace, chunk, peer, at + 1500 * index)?;
                }
                epoch.accumulate(Op::Product, &[3], peer, at)?;
                epoch.get_accumulate(Op::NoOp, &[], &mut sums, peer, at)?;
                same(&sums, &[&[3 * values[0]], &values[1..]].concat())?;
            }
            Ok(world.barrier()?)
        })
    });
}

#[test]
fn a_target_that_keeps_leaving_the_library_answers_every_question() {
    const ROUNDS: u64 = 20_000;
    Job::new(2).run(|world| {
        let window = world.create(vec![0u64]).map_err(osc_core::Error::from)?;
        let epoch = window.lock_all()?;
        if world.rank() == 0 {
            for round in 0..ROUNDS {
                assert_eq!(epoch.fetch_op(Op::Sum, 1, 1, 0)?, round);
            }
        }
        for pause in (0..40).cycle().map(|step| Duration::from_micros(50 * step)) {
            if world.rank() == 0 || window.local().load(0)? == ROUNDS {
                break;
            }
            assert!(!window.wait_notify(0, 1, Some(pause / 8))?);
            thread::sleep(pause);
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn more_threads_than_a_rank_has_fastboxes_all_get_their_answers() {
    const THREADS: usize = 36;
    const ROUNDS: u64 = 40;
    Job::new(2).run(|world| {
        Arena::<u64>::each(world, [Flavor::Create], THREADS, |window| {
            // No thread ends, and leaves its worker to another, before all have theirs.
            let (epoch, all) = (window.lock_all()?, Barrier::new(THREADS));
            on_threads(if world.rank() == 0 { THREADS } else { 0 }, |thread| {
                for round in 0..ROUNDS {
                    assert_eq!(epoch.fetch_op(Op::Sum, 1, 1, thread)?, round);
                }
                all.wait();
                Ok(())
            })?;
            world.barrier()?;
            same(&window.contents()?, &[ROUNDS * world.rank() as u64; THREADS])
        })
    });
}
