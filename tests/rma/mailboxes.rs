//! Mailboxes.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use osc_core::{Error, ErrorKind, Op, Outbox, World};
use osc_tests::{Job, Launcher, Transport, on_threads, same};

use crate::{everywhere, heap, mixed, pause, refused, with_stats};

/// In each round every thread sends `count` messages, each of which handlers pass on twice.
fn relay_race(world: &World, threads: usize, count: u64) -> Result<()> {
    let (mailbox, size) = (world.mailbox::<[u64; 3]>()?, world.size() as u64);
    for round in 0..3 {
        let sums = [0; 3].map(AtomicU64::new);
        let handler = |[sent_in, value, hops]: [u64; 3], outbox: &mut Outbox<[u64; 3]>| {
            assert_eq!((sent_in, (value + hops) % size), (round, world.rank() as u64));
            sums[hops as usize].fetch_add(value, Relaxed);
            if hops == 2 {
                Ok(())
            } else {
                outbox.send(((value + hops + 1) % size) as usize, [round, value, hops + 1])
            }
        };
        let senders = Mutex::new(
            (0..threads).map(|_| mailbox.sender(handler)).collect::<Result<Vec<_>, _>>()?,
        );
        on_threads(threads, |thread| {
            let mut sender = senders.lock().unwrap().pop().unwrap();
            (0..count)
                .try_for_each(|value| sender.send((value % size) as usize, [round, value, 0]))?;
            if thread != 1 { Ok(sender.finish()?) } else { Ok(()) }
        })?;
        let share = |hops: u64| {
            (0..count).filter(|value| (value + hops) % size == world.rank() as u64).sum::<u64>()
        };
        drop(senders);
        same(
            &sums.map(AtomicU64::into_inner),
            &[0, 1, 2].map(|hops| share(hops) * size * threads as u64),
        )?;
    }
    Ok(())
}

#[test]
fn every_message_is_handled_once_in_its_own_round_also_those_of_handlers() {
    everywhere(3).paths([None::<osc_core::Path>]).run(|world| {
        [(1, 0), (1, 5), (1, 60_000), (3, 20_000)]
            .into_iter()
            .try_for_each(|(threads, count)| relay_race(world, threads, count))
    });
    Job::new(1).run(|world| relay_race(world, 3, 20_000));
}

fn relays_through_few_ranks(ranks: usize) {
    let job = Job::new(ranks).launcher(Launcher::Spawner).env("OSC_RANKS_PER_NODE", "1");
    with_stats(job.time_limit(std::time::Duration::from_secs(600)), |world| {
        let before = world.stats().unwrap().connections;
        relay_race(world, 1, 2 * ranks as u64)?;
        let made = world.stats().unwrap().connections - before;
        assert!(made as usize <= 2 * ranks.isqrt() + 2, "{made} connections");
        Ok(())
    });
}

#[test]
fn in_a_large_group_a_rank_exchanges_packets_with_its_row_and_column_only() {
    relays_through_few_ranks(38);
}

#[test]
#[ignore = "long"]
fn so_it_does_in_a_group_of_two_hundred() {
    relays_through_few_ranks(200);
}

#[test]
fn a_slow_receiver_holds_its_senders_back_in_bounded_memory_and_few_messages() {
    const COUNT: u64 = 3_000_000;
    with_stats(Job::new(3).transports([Transport::Shm, Transport::Tcp]), |world| {
        let (mailbox, mut handled, before) =
            (world.mailbox::<u64>()?, 0, world.stats().unwrap().messages);
        let growth = heap::growth(|| {
            let mut sender = mailbox.sender(|_, _| {
                handled += 1;
                Ok(())
            })?;
            match world.rank() {
                0 => (0..10).for_each(|_| pause()),
                _ => (0..COUNT).try_for_each(|value| {
                    sender.send(0, value)?;
                    if value < 500 { sender.progress() } else { Ok(()) }
                })?,
            }
            Ok(sender.finish()?)
        })?;
        assert!(growth < 3 << 20, "the heap grew by {growth} bytes");
        assert!(world.stats().unwrap().messages - before < COUNT / 400);
        same(&[handled], &[if world.rank() == 0 { 2 * COUNT } else { 0 }])
    });
}

#[test]
fn progress_alone_carries_a_question_and_its_answer() {
    mixed(3).paths([None::<osc_core::Path>]).run(|world| {
        let (mailbox, answer) = (world.mailbox::<[usize; 2]>()?, std::cell::Cell::new(None));
        let mut sender = mailbox.sender(|[asker, value], outbox| match asker {
            3 => {
                answer.set(Some(value));
                Ok(())
            }
            _ => outbox.send(asker, [3, value * value]),
        })?;
        sender.send(2 - world.rank(), [world.rank(), 7])?;
        while answer.get() != Some(49) {
            sender.progress()?;
        }
        Ok(sender.finish()?)
    });
}

#[test]
fn a_handlers_error_or_panic_loses_no_other_message() {
    Job::new(2).run(|world| {
        let (mailbox, sum) = (world.mailbox::<u32>()?, std::cell::Cell::new(0));
        let handler = |value: u32, _: &mut Outbox<u32>| match value {
            10 | 20 => Err(Error::new(ErrorKind::Argument, "the program's own")),
            30 => panic::resume_unwind(Box::new(())),
            _ => {
                sum.set(sum.get() + value);
                Ok(())
            }
        };
        let mut sender = mailbox.sender(handler)?;
        (0..100).try_for_each(|value| sender.send(1 - world.rank(), value))?;
        // Otherwise a `send` could be the call that runs the handler.
        world.barrier()?;
        refused(sender.finish(), ErrorKind::Argument, "the program's own");
        refused(sender.finish(), ErrorKind::Argument, "the program's own");
        assert!(panic::catch_unwind(AssertUnwindSafe(move || sender.finish())).is_err());
        mailbox.sender(handler)?.finish()?;
        same(&[sum.get()], &[4950 - 60])
    });
}

#[test]
fn a_bad_rank_or_type_of_message_is_refused() {
    Job::new(2).run(|world| {
        refused(world.mailbox::<()>(), ErrorKind::Argument, "from 1 to 4096 bytes");
        refused(world.mailbox::<[u8; 4097]>(), ErrorKind::Argument, "4097 bytes");
        let other = if world.rank() == 0 {
            world.mailbox::<u8>().map(drop)
        } else {
            world.mailbox::<i8>().map(drop)
        };
        refused(other, ErrorKind::Mismatch, "a mailbox of i8");
        let (mailbox, mut sum) = (world.mailbox::<[u8; 4096]>()?, [0]);
        let mut sender = mailbox.sender(|message, _| {
            sum[0] += message[4095];
            Ok(())
        })?;
        refused(
            sender.send(2, [1; 4096]),
            ErrorKind::Rank,
            "rank 2 is not in the mailbox's group of 2",
        );
        (0..50).try_for_each(|_| sender.send(0, [1; 4096]))?;
        sender.finish()?;
        drop(sender);
        world.all_reduce(Op::Sum, &mut sum)?;
        same(&sum, &[100])
    });
}
