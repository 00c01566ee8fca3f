//! An origin gets on whatever its target is doing.

use std::thread;
use std::time::Duration;

use osc_core::{LockKind, Op, Path};
use osc_tests::{Arena, Flavor, on_threads};

use crate::{everywhere, mixed, neighbours, sleep_until};

#[test]
fn a_rank_that_waits_in_a_barrier_lets_another_lock_all_and_unlock() {
    everywhere(2).run(|world| {
        Arena::<u8>::each(world, Flavor::ALL, 1, |window| {
            if world.rank() == 1 {
                window.lock_all()?.unlock()?;
            }
            Ok(world.barrier()?)
        })
    });
}

#[test]
fn locking_all_just_as_an_exclusive_lock_is_released_finds_its_data() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::BASIC, 1, |window| {
            for round in 1..=1000 / u64::from(osc_tests::time_scale()) {
                if world.rank() == 1 {
                    let lock = window.lock(0, LockKind::Exclusive)?;
                    lock.flush(0)?;
                    world.barrier()?;
                    lock.put(&[round], 0, 0)?;
                    lock.unlock()?;
                } else {
                    world.barrier()?;
                    let epoch = window.lock_all()?;
                    assert_eq!(window.local().load(0)?, round);
                    epoch.unlock()?;
                }
                world.barrier()?;
            }
            Ok(())
        })
    });
}

#[test]
fn a_rank_that_polls_one_window_still_serves_another() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 1, |data| {
            let flags = world.allocate::<u64>(1)?;
            if world.rank() == 0 {
                data.lock(0, LockKind::Exclusive)?.put(&[7], 0, data.at(0))?;
            }
            world.barrier()?;
            let epoch = flags.lock_all()?;
            if world.rank() == 0 {
                while epoch.fetch_op(Op::NoOp, 0, 0, 0)? != 7 {}
            } else {
                let mut value = [0];
                data.lock(0, LockKind::Shared)?.get(&mut value, 0, data.at(0))?;
                epoch.accumulate(Op::Replace, &value, 0, 0)?;
            }
            epoch.unlock()?;
            flags.free()?;
            Ok(())
        })
    });
}

#[test]
fn whole_epochs_end_while_their_target_sleeps_outside_the_library() {
    everywhere(3).run(|world| {
        let finished = world.allocate::<u64>(1)?;
        let arenas = Flavor::ALL.map(|flavor| Arena::<u64>::new(world, flavor, 1));
        let arenas = arenas.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
        if world.rank() == 0 {
            sleep_until(|| Ok(finished.local().load(0)? == 2))?;
        } else {
            for window in &arenas {
                let (lock, mut value) = (window.lock(0, LockKind::Exclusive)?, [0]);
                lock.get(&mut value, 0, window.at(0))?;
                lock.accumulate(Op::Sum, &[value[0] + 1], 0, window.at(0))?;
                lock.unlock()?;
            }
            finished.lock(0, LockKind::Shared)?.accumulate(Op::Sum, &[1], 0, 0)?;
        }
        for window in arenas {
            assert_eq!(window.contents()?, [if world.rank() == 0 { 3 } else { 0 }]);
            window.free()?;
        }
        Ok(())
    });
}

#[test]
fn a_spin_lock_made_of_swaps_keeps_a_plain_counter_exact() {
    const TURNS: u64 = 20;
    everywhere(4).run(|world| {
        Arena::each(world, Flavor::ALL, 2, |window| {
            let (epoch, guard, counter) = (window.lock_all()?, window.at(0), window.at(1));
            for _ in 0..TURNS {
                while epoch.fetch_op(Op::Replace, 1, 0, guard)? != 0 {
                    thread::yield_now();
                }
                let mut count = [0];
                epoch.get(&mut count, 0, counter)?;
                epoch.put(&[count[0] + 1], 0, counter)?;
                epoch.flush(0)?;
                epoch.accumulate(Op::Replace, &[0], 0, guard)?;
                epoch.flush(0)?;
            }
            world.barrier()?;
            assert_eq!(epoch.fetch_op(Op::NoOp, 0, 0, counter)?, 4 * TURNS);
            Ok(epoch.unlock()?)
        })
    });
}

#[test]
fn buffered_operations_go_out_without_a_flush_even_if_their_thread_has_ended() {
    mixed(3).run(|world| {
        Arena::<u64>::each(world, Flavor::BASIC, 9, |window| {
            let (epoch, mine) = (window.lock_all()?, 3 * world.rank());
            for target in 0..3 {
                epoch.put(&[1], target, mine)?;
                epoch.accumulate(Op::Sum, &[1], target, mine + 1)?;
                on_threads(1, |_| Ok(epoch.put(&[1], target, mine + 2)?))?;
            }
            sleep_until(|| Ok(window.local().to_vec() == [1; 9]))?;
            // No rank may flush before all have seen everything.
            world.barrier()?;
            Ok(epoch.unlock()?)
        })
    });
}

#[test]
fn a_word_goes_out_without_a_flush_however_long_its_channel_has_rested() {
    mixed(2).paths([Path::Batched]).run(|world| {
        let window = world.allocate::<u64>(1)?;
        let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
        // The progress thread lets go of a channel in steps, a millisecond apart.
        for round in 1..=30 {
            thread::sleep(Duration::from_micros(250 * round));
            epoch.put(&[round], peer, 0)?;
            sleep_until(|| Ok(window.local().load(0)? >= round))?;
        }
        world.barrier()?;
        Ok(epoch.unlock()?)
    });
}
