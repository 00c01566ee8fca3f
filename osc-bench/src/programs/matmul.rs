//! A product of square matrices whose rows are spread over all ranks. A rank has its rows of A and C
//! to itself, and gets B one panel of columns after another.

use anyhow::Result;
use osc_core::Distribution::{Block, Whole};
use osc_core::{Array, Group};

use crate::case::{Case, next_rank};
use crate::memory::Aligned;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

/// A panel is multiplied in tiles of up to this many rows and columns.
const TILE: [usize; 2] = [32, 128];

/// Small whole numbers, whose sums of products are exact.
fn element(matrix: usize, [row, column]: [usize; 2]) -> f64 {
    ((3 * row + 5 * column + matrix) % 7) as f64
}

/// Adds to `c` the product of `a` and `tile`, whose rows are as long as `c`.
#[inline(never)]
fn multiply_row(c: &mut [f64], a: &[f64], tile: &[f64]) {
    let (len, mut fours) = (c.len(), tile.chunks_exact(4 * c.len()));
    for (a, rows) in a.chunks(4).zip(&mut fours) {
        let row = |number: usize| &rows[number * len..][..len];
        let ([a0, a1, a2, a3], [b0, b1, b2, b3]) =
            ([a[0], a[1], a[2], a[3]], [0, 1, 2, 3].map(row));
        (0..len).for_each(|at| c[at] += a0 * b0[at] + a1 * b1[at] + a2 * b2[at] + a3 * b3[at]);
    }
    for (factor, row) in a[tile.len() / len / 4 * 4..].iter().zip(fours.remainder().chunks(len)) {
        c.iter_mut().zip(row).for_each(|(sum, b)| *sum += factor * b);
    }
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let n = case.size;
    let b = Array::from_fn(group, [n, n], [Block, Whole], |index| element(1, index))?;
    let a = Vec::from_iter(b.local_indices().map(|index| element(0, index)));
    let (mut c, mut panel) = (Aligned::filled(0.0, a.len())?, Aligned::filled(0.0, n * TILE[1])?);
    let stopwatch = Stopwatch::new(case, Pace::Lockstep(group));

    let epoch = b.lock_all()?;
    let laps = team::alone(|member| {
        stopwatch.time(member, |_| {
            c.fill(0.0);
            for columns in (0..n).step_by(TILE[1]).map(|first| first..n.min(first + TILE[1])) {
                let panel = &mut panel[..n * columns.len()];
                b.get(&epoch, panel, [0..n, columns.clone()])?;
                for (tile, first) in
                    panel.chunks(TILE[0] * columns.len()).zip((0..).step_by(TILE[0]))
                {
                    for (c, a) in c.chunks_mut(n).zip(a.chunks(n)) {
                        multiply_row(&mut c[columns.clone()], &a[first..], tile);
                    }
                }
            }
            Ok(())
        })
    })?;
    epoch.unlock()?;

    let product = |[row, column]: [usize; 2]| {
        (0..n).map(|k| element(0, [row, k]) * element(1, [k, column])).sum::<f64>()
    };
    let verified = b.local_indices().map(product).eq(c.iter().copied());
    let path = b.window().path(next_rank(group))?.to_string();
    b.free()?;
    Ok(Outcome::new(Timing::new([&laps], n * n * n), path, verified).of_both())
}
