//! `lock`: each rank appends to a log on rank 0, which takes no part in that.

use osc_core::{LockKind, World};

/// Run it with `mpirun -n 4 target/debug/examples/lock`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    // The number of entries, and then the entries.
    let mut log = world.allocate::<usize>(if world.rank() == 0 { 1 + world.size() } else { 0 })?;

    let lock = log.lock(0, LockKind::Exclusive)?;
    let mut len = [0];
    lock.get(&mut len, 0, 0)?;
    lock.put(&[world.rank().pow(2)], 0, 1 + len[0])?;
    lock.put(&[len[0] + 1], 0, 0)?;
    lock.unlock()?;
    world.barrier()?;

    if world.rank() == 0 {
        log.with_local(|log| {
            log[1..].sort();
            println!("the log has {} entries: {:?}", log[0], &log[1..]);
        })?;
    }
    log.free()?;
    Ok(world.finalize()?)
}
