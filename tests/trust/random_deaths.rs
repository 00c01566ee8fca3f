//! A random rank dies at a random moment of a random program. `ci/soak` runs this at length.

use std::convert::Infallible;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{process, thread};

use fastrand::Rng;
use osc_core::{Epoch, LockKind, Op, Path, Result, Window, World};
use osc_tests::{Config, Transport, rank, seed};

use crate::process::{Process, meet};
use crate::verdicts::{assert_blames, assert_survived, error_of, mortal_job, scattered_job, soon};

const LEN: usize = 30_000;
/// `UCX_MM_FIFO_SIZE`.
const SLOTS: usize = 256;

fn operate(epoch: &Epoch<u64>, target: usize, rng: &mut Rng) -> Result<()> {
    let mut data = vec![1; rng.choice([1, 100, LEN]).unwrap()];
    match rng.u8(..6) {
        0 => epoch.put(&data, target, 0),
        1 => epoch.get(&mut data, target, 0),
        2 => epoch.accumulate(Op::Sum, &data, target, 0),
        3 => epoch.fetch_op(Op::Max, 1, target, 0).map(drop),
        4 => Ok(epoch.request_get(data, target, 0)?.wait().map(drop)?),
        _ => epoch.flush_local(target),
    }
}

/// Operates on random targets from three threads, which lock for themselves if there is no `epoch`.
fn traffic(window: &Window<u64>, epoch: Option<&Epoch<u64>>, rng: &mut Rng) -> Result<()> {
    let work = |mut rng: Rng| {
        (0..rng.usize(..20)).try_for_each(|_| {
            let target = rng.usize(..window.group().size());
            let kind = if rng.bool() { LockKind::Shared } else { LockKind::Exclusive };
            match epoch {
                Some(epoch) => operate(epoch, target, &mut rng),
                None => operate(&*window.lock(target, kind)?, target, &mut rng),
            }
        })
    };
    thread::scope(|threads| {
        let others = [rng.fork(), rng.fork()].map(|rng| threads.spawn(move || work(rng)));
        others.into_iter().map(|it| it.join().unwrap()).fold(work(rng.fork()), Result::and)
    })
}

/// Connects all three workers to every rank, which answers native gets until it has used every slot
/// of their queues. UCX can crash a rank whose peer dies while it connects, or maps one of those.
fn connect(world: &World) -> Result<()> {
    let window = world.dynamic::<u8>()?;
    let (offset, epoch, together) = (window.attach([0])?, window.lock_all()?, Barrier::new(3));
    let fixed = world.create(vec![0u8])?;
    let native = fixed.lock_all()?;
    world.barrier()?;
    let reach = || {
        (0..world.size()).for_each(|target| epoch.get(&mut [0], target, offset).unwrap());
        for target in 0..world.size() {
            let mut bytes = [[0]; SLOTS];
            native.scope(|s| bytes.iter_mut().try_for_each(|it| s.get(it, target, 0))).unwrap();
        }
        together.wait();
    };
    thread::scope(|threads| {
        let others = [threads.spawn(reach), threads.spawn(reach)];
        reach();
        others.into_iter().for_each(|it| it.join().unwrap());
    });
    epoch.unlock().and(native.unlock())
}

/// `shared` draws the same numbers on every rank.
fn work_until_failure(world: &World, shared: &mut Rng) -> Result<Infallible> {
    let own = &mut Rng::with_seed(shared.u64(..) ^ rank() as u64);
    let all: Vec<_> = (0..world.size()).collect();
    loop {
        let group = world.duplicate()?;
        let window =
            if shared.bool() { group.allocate(LEN)? } else { group.create(vec![0; LEN])? };
        match shared.u8(..4) {
            0 => traffic(&window, None, own)?,
            1 => traffic(&window, Some(&*window.lock_all()?), own)?,
            2 => {
                let fence = window.fence()?;
                traffic(&window, Some(&fence), own)?;
                fence.end()?;
            }
            _ => {
                let (exposure, access) = (window.post(&all)?, window.start(&all)?);
                traffic(&window, Some(&access), own)?;
                access.complete()?;
                exposure.wait()?;
            }
        }
        group.all_reduce(Op::Sum, &mut [1; 100])?;
        window.free()?;
    }
}

#[test]
fn every_survivor_names_a_rank_that_dies_at_a_random_moment() {
    let rng = &mut Rng::with_seed(seed());
    for _ in 0..5 {
        let ranks = rng.usize(2..=5);
        // Not native over TCP, where UCX aborts a target that answers an origin which has gone.
        let job = match rng.u8(..5) {
            0 => mortal_job(ranks),
            1 => mortal_job(ranks).paths([Path::Batched]),
            2 => mortal_job(ranks).paths([Path::Native]).env("OSC_MAX_WORKERS", "3"),
            3 => mortal_job(ranks).transports([Transport::Mixed]),
            _ => scattered_job(ranks),
        };
        let (victim, killed, program) = (rng.usize(..ranks), rng.u8(..3) != 0, rng.u64(..));
        let life = Duration::from_micros(rng.u64(..300_000));
        let body = || {
            let world = World::init()?;
            if Config::current().path == Some(Path::Native) {
                connect(&world)?;
            }
            meet("started", ranks);
            let start = Instant::now();
            if rank() == victim {
                thread::spawn(move || {
                    thread::sleep(life);
                    if killed { Process::this().kill() } else { process::exit(0) }
                });
            }
            let error = error_of(work_until_failure(&world, &mut Rng::with_seed(program)));
            while rank() == victim {
                // Another thread is in `exit`.
                thread::park();
            }
            assert_blames(&error, victim, if killed { "died" } else { "left without finalizing" });
            assert!(start.elapsed() < life + soon(), "it took {:?}", start.elapsed());
            Ok(())
        };
        job.launch(body, |outcome| {
            assert_survived(outcome, victim);
            assert!(killed || outcome.ranks[victim].status.unwrap().code().is_some());
        });
    }
}
