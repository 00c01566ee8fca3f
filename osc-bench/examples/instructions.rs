//! A fixed number of one operation, for `ci/instructions` to count under callgrind.
//!
//! `instructions put|get|fetch-add` runs alone, as one rank that is its own target, so that no
//! wait for another process blurs the count. It prints the path and the number of operations.

use std::hint::black_box;

use anyhow::{Context, Result, bail, ensure};
use osc_core::{Epoch, Op, World};

const BATCH: usize = 64;
const ROUNDS: usize = 500;

type Round = fn(&Epoch<u64>, usize, &mut [u64]) -> osc_core::Result<()>;

fn put(epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> osc_core::Result<()> {
    for (offset, value) in buffer.iter().enumerate() {
        epoch.put(&[*value], target, offset)?;
    }
    epoch.flush(target)
}

fn get(epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> osc_core::Result<()> {
    let mut slots = buffer.chunks_exact_mut(1).enumerate();
    epoch.scope(|scope| slots.try_for_each(|(offset, slot)| scope.get(slot, target, offset)))
}

fn fetch_add(epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> osc_core::Result<()> {
    let mut slots = buffer.iter_mut().enumerate();
    epoch.scope(|scope| {
        slots.try_for_each(|(offset, old)| scope.fetch_op(Op::Sum, 1, old, target, offset))
    })
}

/// The function inside which callgrind counts.
#[inline(never)]
fn counted(round: Round, epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> Result<()> {
    (0..ROUNDS).try_for_each(|_| Ok(round(epoch, target, buffer)?))
}

fn main() -> Result<()> {
    const USAGE: &str = "usage: instructions put|get|fetch-add";
    let (round, expected): (Round, _) = match std::env::args().nth(1).context(USAGE)?.as_str() {
        "put" => (put, 7),
        "get" => (get, 0),
        "fetch-add" => (fetch_add, ROUNDS as u64),
        _ => bail!(USAGE),
    };
    let world = World::init()?;
    let window = world.allocate::<u64>(BATCH)?;
    let mut buffer = [7; BATCH];

    let epoch = window.lock_all()?;
    // The first round connects and allocates, which is not the steady state.
    round(&epoch, world.rank(), &mut buffer)?;
    counted(black_box(round), &epoch, world.rank(), &mut buffer)?;
    epoch.unlock()?;
    ensure!(buffer == [expected; BATCH], "the operations gave a wrong answer");

    println!("{} {}", window.path(world.rank())?, ROUNDS * BATCH);
    window.free()?;
    world.finalize()?;
    Ok(())
}
