//! A breadth-first search of a graph whose vertices are dealt out to the ranks in turn. Each level
//! is one round of a mailbox.

use osc_core::{Op, World};

const SIDE: usize = 200;

/// The graph is a square grid.
fn neighbours(vertex: usize) -> impl Iterator<Item = usize> {
    let (row, column) = (vertex / SIDE, vertex % SIDE);
    let steps = [
        (row.wrapping_sub(1), column),
        (row + 1, column),
        (row, column.wrapping_sub(1)),
        (row, column + 1),
    ];
    steps
        .into_iter()
        .filter(|&(row, column)| row < SIDE && column < SIDE)
        .map(|(row, column)| row * SIDE + column)
}

/// Runs on every rank.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let (mailbox, ranks) = (world.mailbox::<usize>()?, world.size());
    let mut levels = vec![None; (SIDE * SIDE).div_ceil(ranks)];
    let mut frontier = Vec::new();
    if world.rank() == 0 {
        levels[0] = Some(0);
        frontier.push(0);
    }

    let mut depth = 0;
    loop {
        let mut next = Vec::new();
        let mut sender = mailbox.sender(|vertex, _| {
            if levels[vertex / ranks].is_none() {
                levels[vertex / ranks] = Some(depth + 1);
                next.push(vertex);
            }
            Ok(())
        })?;
        for vertex in frontier.into_iter().flat_map(neighbours) {
            sender.send(vertex % ranks, vertex)?;
        }
        sender.finish()?;
        drop(sender);

        let mut found = [next.len()];
        world.all_reduce(Op::Sum, &mut found)?;
        if found == [0] {
            break;
        }
        (frontier, depth) = (next, depth + 1);
    }

    let mut reached = [levels.iter().flatten().count()];
    world.reduce(Op::Sum, &mut reached, 0)?;
    if world.rank() == 0 {
        println!("{} vertices are within {depth} steps", reached[0]);
    }
    Ok(world.finalize().map_err(osc_core::Error::from)?)
}
