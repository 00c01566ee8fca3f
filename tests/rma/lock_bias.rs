//! `lock_all` and exclusive locks, which take turns at a bias: one node's, or that of several.

use osc_core::LockKind::{Exclusive, Shared};
use osc_core::Op;
use osc_tests::{Job, Transport, on_threads};

use crate::pause;

fn job(ranks: usize) -> Job {
    Job::new(ranks).everywhere().transports([Transport::Shm, Transport::Mixed])
}

#[test]
fn a_try_lock_fails_exactly_while_some_rank_has_a_lock_all_and_holds_up_no_other() {
    job(5).run(|world| {
        let window = world.allocate::<u8>(1)?;
        for holder in 0..5 {
            let held = (world.rank() == holder).then(|| window.lock_all()).transpose()?;
            world.barrier()?;
            for target in (0..5).filter(|_| held.is_none()) {
                assert!(window.try_lock(target, Exclusive)?.is_none());
                assert!(window.try_lock(target, Shared)?.is_some());
                window.lock_all()?.unlock()?;
            }
            world.barrier()?;
            drop(held);
            world.barrier()?;
            assert!(window.try_lock((world.rank() + holder) % 5, Exclusive)?.is_some());
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_writer_waits_for_any_ranks_lock_all_and_delays_no_other_window() {
    job(5).run(|world| {
        let (blocked, other) = (world.allocate::<u64>(1)?, world.allocate::<u64>(1)?);
        // The writer is on its target's node, on another, and the target itself.
        for (round, writer) in [2, 0, 3].into_iter().enumerate() {
            let held = (world.rank() == 4).then(|| blocked.lock_all()).transpose()?;
            world.barrier()?;
            on_threads(2, |thread| {
                if thread == 0 && world.rank() == writer {
                    blocked.lock(3, Exclusive)?.accumulate(Op::Sum, &[1], 3, 0)?;
                } else if thread == 1 {
                    pause();
                    other.lock(3, Exclusive)?.accumulate(Op::Sum, &[1], 3, 0)?;
                    other.lock_all()?.accumulate(Op::Sum, &[1], 3, 0)?;
                    world.barrier()?;
                    if let Some(held) = &held {
                        assert_eq!(held.fetch_op(Op::NoOp, 0, 3, 0)?, round as u64);
                    }
                }
                Ok(())
            })?;
            drop(held);
            world.barrier()?;
        }
        let sums = [blocked.local().load(0)?, other.local().load(0)?];
        assert_eq!(sums, if world.rank() == 3 { [3, 30] } else { [0; 2] });
        Ok(())
    });
}

#[test]
fn a_window_can_be_freed_or_finalized_while_the_bias_changes() {
    job(6).run(|world| {
        for round in 0..60 {
            let window = world.allocate::<u8>(1)?;
            if world.rank() == round % 6 {
                window.lock(round / 10, Exclusive)?.put(&[1], round / 10, 0)?;
                (0..round % 2).try_for_each(|_| window.lock_all()?.unlock())?;
            }
            if round < 58 {
                assert_eq!(window.free()?, None);
            }
        }
        Ok(())
    });
}
