//! `Spawner`: a program that starts its own ranks when no launcher has.

use osc_core::{Op, Spawner, World, is_launched};

/// Run it with `cargo run --example spawn`.
pub fn main() -> anyhow::Result<()> {
    if !is_launched() {
        let job = Spawner::new(4).run()?;
        anyhow::ensure!(job.success(), "{job}");
        return Ok(());
    }

    let world = World::init()?;
    let counter = world.allocate::<u64>(1)?;
    let ticket = counter.lock_all()?.fetch_op(Op::Sum, 1, 0, 0)?;
    let mut tickets = world.all_gather(&[ticket])?;
    tickets.sort();
    if world.rank() == 0 {
        println!("{} ranks drew the tickets {tickets:?}", world.size());
    }
    counter.free()?;
    Ok(world.finalize()?)
}
