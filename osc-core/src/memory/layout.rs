//! Which parts of a buffer or a window an operation covers.

use std::ops::Range;

use crate::Result;
use crate::error::{ensure, error};

/// A sequence of blocks: the part of a buffer, or of a target's memory, that one operation covers.
///
/// It counts in elements, or for a [raw window](crate::raw::Window) in bytes. An operation pairs the
/// origin's elements with the target's in order, so the two layouts need only be equally long. Make
/// a layout once and use it many times.
///
/// ```
/// # use osc_core::Layout;
/// // The second column of a 100 x 50 matrix, stored row by row, said in two ways.
/// let column = Layout::strided(100, 1, 50)?.at(1);
/// let again = Layout::subarray(&[100, 50], &[100, 1], &[0, 1])?;
/// assert_eq!((column.len(), again.len()), (100, 100));
/// # Ok::<(), osc_core::Error>(())
/// ```
#[doc(alias = "MPI_Datatype")]
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub(crate) runs: Vec<Run>,
    /// Added to every run's offset.
    pub(crate) shift: i128,
    len: usize,
    /// From the lowest element to past the highest, before the shift.
    bounds: Range<i128>,
    /// The greatest common divisor of the blocks' lengths.
    granule: usize,
}

/// `count` blocks of `block` elements, each `stride` after the one before. Neither is zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub offset: isize,
    pub block: usize,
    pub count: usize,
    pub stride: isize,
}

impl Layout {
    /// The first `len` elements.
    #[doc(alias = "MPI_Type_contiguous")]
    pub fn contiguous(len: usize) -> Self {
        let runs = (len != 0).then_some(Run { offset: 0, block: len, count: 1, stride: 0 });
        Self {
            runs: runs.into_iter().collect(),
            shift: 0,
            len,
            bounds: 0..len as i128,
            granule: len,
        }
    }

    /// `count` blocks of `block` elements, each starting `stride` after the one before.
    #[doc(alias = "MPI_Type_vector")]
    pub fn strided(count: usize, block: usize, stride: usize) -> Result<Self> {
        let mut layout = Self::default();
        layout.push(0, block, count, signed(stride)?).map(|()| layout)
    }

    /// Blocks anywhere and in any order, each given as its offset and its length.
    #[doc(alias = "MPI_Type_indexed")]
    pub fn indexed(blocks: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        let mut layout = Self::default();
        blocks.into_iter().try_for_each(|(offset, len)| layout.push(signed(offset)?, len, 1, 0))?;
        Ok(layout)
    }

    /// The box of shape `sizes` at `starts` in an array of shape `array`, whose last index varies
    /// fastest.
    #[doc(alias = "MPI_Type_create_subarray")]
    pub fn subarray(array: &[usize], sizes: &[usize], starts: &[usize]) -> Result<Self> {
        let fits = |axis: usize| {
            starts[axis].checked_add(sizes[axis]).is_some_and(|end| end <= array[axis])
        };
        let axes = array.len();
        ensure!(
            sizes.len() == axes && starts.len() == axes && (0..axes).all(fits),
            Argument,
            "a box of {sizes:?} at {starts:?} does not fit an array of {array:?}"
        );
        let (mut layout, mut pitch) = (Self::contiguous(1), 1usize);
        for axis in (0..axes).rev() {
            let next = pitch.checked_mul(array[axis]).ok_or_else(too_large)?;
            let mut outer = Self::default();
            outer.push_copies(
                &layout,
                signed(starts[axis] * pitch)?,
                sizes[axis],
                signed(pitch)?,
            )?;
            (layout, pitch) = (outer, next);
        }
        Ok(layout)
    }

    /// The same blocks, `offset` elements further on.
    #[must_use]
    pub fn at(mut self, offset: usize) -> Self {
        self.shift += offset as i128;
        self
    }

    /// The number of elements covered.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it covers nothing.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts, if it is a single block.
    pub fn as_block(&self) -> Option<isize> {
        let [Run { offset, count: 1, .. }] = self.runs[..] else { return None };
        isize::try_from(offset as i128 + self.shift).ok()
    }

    /// The offset and the length of each block, in order. Blocks that touch may come as one.
    pub fn blocks(&self) -> impl Iterator<Item = (isize, usize)> {
        self.runs.iter().flat_map(|run| {
            let first = run.offset.wrapping_add(self.shift as isize);
            let start = move |index| first.wrapping_add(run.stride.wrapping_mul(index as isize));
            (0..run.count).map(move |index| (start(index), run.block))
        })
    }

    /// Its first `len` elements, or all if it has no more.
    pub fn prefix(&self, len: usize) -> Result<Self> {
        let mut prefix = Self::default();
        for run in &self.runs {
            let left = len - prefix.len;
            let whole = run.count.min(left / run.block);
            let start = |index: usize| {
                let start = run.offset as i128 + self.shift + index as i128 * run.stride as i128;
                isize::try_from(start).map_err(|_| too_large())
            };
            prefix.push(start(0)?, run.block, whole, run.stride)?;
            if whole < run.count {
                prefix.push(start(whole)?, left % run.block, 1, 0)?;
                break;
            }
        }
        Ok(prefix)
    }

    /// Adds `count` blocks of `block` elements, the first at `offset` and each next one `stride`
    /// further. Blocks that continue the last ones evenly are merged with them.
    pub fn push(&mut self, offset: isize, block: usize, count: usize, stride: isize) -> Result<()> {
        let len = block.checked_mul(count).ok_or_else(too_large)?;
        if len == 0 {
            return Ok(());
        }
        let total = self
            .len
            .checked_add(len)
            .filter(|&total| total <= isize::MAX as usize)
            .ok_or_else(too_large)?;
        let offset = isize::try_from(offset as i128 - self.shift).map_err(|_| too_large())?;
        let last = isize::try_from(offset as i128 + (count as i128 - 1) * stride as i128)
            .map_err(|_| too_large())?;
        let (start, end) = (offset.min(last) as i128, offset.max(last) as i128 + block as i128);
        self.bounds = if self.is_empty() {
            start..end
        } else {
            self.bounds.start.min(start)..self.bounds.end.max(end)
        };
        self.len = total;

        let dense = count == 1 || stride == block as isize;
        let run = if dense {
            Run { offset, block: len, count: 1, stride: 0 }
        } else {
            Run { offset, block, count, stride }
        };
        self.granule = gcd(self.granule, run.block);
        match self.runs.last_mut().and_then(|last| Some((last.merged(run)?, last))) {
            Some((merged, last)) => *last = merged,
            None => {
                self.runs.try_reserve(1).map_err(|_| too_large())?;
                self.runs.push(run);
            }
        }
        Ok(())
    }

    /// Adds `count` copies of `inner`, the first moved by `offset` and each next one by `stride` more.
    pub fn push_copies(
        &mut self,
        inner: &Self,
        offset: isize,
        count: usize,
        stride: isize,
    ) -> Result<()> {
        let moved = |run: &Run, copy: usize| {
            let by = (copy as i128 * stride as i128)
                .checked_add(offset as i128 + inner.shift + run.offset as i128);
            by.and_then(|by| isize::try_from(by).ok()).ok_or_else(too_large)
        };
        match inner.runs[..] {
            [] => Ok(()),
            [run] if run.count == 1 => self.push(moved(&run, 0)?, run.block, count, stride),
            [run] if run.stride.checked_mul(run.count as isize) == Some(stride) => {
                let blocks = run.count.checked_mul(count).ok_or_else(too_large)?;
                self.push(moved(&run, 0)?, run.block, blocks, run.stride)
            }
            _ => {
                let runs = inner.runs.len().checked_mul(count).ok_or_else(too_large)?;
                self.runs.try_reserve(runs).map_err(|_| too_large())?;
                let mut copies =
                    (0..count).flat_map(|copy| inner.runs.iter().map(move |run| (copy, run)));
                copies.try_for_each(|(copy, run)| {
                    self.push(moved(run, copy)?, run.block, run.count, run.stride)
                })
            }
        }
    }

    /// From the lowest element to past the highest, each taking `scale`.
    pub(crate) fn bounds(&self, scale: usize) -> Range<i128> {
        let scaled = |bound: i128| {
            if self.is_empty() { 0 } else { (bound + self.shift).saturating_mul(scale as i128) }
        };
        scaled(self.bounds.start)..scaled(self.bounds.end)
    }

    pub(crate) fn granule(&self) -> usize {
        self.granule
    }
}

impl Run {
    /// One run for this one and `next`, if there is one.
    fn merged(self, next: Self) -> Option<Self> {
        let gap = next.offset.checked_sub(self.offset)?;
        if self.count == 1 && next.count == 1 && gap == self.block as isize {
            return Some(Self { block: self.block + next.block, ..self });
        }
        let stride = if self.count == 1 { gap } else { self.stride };
        let even = self.block == next.block
            && stride.checked_mul(self.count as isize) == Some(gap)
            && (next.count == 1 || next.stride == stride);
        even.then_some(Self { count: self.count + next.count, stride, ..self })
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn signed(value: usize) -> Result<isize> {
    isize::try_from(value).map_err(|_| error!(Range, "{value} is too large for a layout"))
}

fn too_large() -> crate::Error {
    error!(Range, "a layout reaches further, or has more blocks, than memory can")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elements(layout: &Layout) -> Vec<isize> {
        layout.blocks().flat_map(|(start, len)| (start..).take(len)).collect()
    }

    #[test]
    fn a_prefix_has_the_first_elements_in_order() {
        let mut layout = Layout::strided(3, 2, 5).unwrap().at(40);
        layout.push(30, 3, 2, -4).unwrap();
        let all = elements(&layout);
        for len in 0..=all.len() + 1 {
            assert_eq!(elements(&layout.prefix(len).unwrap()), all[..len.min(all.len())]);
        }
        assert_eq!(layout.prefix(2).unwrap().as_block(), Some(40));
        assert_eq!(layout.prefix(3).unwrap().as_block(), None);
    }
}
