//! A square piece of a periodic grid, and the Jacobi step on it.

use anyhow::Result;

use super::mix;
use crate::memory::zeroed;

/// `edge` by `edge` cells inside a ring of ghost cells, row by row.
pub struct Tile {
    pub edge: usize,
    pub cells: Vec<f64>,
}

impl Tile {
    /// The starting values of the tile whose first cell is at `corner` in a grid of `extent`.
    pub fn initial(edge: usize, corner: [usize; 2], extent: [usize; 2]) -> Result<Self> {
        let mut cells = zeroed((edge + 2) * (edge + 2))?;
        for (y, row) in cells.chunks_exact_mut(edge + 2).skip(1).take(edge).enumerate() {
            for (x, cell) in row[1..=edge].iter_mut().enumerate() {
                let serial = (corner[0] + y) % extent[0] * extent[1] + (corner[1] + x) % extent[1];
                *cell = (mix(serial as u64 + 1) >> 44) as f64;
            }
        }
        Ok(Self { edge, cells })
    }

    /// The cells of that tile after `steps`, row by row, worked out with no communication: from a
    /// tile so much larger that its missing ghosts cannot reach them.
    pub fn solution(
        edge: usize,
        corner: [usize; 2],
        extent: [usize; 2],
        steps: usize,
    ) -> Result<Vec<f64>> {
        let corner = [0, 1].map(|axis| corner[axis] + steps * (extent[axis] - 1));
        let wide = || Self::initial(edge + 2 * steps, corner, extent);
        let (mut tile, mut next) = (wide()?, wide()?);
        for _ in 0..steps {
            tile.step(&mut next);
        }
        Ok(tile
            .rows()
            .skip(steps)
            .take(edge)
            .flat_map(|row| &row[steps..][..edge])
            .copied()
            .collect())
    }

    /// The rows, without ghosts.
    pub fn rows(&self) -> impl Iterator<Item = &[f64]> {
        let rows = self.cells.chunks_exact(self.edge + 2).skip(1).take(self.edge);
        rows.map(|row| &row[1..=self.edge])
    }

    /// Replaces each cell by the mean of its four neighbours, trading storage with `spare`.
    pub fn step(&mut self, spare: &mut Self) {
        let (edge, pitch) = (self.edge, self.edge + 2);
        for first in (1..=edge).map(|y| y * pitch + 1) {
            let [above, below, left, right] = [first - pitch, first + pitch, first - 1, first + 1]
                .map(|start| &self.cells[start..][..edge]);
            mean(&mut spare.cells[first..][..edge], above, below, left, right);
        }
        std::mem::swap(self, spare);
    }
}

#[inline]
fn mean(out: &mut [f64], a: &[f64], b: &[f64], c: &[f64], d: &[f64]) {
    for ((((out, a), b), c), d) in out.iter_mut().zip(a).zip(b).zip(c).zip(d) {
        *out = 0.25 * (a + b + c + d);
    }
}

#[cfg(test)]
mod tests {
    use super::Tile;

    #[test]
    fn the_solution_wraps_round_the_grid() {
        let start = Tile::solution(2, [0, 0], [2, 2], 0).unwrap();
        let (even, odd) = ((start[0] + start[3]) / 2.0, (start[1] + start[2]) / 2.0);
        assert_ne!(even, odd);
        assert_eq!(Tile::solution(2, [0, 0], [2, 2], 1).unwrap(), [odd, even, even, odd]);
    }
}
