//! Notifications.

use std::time::{Duration, Instant};

use osc_core::{COUNTERS, LockKind, Op};
use osc_tests::{Arena, Flavor, on_threads, same};

use crate::{everywhere, mixed, neighbours, pattern, pause, sleep_until};

#[test]
fn a_notification_arrives_behind_its_data_without_a_flush() {
    everywhere(3).run(|world| {
        Arena::each(world, Flavor::BASIC, 50_000, |window| {
            let ((left, right), epoch) = (neighbours(world), window.lock_all()?);
            for (round, len) in [1, 50_000, 3, 1000, 2500, 1, 9000].into_iter().enumerate() {
                epoch.put_notify(&pattern(round, len), right, 0, COUNTERS - 1)?;
                assert!(window.wait_notify(COUNTERS - 1, 1, None)?);
                // The last element is the first to be looked at, since it is the last to come.
                assert_eq!(window.local().load(len - 1)?, (round << 32 | len) as u64);
                same(&window.contents()?[..len], &pattern(round, len))?;
                epoch.notify(left, 0)?;
                assert!(window.wait_notify(0, 1, None)?);
            }
            Ok(epoch.unlock()?)
        })
    });
}

#[test]
fn a_counter_adds_up_all_ranks_and_threads_and_covers_their_atomics() {
    mixed(3).run(|world| {
        for ordered in [false, true] {
            let window = world.window().order_across_threads(ordered).allocate::<u64>(1)?;
            on_threads(4, |thread| {
                let lock = window.lock(0, LockKind::Shared)?;
                for _ in (0..50).filter(|_| thread != 0) {
                    lock.accumulate(Op::Sum, &[1], 0, 0)?;
                    lock.notify(0, 3)?;
                }
                for taken in (1..=450).filter(|_| (world.rank(), thread) == (0, 0)) {
                    assert!(window.wait_notify(3, 1, None)?);
                    assert!(window.local().load(0)? >= taken);
                }
                Ok(())
            })?;
            assert!(!window.test_notify(3, 1)?);
            window.free()?;
        }
        Ok(())
    });
}

#[test]
fn a_wait_that_times_out_takes_nothing_and_a_sleeping_one_is_woken() {
    const TIMEOUT: Duration = Duration::from_millis(15);
    mixed(3).run(|world| {
        Arena::<u8>::each(world, Flavor::ALL, 1, |window| {
            let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
            epoch.put_notify(&[1], peer, window.at(0), 1)?;
            epoch.notify(peer, 2)?;
            sleep_until(|| Ok(window.test_notify(2, 1)?))?;
            let began = Instant::now();
            assert!(!window.wait_notify(1, 2, Some(TIMEOUT))?);
            assert!(began.elapsed() >= TIMEOUT);
            assert!(!window.wait_notify(0, 1, Some(Duration::ZERO))? && window.test_notify(0, 0)?);
            world.barrier()?;
            if world.rank() == 0 {
                pause();
                (0..3).try_for_each(|target| epoch.notify(target, 1))?;
            }
            assert!(window.wait_notify(1, 2, Some(Duration::MAX))?);
            Ok(epoch.unlock()?)
        })
    });
}
