//! A histogram whose bins are spread over all ranks.

use osc_core::{Array, Distribution, Op, World};

/// Runs on every rank.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let mut counts = Array::<u64>::new(&world, 1000, Distribution::Block)?;
    let bins: Vec<usize> = (0..100_000).map(|_| fastrand::usize(..1000)).collect();

    let epoch = counts.lock_all()?;
    counts.scatter_accumulate(&epoch, Op::Sum, &[1], &bins)?;
    epoch.unlock()?;

    let parts = counts.read_only()?; // once every rank has unlocked
    let mut total = [parts.local().iter().sum::<u64>()];
    parts.end()?;
    world.all_reduce(Op::Sum, &mut total)?;
    println!("rank {} sees {} samples in all", world.rank(), total[0]);
    Ok(world.finalize().map_err(osc_core::Error::from)?)
}
