//! `post` and `start`: values move around a ring, and each rank waits only for its neighbours.

use osc_core::World;

/// Run it with `mpirun -n 4 target/debug/examples/post_start`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let inbox = world.allocate::<usize>(1)?;

    let mut value = rank;
    for _ in 1..size {
        let exposure = inbox.post(&[left])?;
        let access = inbox.start(&[right])?;
        access.put(&[value], right, 0)?;
        access.complete()?;
        exposure.wait()?;
        value = inbox.local().load(0)?;
    }
    println!("rank {rank} has the value of rank {value}");

    inbox.free()?;
    Ok(world.finalize()?)
}
