//! Threads that put, and others that flush for them. Every byte is compared.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use anyhow::{Context, Result};
use osc_core::{Epoch, World};
use osc_tests::{Arena, Config, Flavor, on_threads, same};

use crate::{job, length, rng, rounds};

const THREADS: usize = 8;
/// The bytes that each thread of each rank has at each target: more than any batch holds.
const SLOT: usize = 70_000;

struct Put {
    target: usize,
    offset: usize,
    bytes: Vec<u8>,
}

/// What one thread puts in one round. No two overlap, since puts are not ordered.
fn puts(key: (usize, Flavor), ranks: usize, origin: usize, thread: usize) -> Vec<Put> {
    let mut rng = rng((key.0, key.1 as u8, Config::current().to_string(), origin, thread));
    let (slot, mut used) = ((origin * THREADS + thread) * SLOT, vec![0; ranks]);
    let put = |_| {
        let target = rng.usize(..ranks);
        let start = used[target] + rng.usize(..16);
        let mut bytes = vec![0; length(&mut rng, SLOT.checked_sub(start + 1)? + 1)];
        rng.fill(&mut bytes);
        used[target] = start + bytes.len();
        Some(Put { target, offset: slot + start, bytes })
    };
    (0..24).filter_map(put).collect()
}

/// In each round new threads put and end, and one that has put nothing flushes. Whether that
/// worked is judged by the targets themselves, before the epoch ends.
fn come_and_go(world: &World, arena: &Arena<u8>) -> Result<()> {
    let (rank, ranks) = (world.rank(), world.size());
    let mut model = vec![0; ranks * THREADS * SLOT];
    let epoch = arena.lock_all()?;
    for round in 0..rounds(4) {
        let key = (round, arena.flavor());
        let threads = |origin| if round == 1 { THREADS } else { rng((round, origin)).usize(1..=8) };
        on_threads(threads(rank), |thread| {
            let mine = puts(key, ranks, rank, thread);
            Ok(mine.iter().try_for_each(|put| epoch.put(&put.bytes, put.target, put.offset))?)
        })?;
        match round % 3 {
            0 => epoch.flush_all()?,
            1 => (0..ranks).try_for_each(|target| epoch.flush(target))?,
            _ => on_threads(ranks, |target| Ok(epoch.flush(target)?))?,
        }
        world.barrier()?;
        let found = arena.contents()?;
        for origin in 0..ranks {
            let all = (0..threads(origin)).flat_map(|thread| puts(key, ranks, origin, thread));
            for put in all.filter(|put| put.target == rank) {
                model[put.offset..][..put.bytes.len()].copy_from_slice(&put.bytes);
            }
        }
        same(&found, &model).with_context(|| format!("after round {round}"))?;
        world.barrier()?;
    }
    Ok(epoch.unlock()?)
}

/// Flushes the puts that other threads have counted in `issued`, and reads them back through this
/// thread's own worker, which would overtake any that the flush had missed.
fn flush_and_compare(epoch: &Epoch<u8>, plans: &[Vec<Put>], issued: &[AtomicUsize]) -> Result<()> {
    let mut checked = vec![0; plans.len()];
    while checked.iter().zip(plans).any(|(&checked, plan)| checked < plan.len()) {
        for ((plan, issued), checked) in plans.iter().zip(issued).zip(&mut checked) {
            let until = issued.load(Acquire);
            let Some(newest) = plan[*checked..until].last() else { continue };
            if until % 2 == 0 {
                epoch.flush(newest.target)?
            } else {
                epoch.flush_all()?
            }
            let mut found = vec![0; newest.bytes.len()];
            epoch.get(&mut found, newest.target, newest.offset)?;
            same(&found, &newest.bytes)?;
            *checked = until;
        }
        thread::yield_now();
    }
    Ok(())
}

/// Two threads flush while six are still putting.
fn flush_streams(world: &World, arena: &Arena<u8>) -> Result<()> {
    const WRITERS: usize = THREADS - 2;
    let epoch = arena.lock_all()?;
    for round in 0..rounds(2) {
        let key = (usize::MAX - round, arena.flavor());
        let plans: Vec<_> =
            (0..WRITERS).map(|t| puts(key, world.size(), world.rank(), t)).collect();
        let issued: [AtomicUsize; WRITERS] = Default::default();
        on_threads(THREADS, |thread| {
            let Some(plan) = plans.get(thread) else {
                return flush_and_compare(&epoch, &plans, &issued);
            };
            for put in plan {
                epoch.put(&put.bytes, put.target, put.offset)?;
                issued[thread].fetch_add(1, Release);
                thread::yield_now();
            }
            Ok(())
        })?;
        epoch.flush_all()?;
    }
    Ok(epoch.unlock()?)
}

fn both(world: &World) -> Result<()> {
    Arena::each(world, Flavor::BASIC, world.size() * THREADS * SLOT, |arena| {
        come_and_go(world, arena)?;
        flush_streams(world, arena)
    })
}

#[test]
fn a_flush_completes_the_puts_of_threads_that_have_ended_or_are_still_putting() {
    job(4).run(both);
}

#[test]
fn a_flush_completes_the_puts_of_threads_that_share_workers() {
    job(3).env("OSC_MAX_WORKERS", "2").run(both);
}
