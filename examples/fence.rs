//! `fence`: heat spreads around a ring, and the ranks swap their edge cells at every step.

use osc_core::{Op, World};

const CELLS: usize = 8;

/// Run it with `mpirun -n 4 target/debug/examples/fence`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let mut cells = vec![0.0; CELLS];
    cells[0] = if rank == 0 { 100.0 } else { 0.0 };

    // Two pairs of edges, used by turns, so that one fence per step is enough.
    let edges = world.allocate::<f64>(4)?;
    let mut fence = edges.fence()?;
    for step in 0..50 {
        let pair = step % 2 * 2;
        fence.put(&cells[CELLS - 1..], (rank + 1) % size, pair)?;
        fence.put(&cells[..1], (rank + size - 1) % size, pair + 1)?;
        fence.next_phase()?;
        cells.insert(0, edges.local().load(pair)?);
        cells.push(edges.local().load(pair + 1)?);
        cells = cells.windows(3).map(|near| near.iter().sum::<f64>() / 3.0).collect();
    }
    fence.end()?;

    let mut heat = [cells.iter().sum::<f64>()];
    world.all_reduce(Op::Sum, &mut heat)?;
    if rank == 0 {
        println!("the heat is still {:.3}", heat[0]);
    }
    edges.free()?;
    Ok(world.finalize()?)
}
