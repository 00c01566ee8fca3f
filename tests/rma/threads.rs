//! Threads and their workers.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use osc_core::{Op, Path, World};
use osc_tests::{Arena, Flavor, Job, on_threads, same};

use crate::{everywhere, neighbours, pattern};

#[test]
fn the_main_thread_flushes_and_frees_a_window_that_only_ended_threads_have_used() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 400, |window| {
            let ((left, right), epoch) = (neighbours(world), window.lock_all()?);
            let data = pattern(world.rank(), 400);
            on_threads(4, |t| {
                Ok(epoch.put(&data[100 * t..][..100], right, window.at(100 * t))?)
            })?;
            epoch.flush(right)?;
            world.barrier()?;
            let mut found = vec![0; 400];
            epoch.get(&mut found, world.rank(), window.at(0))?;
            same(&found, &pattern(left, 400))
        })
    });
}

fn put_flush_get(rounds: u64) {
    everywhere(2).time_limit(Duration::from_secs(600)).run(|world| {
        Arena::each(world, Flavor::BASIC, 8, |window| {
            let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
            on_threads(8, |slot| {
                for round in 1..=rounds {
                    let (value, mut found) = ([round << 8 | slot as u64], [0]);
                    epoch.put(&value, peer, slot)?;
                    if round % 2 == 0 {
                        epoch.flush(peer)?
                    } else {
                        epoch.flush_thread(peer)?
                    }
                    epoch.get(&mut found, peer, slot)?;
                    same(&found, &value)?;
                }
                Ok(())
            })
        })
    });
}

#[test]
fn eight_threads_each_read_back_what_they_have_flushed() {
    put_flush_get(100);
}

#[test]
#[ignore = "long"]
fn eight_threads_each_read_back_what_they_have_flushed_ten_thousand_times() {
    put_flush_get(10_000);
}

#[test]
fn sixteen_threads_make_their_first_operation_at_the_same_moment() {
    everywhere(2).run(|world| {
        let window = world.create(vec![0; 17])?;
        let ((_, peer), epoch, gate) = (neighbours(world), window.lock_all()?, Barrier::new(16));
        world.barrier()?;
        on_threads(16, |thread| {
            gate.wait();
            epoch.put(&[thread as u64], peer, thread)?;
            Ok(epoch.accumulate(Op::Sum, &[1], peer, 16)?)
        })?;
        epoch.unlock()?;
        world.barrier()?;
        same(&window.local().to_vec(), &Vec::from_iter(0..=16))
    });
}

/// The workers that exist after each of several waves of threads, all of a wave alive at once.
fn workers_after(waves: &[usize]) -> Result<Vec<usize>> {
    let world = World::builder().stats(true).init()?;
    let window = world.allocate::<u8>(1)?;
    let epoch = window.lock_all()?;
    let wave = |&threads: &usize| {
        let all_there = Barrier::new(threads);
        on_threads(threads, |_| {
            epoch.put(&[1], 0, 0)?;
            all_there.wait();
            Ok(())
        })?;
        Ok(world.stats().unwrap().workers)
    };
    let workers = waves.iter().map(wave).collect();
    epoch.unlock()?;
    world.finalize()?;
    workers
}

#[test]
fn workers_are_made_on_need_and_pass_to_new_threads() {
    let expect = |job: Job, workers: [usize; 5]| {
        job.launch(|| same(&workers_after(&[0, 1, 3, 3, 2])?, &workers), |it| it.assert_success());
    };
    expect(Job::new(1), [1; 5]);
    expect(Job::new(1).paths([Path::Batched, Path::Native]), [1, 2, 4, 4, 4]);
    expect(Job::new(1).paths([Path::Batched]).env("OSC_MAX_WORKERS", "3"), [1, 2, 3, 3, 3]);
}

#[test]
fn an_epoch_that_owns_its_window_is_shared_by_threads_without_a_scope() {
    Job::new(2).run(|world| {
        let epoch = Arc::new(world.create(vec![0u64])?.into_lock_all()?);
        let add = |_| {
            let epoch = epoch.clone();
            thread::spawn(move || epoch.accumulate(Op::Sum, &[1], 0, 0))
        };
        [(); 3].map(add).into_iter().try_for_each(|thread| thread.join().unwrap())?;
        assert_eq!(epoch.window().len(1)?, 1);
        let window = Arc::into_inner(epoch).unwrap().unlock()?;
        assert_eq!(window.free()?, Some(vec![if world.rank() == 0 { 6 } else { 0 }]));
        Ok(())
    });
}
