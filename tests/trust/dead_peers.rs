//! However a rank goes, every call that waits for it returns an error that names it.

use std::num::NonZeroU8;
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use osc_core::raw::{Flavor, Kernel, Operation, Scalar, Shape};
use osc_core::{Error, Group, LockKind, Op, Path, Result, Window, World};
use osc_tests::{Job, Transport, block_on};

use crate::process::{Process, arrive, meet};
use crate::verdicts::{assert_blames, assert_survived, error_of, mortal_job, near_and_far, soon};

/// On pretend nodes, it shares one with rank 0 and none with rank 2.
const VICTIM: usize = 1;

/// Long enough for the survivors to be asleep in their calls, usually. Either way is right.
const LAST_MOMENTS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Death {
    Killed,
    Exits,
    Returns,
    Panics,
}

impl Death {
    fn befall(self, world: World) -> anyhow::Result<()> {
        thread::sleep(LAST_MOMENTS);
        match self {
            Self::Killed => Process::this().kill(),
            Self::Exits => process::exit(0),
            Self::Returns => drop(world),
            Self::Panics => panic!("as the test wants"),
        }
        Ok(())
    }

    fn words(self) -> &'static str {
        match self {
            Self::Killed => "died",
            Self::Exits | Self::Returns => "left without finalizing",
            Self::Panics => "panicked",
        }
    }
}

/// A call that cannot return while the victim lives, on a window of its own.
type Call = fn(Window<u64>) -> Result<()>;

/// Calls that wait for a lock which the victim holds, on every rank.
const BEHIND_ITS_LOCKS: [(&str, Call); 4] = [
    ("lock", |window| window.lock(0, LockKind::Exclusive)?.flush(0)),
    ("lock_all", |window| window.lock_all().map(drop)),
    ("get", |window| window.lock(VICTIM, LockKind::Shared)?.get(&mut [0], VICTIM, 0)),
    ("unlock", |window| {
        let lock = window.lock(2, LockKind::Exclusive)?;
        lock.put(&[1], 2, 0)?;
        lock.unlock()
    }),
];

const OTHER_CALLS: [(&str, Call); 25] = [
    ("flush", |window| {
        let lock = window.lock(VICTIM, LockKind::Shared)?;
        loop {
            lock.put(&[1], VICTIM, 0)?;
            lock.flush(VICTIM)?;
            thread::sleep(Duration::from_millis(1));
        }
    }),
    ("fence", |window| window.fence().map(drop)),
    ("barrier", |window| window.group().barrier()),
    ("all_reduce", |window| window.group().all_reduce(Op::Sum, &mut [1; 1000])),
    ("allocate", |window| window.group().allocate::<u8>(1).map(drop)),
    ("wait", |window| window.post(&[VICTIM])?.wait()),
    ("complete", |window| window.start(&[VICTIM])?.complete()),
    ("wait_notify", |window| window.wait_notify(0, 1, None).map(drop)),
    ("wait_any_notify", |window| window.wait_any_notify(&[0, 1], None).map(drop)),
    ("wait_notify_async", |window| block_on(window.wait_notify_async(0, 1))),
    ("wait_until", |window| window.wait_until(0, None, |it| it != 0).map(drop)),
    ("read_only", |mut window| window.read_only().map(drop)),
    ("request_barrier", |window| Ok(window.group().request_barrier()?.wait()?)),
    ("barrier as a future", |window| Ok(block_on(window.group().request_barrier()?)?)),
    ("all_to_all", |window| window.group().all_to_all(&[0; 3], &mut [0; 3])),
    ("gather", |window| window.group().gather(&[0], 0).map(drop)),
    ("scatter", |window| window.group().scatter(&[0; 3], &mut [0], 0)),
    ("reduce", |window| window.group().reduce(Op::Sum, &mut [0], 0)),
    ("scan", |window| window.group().scan(Op::Sum, &mut [0; 100_000])),
    ("mailbox", |window| window.group().mailbox::<u8>().map(drop)),
    ("allocate_with", |window| window.group().allocate_with::<u8>(1, |_| ()).map(drop)),
    ("gather behind a post", |window| window.start(&[VICTIM])?.gather(&mut [0], VICTIM, &[0])),
    ("request as a future", |window| {
        let access = window.start(&[VICTIM])?;
        Ok(block_on(access.request_get(vec![0], VICTIM, 0)?).map(drop)?)
    }),
    ("flush_async", |window| {
        let access = window.start(&[VICTIM])?;
        drop(access.request_get(vec![0], VICTIM, 0)?);
        block_on(access.flush_async(VICTIM))
    }),
    ("free", |window| Ok(window.free().map(drop)?)),
];

fn own_window(world: &Group) -> Result<Window<u64>> {
    world.duplicate()?.allocate(1)
}

/// Has each survivor make all the calls at once, from a thread each.
fn every_call_names_the_victim(job: Job, death: Death) {
    let body = || {
        let world = World::init()?;
        let calls = BEHIND_ITS_LOCKS.into_iter().chain(OTHER_CALLS);
        let windows: Vec<_> = calls.clone().map(|_| own_window(&world)).collect::<Result<_>>()?;
        if world.rank() == VICTIM {
            for (window, rank) in windows.iter().zip([0, 0, VICTIM, 2]) {
                let lock = window.lock(rank, LockKind::Exclusive)?;
                lock.flush(rank)?;
                mem::forget(lock);
            }
            meet("ready", 3);
            arrive("over");
            return death.befall(world);
        }
        meet("ready", 3);
        let start = Instant::now();
        thread::scope(|threads| {
            for ((name, call), window) in calls.zip(windows) {
                let check = move || assert_blames(&error_of(call(window)), VICTIM, death.words());
                thread::Builder::new().name(name.into()).spawn_scoped(threads, check).unwrap();
            }
        });
        assert!(start.elapsed() < LAST_MOMENTS + soon(), "it took {:?}", start.elapsed());
        assert_blames(&error_of(world.finalize()), VICTIM, death.words());
        // On the native path, one that left amid a first connection could crash UCX at the other.
        meet("over", 3);
        Ok(())
    };
    job.env("OSC_MAX_WORKERS", "3").launch(body, |outcome| assert_survived(outcome, VICTIM));
}

#[test]
fn every_waiting_call_names_a_rank_that_is_killed() {
    for job in near_and_far(3) {
        every_call_names_the_victim(job.paths([None, Some(Path::Native)]), Death::Killed);
    }
    let mixed = mortal_job(3).transports([Transport::Tcp, Transport::Mixed]);
    every_call_names_the_victim(mixed, Death::Killed);
}

#[test]
fn every_waiting_call_names_a_rank_that_exits_with_status_0() {
    near_and_far(3).into_iter().for_each(|job| every_call_names_the_victim(job, Death::Exits));
}

#[test]
fn every_waiting_call_names_a_rank_that_returns_early() {
    near_and_far(3).into_iter().for_each(|job| every_call_names_the_victim(job, Death::Returns));
}

#[test]
fn every_waiting_call_names_a_rank_that_panics() {
    near_and_far(3).into_iter().for_each(|job| every_call_names_the_victim(job, Death::Panics));
}

#[test]
fn a_mailbox_and_a_long_collective_name_a_rank_that_is_killed_amid_them() {
    let body = || {
        let world = World::init()?;
        let (mailboxes, group) = ([world.mailbox::<u64>()?, world.mailbox()?], world.duplicate()?);
        let reduce = || (0..).try_for_each(|_| group.all_reduce(Op::Sum, &mut vec![0; 1 << 20]));
        let sender = |which: usize| mailboxes[which].sender(|_, _| Ok(()));
        let send =
            || sender(0).and_then(|mut it| (0..).try_for_each(|value| it.send(VICTIM, value)));
        let finish = || sender(1)?.finish();
        meet("ready", 3);
        thread::scope(|threads| {
            if world.rank() == VICTIM {
                threads.spawn(reduce);
                thread::sleep(LAST_MOMENTS);
                Process::this().kill();
            }
            let calls = [threads.spawn(reduce), threads.spawn(send), threads.spawn(finish)];
            for call in calls {
                assert_blames(&error_of(call.join().unwrap()), VICTIM, "died");
            }
        });
        Ok(())
    };
    near_and_far(3).into_iter().for_each(|job| job.launch(body, |it| assert_survived(it, VICTIM)));
}

#[test]
fn finalize_names_a_rank_that_is_not_everyones_neighbour() {
    let body = || {
        let world = World::init()?;
        meet("started", 9);
        if world.rank() == 4 {
            Process::this().kill();
        }
        let start = Instant::now();
        assert_blames(&error_of(world.finalize()), 4, "died");
        assert!(start.elapsed() < soon(), "it took {:?}", start.elapsed());
        Ok(())
    };
    for job in near_and_far(9) {
        job.launch(body, |outcome| assert_survived(outcome, 4));
    }
}

#[test]
fn finalize_names_a_rank_that_dies_in_its_callbacks() {
    let body = || {
        let world = World::init()?;
        if world.rank() == VICTIM {
            world.on_finalize(|| Process::this().kill());
        }
        assert_blames(&error_of(world.finalize()), VICTIM, "died");
        Ok(())
    };
    let job = mortal_job(3).transports([Transport::Mixed]);
    job.launch(body, |outcome| assert_survived(outcome, VICTIM));
}

#[test]
fn an_atomic_names_a_rank_that_died_holding_its_stripe() {
    // SAFETY: it touches no element.
    static FATAL: [Kernel; 1] =
        [unsafe { Kernel::custom(0, NonZeroU8::MIN, |_, _, _| Process::this().kill()) }];

    let body = || {
        let world = World::builder().kernels(&FATAL).init()?;
        // SAFETY: no memory is lent.
        let window = unsafe { world.window().raw(Flavor::Allocate(1), 1) }?;
        window.lock_all()?;
        meet("ready", 3);
        let kernel = match world.rank() {
            VICTIM => &FATAL[0],
            _ => Kernel::new(Scalar::U8, Op::Sum)?,
        };
        let start = Instant::now();
        let error: Error = loop {
            // SAFETY: the source is one byte.
            let done = unsafe {
                window.execute(Operation::accumulate(kernel, &1), Shape::Contiguous(1), 0, 0)
            };
            if let Err(error) = done.and_then(|()| window.flush(0)) {
                break error;
            }
        };
        assert_blames(&error, VICTIM, "died");
        assert!(start.elapsed() < soon(), "it took {:?}", start.elapsed());
        Ok(())
    };
    // Rank 0 spins on the stripe itself. Between nodes, its handler parks the batch of rank 2.
    let job = mortal_job(3).transports([Transport::Shm, Transport::Mixed]);
    job.launch(body, |outcome| assert_survived(outcome, VICTIM));
}

#[test]
fn once_one_call_has_failed_so_does_every_other() {
    let body = || {
        let world = World::init()?;
        let windows: Vec<_> = (0..200).map(|_| world.allocate::<u8>(1)).collect::<Result<_>>()?;
        let epochs: Vec<_> = windows.iter().map(Window::lock_all).collect::<Result<_>>()?;
        epochs.iter().try_for_each(|epoch| epoch.put(&[1], 0, 0))?;
        meet("ready", 2);
        if world.rank() == VICTIM {
            Process::this().kill();
        }
        while world.check().is_ok() {}
        let results: Vec<_> = epochs.iter().map(|it| [it.put(&[1], 0, 0), it.flush(0)]).collect();
        for result in results.into_iter().flatten() {
            assert_blames(&error_of(result), VICTIM, "died");
        }
        Ok(())
    };
    mortal_job(2).launch(body, |outcome| assert_survived(outcome, VICTIM));
}
