//! Passive-target locks: whom they keep out, and that they starve nobody.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use osc_core::LockKind::{self, Exclusive, Shared};
use osc_core::{Op, Window, World};
use osc_tests::{Arena, Flavor, Job, Transport, on_threads};

use crate::{everywhere, mixed, pause};

#[test]
fn an_exclusive_lock_keeps_out_every_other_thread_and_rank() {
    everywhere(3).run(|world| {
        Arena::<u64>::each(world, Flavor::ALL, 2, |window| {
            on_threads(3, |thread| {
                for _ in 0..15 {
                    let lock = window.lock(0, if thread == 0 { Shared } else { Exclusive })?;
                    let mut pair = [0; 2];
                    lock.get(&mut pair, 0, window.at(0))?;
                    assert_eq!(pair[0], pair[1]);
                    for half in (0..2).filter(|_| thread != 0) {
                        lock.put(&[pair[0] + 1], 0, window.at(half))?;
                        thread::yield_now();
                    }
                }
                Ok(())
            })?;
            world.barrier()?;
            assert_eq!(window.contents()?, [if world.rank() == 0 { 90 } else { 0 }; 2]);
            Ok(())
        })
    });
}

#[test]
fn a_try_lock_succeeds_exactly_when_no_conflicting_lock_is_held() {
    mixed(3).run(|world| {
        let window = world.allocate::<u8>(1)?;
        let gets = |kind| anyhow::Ok(window.try_lock(0, kind)?.is_some());
        for (holder, held) in (0..3).flat_map(|rank| [(rank, Shared), (rank, Exclusive)]) {
            let lock = (world.rank() == holder).then(|| window.try_lock(0, held)).transpose()?;
            assert!(lock.as_ref().is_none_or(Option::is_some));
            world.barrier()?;
            on_threads(1, |_| {
                assert_eq!((gets(Exclusive)?, gets(Shared)?), (false, held == Shared));
                Ok(())
            })?;
            world.barrier()?;
            drop(lock);
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn threads_hold_locks_on_different_targets_and_share_one_on_the_same() {
    mixed(3).run(|world| {
        let (window, all_inside) = (world.create(vec![0u64])?, Barrier::new(4));
        if world.rank() == 0 {
            on_threads(4, |thread| {
                let target = thread.min(2);
                let lock = window.lock(target, if target == 2 { Shared } else { Exclusive })?;
                lock.fetch_op(Op::Sum, 1, target, 0)?;
                all_inside.wait();
                // The lock stays for the thread that leaves it last.
                (0..thread / 3).for_each(|_| pause());
                Ok(lock.accumulate(Op::Sum, &[10], target, 0)?)
            })?;
        }
        assert_eq!(window.free()?.unwrap(), [[11], [11], [22]][world.rank()]);
        Ok(())
    });
}

/// Threads on the `hogs` keep rank 0 locked, with no gap, until `victim` has had a turn.
fn starve(
    world: &World,
    (hogs, hogging): (&[usize], LockKind),
    victim: usize,
    take_turn: impl Fn(&Window<u64>) -> Result<()> + Sync,
) -> Result<()> {
    let (window, started) = (world.allocate::<u64>(1)?, Barrier::new(4));
    on_threads(4, |thread| {
        started.wait();
        if thread == 0 {
            world.barrier()?;
            pause();
            return if world.rank() == victim { take_turn(&window) } else { Ok(()) };
        }
        while hogs.contains(&world.rank()) {
            let lock = window.lock(0, hogging)?;
            if lock.fetch_op(Op::NoOp, 0, 0, 0)? != 0 {
                break;
            }
            thread::sleep(Duration::from_micros(700 * thread as u64 + 1000));
        }
        Ok(())
    })?;
    window.free()?;
    Ok(())
}

#[test]
fn neither_readers_nor_writers_starve_between_ranks_or_threads() {
    mixed(3).paths([None, Some(osc_core::Path::Batched)]).run(|world| {
        let under =
            |kind| move |it: &Window<u64>| Ok(it.lock(0, kind)?.accumulate(Op::Sum, &[1], 0, 0)?);
        let under_all = |it: &Window<u64>| Ok(it.lock_all()?.accumulate(Op::Sum, &[1], 0, 0)?);
        for (hogs, victim) in [(&[0, 1][..], 2), (&[0, 2], 1), (&[2], 0), (&[1], 1), (&[2], 2)] {
            starve(world, (hogs, Shared), victim, under(Exclusive))?;
            starve(world, (hogs, Exclusive), victim, under(Shared))?;
            if !hogs.contains(&victim) {
                starve(world, (hogs, Exclusive), victim, under_all)?;
            }
        }
        Ok(())
    });
}

#[test]
fn locks_that_are_taken_in_order_do_not_deadlock_with_each_other_or_with_lock_all() {
    mixed(4).run(|world| {
        let window = world.allocate::<i64>(1)?;
        for round in 0..40 {
            let mut balances = [[0]; 4];
            if (round + world.rank()) % 4 == 0 {
                let epoch = window.lock_all()?;
                (0..4).try_for_each(|rank| epoch.get(&mut balances[rank], rank, 0))?;
                assert_eq!(balances.iter().flatten().sum::<i64>(), 0, "{balances:?}");
            } else {
                let from = (round + world.rank()) % 3;
                let to = from + 1 + round % (3 - from);
                let (payer, payee) = (window.lock(from, Exclusive)?, window.lock(to, Exclusive)?);
                payee.fetch_op(Op::Sum, 1, to, 0)?;
                payer.accumulate(Op::Sum, &[-1], from, 0)?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_lock_waits_for_no_other_lock_that_its_process_has_asked_for() {
    Job::new(3).transports([Transport::Tcp]).run(|world| {
        let window = world.window().order_across_threads(true).allocate::<u64>(2)?;
        let held = (world.rank() == 2).then(|| window.lock(2, Exclusive)).transpose()?;
        world.barrier()?;
        if world.rank() != 0 {
            world.barrier()?;
            drop(held);
            return Ok(());
        }
        let asked = Barrier::new(2);
        on_threads(2, |thread| {
            let lock = window.lock(1 + thread, Exclusive)?;
            let request = lock.request_fetch_op(Op::Sum, 1, 1 + thread, 0)?;
            asked.wait();
            if thread == 0 {
                let (mut got, mut old) = ([1], 0);
                lock.scope(|s| s.get(&mut got, 1, 1).and(s.fetch_op(Op::Sum, 1, &mut old, 1, 0)))?;
                assert_eq!((got, old), ([0], 1));
                lock.flush_local_all()?;
                lock.flush_all()?;
                world.barrier()?;
            }
            assert_eq!(request.wait()?, [0]);
            Ok(())
        })
    });
}

#[test]
fn a_shared_lock_that_a_thread_has_left_does_not_hold_up_its_next() {
    Job::new(2).transports([Transport::Tcp]).run(|world| {
        let (first, second) = (world.allocate::<u8>(1)?, world.allocate::<u8>(1)?);
        if world.rank() == 1 {
            second.wait_notify(0, 1, None)?;
            return Ok(first.post(&[0])?.wait()?);
        }
        let step = Barrier::new(2);
        on_threads(2, |thread| {
            let lock = first.lock(1, Shared)?;
            step.wait();
            if thread == 0 {
                lock.unlock()?;
                (0..2).for_each(|_| _ = step.wait());
                second.lock(1, Shared)?.notify(1, 0)?;
                step.wait();
                return Ok(());
            }
            step.wait();
            lock.unlock()?;
            // Its post comes only after the other thread's next lock.
            let access = first.start(&[1])?;
            (0..2).for_each(|_| _ = step.wait());
            Ok(access.complete()?)
        })
    });
}

#[test]
fn an_unchecked_lock_moves_data_and_leaves_the_real_lock_free() {
    mixed(3).run(|world| {
        let (window, rank) = (world.create(vec![0; 6])?, world.rank());
        // SAFETY: no rank takes a lock that conflicts.
        let epoch = unsafe { window.lock_all_unchecked() }?;
        (0..3).try_for_each(|target| epoch.put(&[1], target, rank))?;
        epoch.unlock()?;
        for target in 0..3 {
            // SAFETY: all locks are shared.
            unsafe { window.lock_unchecked(target, Shared) }?.put(&[2], target, 3 + rank)?;
        }
        world.barrier()?;
        assert!(window.try_lock((rank + 1) % 3, Exclusive)?.is_some());
        assert_eq!(window.free()?.unwrap(), [1, 1, 1, 2, 2, 2]);
        Ok(())
    });
}
