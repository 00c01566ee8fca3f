//! Which parts of a buffer or a window an operation covers.

mod walk;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use self::walk::Walk;

use crate::Result;
use crate::error::{ensure, error};

/// A sequence of blocks: the part of a buffer, or of a target's memory, that one operation covers.
///
/// It counts in elements, or for a [raw window](crate::raw::Window) in bytes. An operation pairs the
/// origin's elements with the target's in order, so the two layouts need only be equally long. Make
/// a layout once and use it many times. Its size depends on how it was built, and on no count.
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
    parts: SmallVec<[Part; 1]>,
    /// Added to every part's offset.
    shift: i128,
    len: usize,
    /// From the lowest element to past the highest, before the shift.
    bounds: Range<i128>,
    /// The greatest common divisor of the blocks' lengths.
    granule: usize,
}

#[derive(Clone, Debug)]
enum Part {
    Run(Run),
    Repeat(Repeat),
}

/// Two or more copies of an item, the first moved by `offset` and each next one by `stride` more.
#[derive(Clone, Debug)]
struct Repeat {
    item: Arc<Layout>,
    offset: isize,
    count: usize,
    stride: isize,
    /// Whether the item is a few blocks, and no two copies of it overlap.
    is_simple: bool,
}

/// Copies that come to no more parts than this are written out.
const FEW_PARTS: usize = 8;
/// The most blocks in a simple item.
const FEW_BLOCKS: usize = 256;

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
            parts: runs.into_iter().map(Part::Run).collect(),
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
            let (mut outer, start) = (Self::default(), signed(starts[axis] * pitch)?);
            outer.push_copies(&layout, start, sizes[axis], signed(pitch)?)?;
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
        let [Part::Run(Run { offset, count: 1, .. })] = self.parts[..] else { return None };
        isize::try_from(offset as i128 + self.shift).ok()
    }

    /// The offset and the length of each block, in order. Blocks that touch may come as one.
    pub fn blocks(&self) -> impl Iterator<Item = (isize, usize)> {
        Walk::new(self, 1).flat_map(|run| {
            let start =
                move |index| run.offset.wrapping_add(run.stride.wrapping_mul(index as isize));
            (0..run.count).map(move |index| (start(index), run.block))
        })
    }

    /// Its first `len` elements, or all if it has no more.
    pub fn prefix(&self, len: usize) -> Result<Self> {
        let mut prefix = Self::default();
        for part in &self.parts {
            let (left, (offset, each, count, stride)) = (len - prefix.len, part.copies());
            let whole = count.min(left / each);
            let start =
                |index: usize| place(offset as i128 + self.shift + index as i128 * stride as i128);
            prefix.push_like(part, start(0)?, whole)?;
            if whole < count {
                match part {
                    Part::Run(_) => prefix.push(start(whole)?, left % each, 1, 0)?,
                    Part::Repeat(it) => {
                        prefix.push_copies(&it.item.prefix(left % each)?, start(whole)?, 1, 0)?
                    }
                }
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
        let offset = self.make_room(len, 0..block as i128, (offset, count, stride))?;
        let dense = count == 1 || stride == block as isize;
        let run = if dense {
            Run { offset, block: len, count: 1, stride: 0 }
        } else {
            Run { offset, block, count, stride }
        };
        self.granule = gcd(self.granule, run.block);
        if let Some(Part::Run(last)) = self.parts.last_mut()
            && let Some(merged) = last.merged(run)
        {
            *last = merged;
        } else {
            self.parts.push(Part::Run(run));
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
        let shift = offset as i128 + inner.shift;
        let moved = |part: &Part, copy: usize| {
            place(shift + copy as i128 * stride as i128 + part.copies().0 as i128)
        };
        match &inner.parts[..] {
            [] => Ok(()),
            [part @ Part::Run(run)] if run.count == 1 => {
                self.push(moved(part, 0)?, run.block, count, stride)
            }
            [part] if part.copies().3.checked_mul(part.copies().2 as isize) == Some(stride) => {
                let all = part.copies().2.checked_mul(count).ok_or_else(too_large)?;
                self.push_like(part, moved(part, 0)?, all)
            }
            parts if count <= 1 || parts.len().saturating_mul(count) <= FEW_PARTS => {
                let mut copies = (0..count).flat_map(|copy| parts.iter().map(move |it| (copy, it)));
                copies
                    .try_for_each(|(copy, it)| self.push_like(it, moved(it, copy)?, it.copies().2))
            }
            _ => self.push_repeat(Arc::new(inner.clone()), (offset, count, stride)),
        }
    }

    /// Adds `count` of what `part` is made of, from `offset` on and spaced as they are there.
    fn push_like(&mut self, part: &Part, offset: isize, count: usize) -> Result<()> {
        match part {
            Part::Run(run) => self.push(offset, run.block, count, run.stride),
            Part::Repeat(it) if count <= 1 => self.push_copies(&it.item, offset, count, 0),
            Part::Repeat(it) => self.push_repeat(it.item.clone(), (offset, count, it.stride)),
        }
    }

    fn push_repeat(&mut self, item: Arc<Self>, copies: (isize, usize, isize)) -> Result<()> {
        let ((_, count, stride), bounds) = (copies, item.bounds(1));
        let blocks = item.parts.iter().take(FEW_BLOCKS + 1).map(|part| match part {
            Part::Run(run) => run.count,
            Part::Repeat(_) => usize::MAX,
        });
        let is_simple = blocks.fold(0, usize::saturating_add) <= FEW_BLOCKS
            && bounds.end - bounds.start <= stride.unsigned_abs() as i128;
        let offset =
            self.make_room(item.len.checked_mul(count).ok_or_else(too_large)?, bounds, copies)?;
        self.granule = gcd(self.granule, item.granule);
        self.parts.push(Part::Repeat(Repeat { item, offset, count, stride, is_simple }));
        Ok(())
    }

    /// Accounts for a part of `len` elements, which is copies of something with these `bounds`, and
    /// returns its offset before the shift. If that fails, nothing has changed.
    fn make_room(
        &mut self,
        len: usize,
        bounds: Range<i128>,
        (offset, count, stride): (isize, usize, isize),
    ) -> Result<isize> {
        let total = self.len.checked_add(len).filter(|&total| total <= isize::MAX as usize);
        let offset = place(offset as i128 - self.shift)?;
        let last = place(offset as i128 + (count as i128 - 1) * stride as i128)?;
        let (start, end) =
            (offset.min(last) as i128 + bounds.start, offset.max(last) as i128 + bounds.end);
        place(start)?;
        self.parts.try_reserve(1).map_err(|_| too_large())?;
        let before = if self.is_empty() { start..end } else { self.bounds.clone() };
        self.len = total.ok_or_else(too_large)?;
        self.bounds = before.start.min(start)..before.end.max(end);
        Ok(offset)
    }

    /// From the lowest element to past the highest, each taking `scale`.
    pub(crate) fn bounds(&self, scale: usize) -> Range<i128> {
        let scaled = |bound: i128| {
            if self.is_empty() { 0 } else { (bound + self.shift).saturating_mul(scale as i128) }
        };
        scaled(self.bounds.start)..scaled(self.bounds.end)
    }

    /// The same for each of the pieces that it was built from. Two blocks that were merged into a
    /// run only because any two are evenly spaced count as two again.
    pub(crate) fn bounds_of_parts(&self, scale: usize) -> impl Iterator<Item = Range<i128>> {
        self.parts.iter().flat_map(move |part| {
            let (offset, each, count, stride) = part.copies();
            let (inner, pieces) = match part {
                Part::Run(_) => (0..each as i128, if count == 2 { 2 } else { 1 }),
                Part::Repeat(it) => (it.item.bounds(1), 1),
            };
            (0..pieces).map(move |piece| {
                let first = self.shift + offset as i128 + piece as i128 * stride as i128;
                let last = first + (count - pieces) as i128 * stride as i128;
                let scaled = |bound: i128| bound.saturating_mul(scale as i128);
                scaled(first.min(last) + inner.start)..scaled(first.max(last) + inner.end)
            })
        })
    }

    pub(crate) fn granule(&self) -> usize {
        self.granule
    }
}

impl Part {
    /// The offset of the first of its blocks or items, the elements in each, their count and stride.
    fn copies(&self) -> (isize, usize, usize, isize) {
        match self {
            Self::Run(run) => (run.offset, run.block, run.count, run.stride),
            Self::Repeat(it) => (it.offset, it.item.len, it.count, it.stride),
        }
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

fn place(offset: i128) -> Result<isize> {
    isize::try_from(offset).map_err(|_| too_large())
}

fn too_large() -> crate::Error {
    error!(Range, "a layout reaches further, or has more blocks, than memory can")
}
