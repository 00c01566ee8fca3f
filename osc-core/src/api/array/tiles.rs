//! A range or tile of an array, as one operation on each rank that has some of it.

use std::ops::Range;

use super::Map;
use super::axis::Run;
use crate::{Layout, Result};

/// It lies within its array.
pub(super) struct Tile {
    pub map: Map,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// One rank's share of a tile: where it is in the origin's buffer, and in that rank's part.
pub(super) struct Share {
    pub rank: usize,
    pub origin: Layout,
    pub target: Layout,
}

impl Tile {
    pub fn for_each_share(&self, mut each: impl FnMut(Share) -> Result<()>) -> Result<()> {
        let (Map { rows, columns }, pitch) = (&self.map, self.columns.len());
        if self.rows.is_empty() || pitch == 0 {
            return Ok(());
        }
        for (column_rank, local_columns) in columns.owners(&self.columns) {
            let (mut row, width) = (Layout::default(), columns.below(column_rank, columns.len));
            for Run { start, block, count } in columns.runs(column_rank, &local_columns) {
                let first = start - self.columns.start;
                row.push(first as isize, block, count, columns.turn() as isize)?;
            }
            for (row_rank, local_rows) in rows.owners(&self.rows) {
                let mut origin = Layout::default();
                for Run { start, block, count } in rows.runs(row_rank, &local_rows) {
                    let (mut band, first) = (Layout::default(), (start - self.rows.start) * pitch);
                    band.push_copies(&row, 0, block, pitch as isize)?;
                    let stride = rows.turn() * pitch;
                    origin.push_copies(&band, first as isize, count, stride as isize)?;
                }
                let target = Layout::strided(local_rows.len(), local_columns.len(), width)?;
                let target = target.at(local_rows.start * width + local_columns.start);
                each(Share { rank: row_rank * columns.ranks + column_rank, origin, target })?;
            }
        }
        Ok(())
    }
}

impl Share {
    /// Its elements in the buffer and their offset at the rank, if they are in a row on both sides.
    pub fn as_block(&self) -> Option<(Range<usize>, usize)> {
        let (start, offset) = (self.origin.as_block()? as usize, self.target.as_block()? as usize);
        Some((start..start + self.origin.len(), offset))
    }
}
