//! Requests: each rank fetches a block from every rank, and uses each as soon as it is there.

use osc_core::{Request, World};

const BLOCK: usize = 1000;

/// Run it with `mpirun -n 4 target/debug/examples/requests`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let blocks = world.create(vec![world.rank(); BLOCK])?;

    let epoch = blocks.lock_all()?;
    let fetch = |rank| epoch.request_get(vec![0; BLOCK], rank, 0);
    let mut requests = (0..world.size()).map(fetch).collect::<Result<Vec<_>, _>>()?;
    let mut sum = 0;
    while let Some((_, block)) = Request::wait_any(&mut requests)? {
        sum += block.iter().sum::<usize>();
    }
    epoch.unlock()?;
    println!("the blocks add up to {sum}");

    blocks.free()?;
    Ok(world.finalize()?)
}
