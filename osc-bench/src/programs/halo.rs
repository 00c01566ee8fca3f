//! A Jacobi stencil on a periodic 2-D grid, with one tile for each thread of each rank.
//!
//! Before a step a tile puts its four edges, two of them strided, into its neighbours' inboxes in
//! the window. Even and odd steps have inboxes of their own, so one synchronisation a step is
//! enough. A round is [`STEPS`] steps from the starting values, and must match a serial solution
//! bit for bit. An operation is one update of one cell.

use anyhow::Result;
use osc_core::{Epoch, Group, Layout};
use parking_lot::RwLock;

use super::tile::Tile;
use crate::case::{Case, Workload};
use crate::memory::{Arena, zeroed};
use crate::outcome::Outcome;
use crate::stopwatch::{Laps, Pace, Stopwatch, Timing};
use crate::team::{self, Member};

const STEPS: usize = 32;

/// Up, down, left and right, so that `side ^ 1` is the opposite one.
const SIDES: usize = 4;

/// How the tiles are dealt out: ranks form a near-square grid, and stack their threads' tiles.
struct Grid {
    rows: usize,
    columns: usize,
    threads: usize,
    edge: usize,
}

impl Grid {
    fn new(ranks: usize, threads: usize, edge: usize) -> Self {
        let rank_rows = (1..=ranks.isqrt()).rfind(|&rows| ranks.is_multiple_of(rows)).unwrap_or(1);
        Self { rows: rank_rows * threads, columns: ranks / rank_rows, threads, edge }
    }

    fn position(&self, rank: usize, thread: usize) -> [usize; 2] {
        [rank / self.columns * self.threads + thread, rank % self.columns]
    }

    /// The rank and thread on each side of a tile.
    fn neighbours(&self, [row, column]: [usize; 2]) -> [(usize, usize); SIDES] {
        [(self.rows - 1, 0), (1, 0), (0, self.columns - 1), (0, 1)].map(|(down, right)| {
            let (row, column) = ((row + down) % self.rows, (column + right) % self.columns);
            (row / self.threads * self.columns + column, row % self.threads)
        })
    }

    /// Where, in its rank's window, a thread receives the ghosts of one side.
    fn inbox(&self, thread: usize, parity: usize, side: usize) -> usize {
        ((2 * thread + parity) * SIDES + side) * self.edge
    }
}

/// One edge of a tile on its way to a neighbour.
struct Route {
    /// The edge's first cell in the tile.
    first: usize,
    /// For a column, its layout in the tile and in the inbox.
    strided: Option<(Layout, Layout)>,
    rank: usize,
    offset: usize,
}

/// The routes of a tile for the steps of one parity.
struct Routes([Route; SIDES]);

impl Routes {
    fn new(grid: &Grid, position: [usize; 2], starts: &[usize], parity: usize) -> Result<Self> {
        let (edge, pitch) = (grid.edge, grid.edge + 2);
        let column = Layout::strided(edge, 1, pitch)?;
        let neighbours = grid.neighbours(position);
        Ok(Self(std::array::from_fn(|side| {
            let (rank, thread) = neighbours[side];
            Route {
                first: [pitch + 1, edge * pitch + 1, pitch + 1, pitch + edge][side],
                strided: (side >= 2).then(|| (column.clone(), Layout::contiguous(edge))),
                rank,
                offset: starts[rank] + grid.inbox(thread, parity, side ^ 1),
            }
        })))
    }

    /// Puts the tile's edges, each followed by a notification on `counter` if there is one.
    fn send(&self, epoch: &Epoch<f64>, tile: &Tile, counter: Option<usize>) -> Result<()> {
        for &Route { first, ref strided, rank, offset } in &self.0 {
            let cells = &tile.cells[first..];
            match (strided, counter) {
                (None, None) => epoch.put(&cells[..tile.edge], rank, offset)?,
                (None, Some(counter)) => {
                    epoch.put_notify(&cells[..tile.edge], rank, offset, counter)?;
                }
                (Some((column, inbox)), _) => {
                    epoch.put_layout(cells, column, rank, offset, inbox)?;
                    counter.map(|counter| epoch.notify(rank, counter)).transpose()?;
                }
            }
        }
        Ok(())
    }
}

/// Copies a thread's four inboxes into its tile's ghost cells.
fn unpack(inboxes: &[f64], tile: &mut Tile) {
    let (edge, pitch) = (tile.edge, tile.edge + 2);
    let inbox = |side: usize| &inboxes[side * edge..][..edge];
    tile.cells[1..][..edge].copy_from_slice(inbox(0));
    tile.cells[(edge + 1) * pitch + 1..][..edge].copy_from_slice(inbox(1));
    let rows = tile.cells[pitch..].chunks_exact_mut(pitch);
    for ((row, &left), &right) in rows.zip(inbox(2)).zip(inbox(3)) {
        (row[0], row[edge + 1]) = (left, right);
    }
}

/// Runs one tile on each thread. `exchange` sends a tile's edges and waits for its ghosts.
fn solve(
    group: &Group,
    case: &Case,
    grid: &Grid,
    arena: &Arena<f64>,
    exchange: impl Fn(&Member, &Routes, &Tile, usize) -> Result<()> + Sync,
) -> Result<Vec<(Laps, bool)>> {
    let stopwatch = Stopwatch::new(case, Pace::Coupled(group));
    team::run(case.threads, |member| {
        let edge = grid.edge;
        let position = grid.position(group.rank(), member.index);
        let routes = |parity| Routes::new(grid, position, &arena.starts, parity);
        let routes = [routes(0)?, routes(1)?];
        let (corner, extent) =
            (position.map(|p| p * edge), [grid.rows * edge, grid.columns * edge]);
        let initial = || Tile::initial(edge, corner, extent);
        let (start, mut tile, mut spare) = (initial()?, initial()?, initial()?);
        let solution = Tile::solution(edge, corner, extent, STEPS)?;
        let mut inboxes = zeroed(SIDES * edge)?;

        let mut right = true;
        let laps = stopwatch.time(member, |_| {
            tile.cells.copy_from_slice(&start.cells);
            for parity in (0..STEPS).map(|step| step % 2) {
                exchange(member, &routes[parity], &tile, parity)?;
                arena.read(grid.inbox(member.index, parity, 0), &mut inboxes)?;
                unpack(&inboxes, &mut tile);
                tile.step(&mut spare);
            }
            let bits = bytemuck::cast_slice::<f64, u64>;
            right &= tile.rows().map(bits).eq(solution.chunks_exact(edge).map(bits));
            Ok(())
        })?;
        Ok((laps, right))
    })
}

/// halo and halo-notify.
pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let grid = Grid::new(group.size(), case.threads, case.size / size_of::<f64>());
    let arena = Arena::<f64>::open(group, case.flavor, grid.inbox(case.threads, 0, 0))?;
    let threads;
    if case.workload == Workload::Halo {
        let fence = RwLock::new(arena.window.fence()?);
        threads = solve(group, case, &grid, &arena, |member, routes, tile, _| {
            routes.send(&fence.read(), tile, None)?;
            member.meet_for(|| Ok(fence.write().next_phase()?))
        })?;
        fence.into_inner().end()?;
    } else {
        // A neighbour can be one step ahead and no more, so a counter for each parity will do.
        let guard = arena.window.lock_all()?;
        let epoch = &*guard;
        threads = solve(group, case, &grid, &arena, |member, routes, tile, parity| {
            routes.send(epoch, tile, Some(parity))?;
            if member.is_first() {
                arena.window.wait_notify(parity, (SIDES * case.threads) as u64, None)?;
            }
            member.meet()
        })?;
        guard.unlock()?;
    }
    let updates = group.size() * STEPS * grid.edge * grid.edge;
    let timing = Timing::new(threads.iter().map(|(laps, _)| laps), updates);
    let verified = threads.iter().all(|&(_, right)| right);
    let outcome = Outcome::new(timing, arena.close()?, verified);
    // Columns go by layouts. Rows go by plain puts, if they leave their rank at all.
    Ok(if grid.rows > grid.threads { outcome.of_both() } else { outcome.of_packed() })
}
