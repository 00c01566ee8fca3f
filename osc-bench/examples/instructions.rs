//! A fixed number of one operation, for `ci/instructions` to count under callgrind.
//!
//! `instructions OPERATION` runs alone, as one rank that is its own target, so that no
//! wait for another process blurs the count. It prints the path and the number of operations.

use std::hint::black_box;

use anyhow::{Context, Result, bail, ensure};
use osc_core::{Epoch, Op, World};

const BATCH: usize = 64;
const ROUNDS: usize = 500;
/// Each offset once, with none next to the one before it.
const SHUFFLED: [usize; BATCH] = {
    let (mut offsets, mut place) = ([0; BATCH], 0);
    while place < BATCH {
        offsets[place] = place * 37 % BATCH;
        place += 1;
    }
    offsets
};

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

fn add(epoch: &Epoch<u64>, target: usize, _: &mut [u64]) -> osc_core::Result<()> {
    for &offset in black_box(&SHUFFLED) {
        epoch.accumulate(Op::Sum, &[1], target, offset)?;
    }
    epoch.flush(target)
}

fn scatter_add(epoch: &Epoch<u64>, target: usize, _: &mut [u64]) -> osc_core::Result<()> {
    epoch.scatter_accumulate(Op::Sum, &[1], target, black_box(&SHUFFLED))?;
    epoch.flush(target)
}

fn gather(epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> osc_core::Result<()> {
    epoch.gather(buffer, target, black_box(&SHUFFLED))
}

/// The function inside which callgrind counts.
#[inline(never)]
fn counted(round: Round, epoch: &Epoch<u64>, target: usize, buffer: &mut [u64]) -> Result<()> {
    (0..ROUNDS).try_for_each(|_| Ok(round(epoch, target, buffer)?))
}

fn main() -> Result<()> {
    const USAGE: &str = "usage: instructions put|get|fetch-add|add|scatter-add|gather";
    // What the buffer and the window hold in the end.
    let (round, expected): (Round, _) = match std::env::args().nth(1).context(USAGE)?.as_str() {
        "put" => (put, (7, 7)),
        "get" => (get, (0, 0)),
        "fetch-add" => (fetch_add, (ROUNDS, ROUNDS + 1)),
        "add" => (add, (7, ROUNDS + 1)),
        "scatter-add" => (scatter_add, (7, ROUNDS + 1)),
        "gather" => (gather, (0, 0)),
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
    let is_right = buffer == [expected.0 as u64; BATCH]
        && window.local().load(BATCH - 1)? == expected.1 as u64;
    ensure!(is_right, "the operations gave a wrong answer");

    println!("{} {}", window.path(world.rank())?, ROUNDS * BATCH);
    window.free()?;
    world.finalize()?;
    Ok(())
}
