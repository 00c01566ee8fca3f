//! Waiting for a word or for any notification, and ordering puts without a flush.

use std::time::Duration;

use osc_core::{ErrorKind, Op};
use osc_tests::{Arena, Flavor, Job, Transport, same};

use crate::{batches, everywhere, mixed, neighbours, pause, refused, with_stats};

const BRIEF: Option<Duration> = Some(Duration::from_millis(5));

#[test]
fn a_token_goes_round_by_puts_that_nobody_flushes() {
    everywhere(3).run(|world| {
        Arena::<u32>::each(world, Flavor::BASIC, 1, |window| {
            let (epoch, (_, next), rank) =
                (window.lock_all()?, neighbours(world), world.rank() as u32);
            assert_eq!(window.wait_until(0, BRIEF, |it| it == 99)?, None);
            for turn in (rank..30).step_by(3) {
                assert_eq!(window.wait_until(0, None, |it| it >= turn)?, Some(turn));
                if turn % 10 == 0 {
                    pause();
                }
                epoch.accumulate(Op::Replace, &[turn + 1], next, 0)?;
            }
            Ok(())
        })
    });
}

#[test]
fn a_wait_for_any_notification_takes_one_and_names_its_counter() {
    mixed(3).run(|world| {
        let window = world.allocate::<u8>(1)?;
        let epoch = window.lock_all()?;
        assert_eq!(window.wait_any_notify(&[0, 1, 2], BRIEF)?, None);
        world.barrier()?;
        pause();
        epoch.notify(0, 10 + world.rank())?;
        if world.rank() == 0 {
            let mut counters = vec![12, 11, 10];
            while !counters.is_empty() {
                let counter = window.wait_any_notify(&counters, None)?.unwrap();
                counters.retain(|&it| it != counter);
            }
            assert_eq!(window.wait_any_notify(&[10, 11, 12], BRIEF)?, None);
        }
        Ok(())
    });
}

#[test]
fn a_wait_that_could_never_end_is_refused() {
    Job::new(1).run(|world| {
        let (words, triples) = (world.allocate::<u64>(1)?, world.allocate::<[u8; 3]>(1)?);
        refused(words.wait_until(1, None, |_| true), ErrorKind::Range, "outside a view of 1");
        refused(triples.wait_until(0, None, |_| true), ErrorKind::Argument, "[u8; 3]");
        refused(words.wait_any_notify(&[], None), ErrorKind::Argument, "no counter");
        refused(words.wait_any_notify(&[0, 256], None), ErrorKind::Argument, "counter 256");
        Ok(())
    });
}

/// The lengths take every protocol, so each may come before and after each other.
#[test]
fn a_put_after_an_order_never_overtakes_one_before_it() {
    const LENS: [usize; 5] = [1, 40, 3000, 5000, 40_000];
    everywhere(2).run(|world| {
        Arena::<u64>::each(world, Flavor::BASIC, LENS[4] + 1, |window| {
            let (epoch, pairs) =
                (window.lock_all()?, LENS.into_iter().flat_map(|it| LENS.map(|then| (it, then))));
            for (round, (first, second)) in (1..).zip(pairs) {
                if world.rank() == 0 {
                    epoch.put(&vec![u64::MAX; first], 1, 1)?;
                    epoch.order(1)?;
                    epoch.put(&vec![round; second], 1, 1)?;
                    epoch.order(1)?;
                    epoch.put(&[round], 1, 0)?;
                    window.wait_until(0, None, |it| it == round)?;
                    continue;
                }
                // A target that does not poll is reached in other ways.
                if round % 2 == 0 {
                    std::thread::sleep(Duration::from_millis(3));
                }
                window.wait_until(0, None, |it| it == round)?;
                same(&window.contents()?[1..=second], &vec![round; second])?;
                epoch.put(&[round], 0, 0)?;
            }
            Ok(())
        })
    });
}

#[test]
fn an_order_needs_no_answer_and_adds_no_message() {
    with_stats(Job::new(2).transports([Transport::Tcp]), |world| {
        let window = world.allocate::<u64>(100)?;
        if world.rank() == 1 {
            world.barrier()?;
            return Ok(window.post(&[0])?.wait()?);
        }
        // Nothing can be answered before the post.
        let access = window.start(&[1])?;
        let sent = batches(world, || {
            Ok((0..100)
                .try_for_each(|at| access.put(&[1], 1, at).and_then(|()| access.order(1)))?)
        })?;
        assert!(sent < 10, "{sent} batches");
        world.barrier()?;
        Ok(access.complete()?)
    });
}
