//! How the indices along one axis of an array are dealt out to ranks.

use std::ops::Range;

use fastdivide::DividerU64;

use crate::Result;
use crate::error::ensure;

/// How an axis of an [`Array`](crate::Array) is divided among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Distribution {
    /// Each rank has one block. All but the last ones are equally long.
    Block,
    /// Blocks of this many indices go to the ranks in turn. With 1 it is plain cyclic.
    Cyclic(usize),
    /// It is not divided, so that the array's other axis is divided among all ranks.
    Whole,
}

/// `len` indices, in blocks that go to `ranks` ranks in turn. Each keeps its own in order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub len: usize,
    pub ranks: usize,
    block: usize,
    /// Whether no rank has a second block.
    has_one_turn: bool,
    by_block: DividerU64,
    by_ranks: DividerU64,
}

/// `count` blocks of `block` indices, the first at `start`, a turn of the ranks apart.
pub(super) struct Run {
    pub start: usize,
    pub block: usize,
    pub count: usize,
}

impl Axis {
    pub fn new(len: usize, distribution: Distribution, ranks: usize) -> Result<Self> {
        let block = match distribution {
            Distribution::Cyclic(block) => block,
            _ => len.div_ceil(ranks).max(1),
        };
        ensure!(block != 0, Argument, "a cyclic distribution cannot have blocks of 0");
        let block = block.min(len.max(1));
        let [by_block, by_ranks] = [block, ranks].map(|it| DividerU64::divide_by(it as u64));
        Ok(Self {
            len,
            ranks,
            block,
            has_one_turn: len.div_ceil(block) <= ranks,
            by_block,
            by_ranks,
        })
    }

    /// The rank that has `index`, and its index there.
    #[inline(always)]
    pub fn locate(&self, index: usize) -> (usize, usize) {
        let block = self.by_block.divide(index as u64) as usize;
        let within = index - block * self.block;
        if block < self.ranks && self.has_one_turn {
            return (block, within);
        }
        let turns = self.by_ranks.divide(block as u64) as usize;
        (block - turns * self.ranks, turns * self.block + within)
    }

    /// The reverse of that.
    #[inline]
    pub fn global(&self, rank: usize, local: usize) -> usize {
        (local / self.block * self.ranks + rank) * self.block + local % self.block
    }

    /// How many of `rank`'s indices are below `index`.
    pub fn below(&self, rank: usize, index: usize) -> usize {
        let (owner, local) = self.locate(index);
        let turns = local - local % self.block;
        match rank.cmp(&owner) {
            std::cmp::Ordering::Less => turns + self.block,
            std::cmp::Ordering::Equal => local,
            std::cmp::Ordering::Greater => turns,
        }
    }

    /// The distance between two blocks of one rank.
    pub fn turn(&self) -> usize {
        self.block.saturating_mul(self.ranks).min(self.len)
    }

    /// The ranks that have some of `range`, which is not empty, and its indices there.
    pub fn owners(&self, range: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let blocks = (range.start / self.block..range.end.div_ceil(self.block)).take(self.ranks);
        blocks
            .map(|block| block % self.ranks)
            .map(|rank| (rank, self.below(rank, range.start)..self.below(rank, range.end)))
    }

    /// Where the indices `local` of `rank` are in the whole: part of a block, whole ones, and a part.
    pub fn runs(&self, rank: usize, local: &Range<usize>) -> impl Iterator<Item = Run> {
        let first = local.start.next_multiple_of(self.block).min(local.end);
        let count = (local.end - first) / self.block;
        let last = first + count * self.block;
        let runs = [
            (local.start, first - local.start, 1),
            (first, self.block, count),
            (last, local.end - last, 1),
        ];
        let runs = runs.into_iter().filter(|&(_, block, count)| block * count != 0);
        runs.map(move |(start, block, count)| Run { start: self.global(rank, start), block, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owners_runs_cover_a_range_once_and_agree_with_locate() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (len, block) = (rng.usize(1..60), rng.usize(1..70));
            let distribution =
                [Distribution::Block, Distribution::Cyclic(block / rng.usize(1..=block))]
                    [rng.usize(..2)];
            let (axis, start) =
                (Axis::new(len, distribution, rng.usize(1..7)).unwrap(), rng.usize(..len));
            let (range, mut seen) = (start..rng.usize(start + 1..=len), Vec::new());
            for (rank, local) in axis.owners(&range) {
                let blocks = |run: Run| {
                    (0..run.count)
                        .flat_map(move |at| (run.start + at * axis.turn()..).take(run.block))
                };
                let global = Vec::from_iter(axis.runs(rank, &local).flat_map(blocks));
                assert!(
                    global.iter().map(|&it| axis.locate(it)).eq(local.map(|it| (rank, it))),
                    "{axis:?}"
                );
                seen.extend(global);
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(range), "{axis:?}");
        }
    }
}
