//! Many tokio tasks look values up on other ranks, and no thread blocks for any of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use osc_core::{Error, OwnedLockAll, World};
use tokio::task::JoinSet;

const KEYS: usize = 1000;

async fn look_up(table: Arc<OwnedLockAll<u64>>, key: usize) -> Result<u64> {
    let ranks = table.window().group().size();
    Ok(table.request_get(vec![0], key % ranks, key / ranks)?.await?[0])
}

async fn serve(world: &World, table: &Arc<OwnedLockAll<u64>>) -> Result<()> {
    let lookups = JoinSet::from_iter((0..KEYS).map(|key| look_up(table.clone(), key)));
    let sum = lookups.join_all().await.into_iter().sum::<Result<u64>>()?;

    // Each rank hands its sum to the next, and gives the one before it a minute to do likewise.
    table.put_notify(&[sum], (world.rank() + 1) % world.size(), KEYS, 0)?;
    table.flush_all_async().await?;
    tokio::time::timeout(Duration::from_secs(60), table.window().wait_notify_async(0, 1)).await??;
    println!("the squares add up to {}", table.window().local().load(KEYS)?);
    Ok(world.request_barrier()?.await?)
}

/// Runs on every rank.
pub fn main() -> Result<()> {
    let world = World::init()?;
    let squares = world.allocate_with(KEYS + 1, |part| {
        let keys = (world.rank()..KEYS).step_by(world.size());
        part.iter_mut().zip(keys).for_each(|(value, key)| *value = (key * key) as u64);
    })?;
    let table = Arc::new(squares.into_lock_all()?);
    tokio::runtime::Runtime::new()?.block_on(serve(&world, &table))?;
    drop(table);
    Ok(world.finalize().map_err(Error::from)?)
}
