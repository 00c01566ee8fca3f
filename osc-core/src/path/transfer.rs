//! The one shape of work that every path carries out: equal blocks, evenly spaced on each side.

use std::ops::Range;

use crate::memory::kernel::Kernel;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Put,
    Get,
    /// An atomic update.
    Update(&'static Kernel),
    /// An atomic update that returns the old values.
    Fetch(&'static Kernel),
}

impl Action {
    #[inline]
    pub fn kernel(self) -> Option<&'static Kernel> {
        match self {
            Self::Put | Self::Get => None,
            Self::Update(kernel) | Self::Fetch(kernel) => Some(kernel),
        }
    }

    /// The bytes that the origin supplies for each byte at the target.
    #[inline]
    pub fn operands(self) -> usize {
        match self {
            Self::Put => 1,
            Self::Get => 0,
            Self::Update(kernel) | Self::Fetch(kernel) => kernel.operands.into(),
        }
    }

    #[inline]
    pub fn writes(self) -> bool {
        !matches!(self, Self::Get)
    }

    #[inline]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::Fetch(_))
    }

    /// What every block's length must be a multiple of.
    #[inline]
    pub fn granule(self) -> usize {
        self.kernel().map_or(1, Kernel::size)
    }
}

/// `count` blocks of `block` bytes in a window: one at `offset`, each next one `stride` further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub offset: usize,
    pub block: usize,
    pub count: usize,
    pub stride: isize,
}

impl Span {
    #[inline]
    pub fn contiguous(offset: usize, len: usize) -> Self {
        Self { offset, block: len, count: 1, stride: 0 }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.block * self.count
    }

    /// From its lowest byte to past its highest, if it has blocks and those are offsets.
    #[inline]
    pub fn extent(&self) -> Option<Range<usize>> {
        let steps = isize::try_from(self.count.checked_sub(1)?).ok()?;
        let last = self.offset.checked_add_signed(self.stride.checked_mul(steps)?)?;
        Some(self.offset.min(last)..self.offset.max(last).checked_add(self.block)?)
    }
}

/// An action on a [`Span`]. `source` and `result` each hold as many blocks, if the action uses them.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub action: Action,
    pub target: Span,
    pub source: *const u8,
    pub source_stride: isize,
    pub result: *mut u8,
    pub result_stride: isize,
}

impl Transfer {
    #[inline]
    pub fn contiguous(
        action: Action,
        source: *const u8,
        result: *mut u8,
        offset: usize,
        len: usize,
    ) -> Self {
        let target = Span::contiguous(offset, len);
        Self { action, target, source, source_stride: 0, result, result_stride: 0 }
    }

    /// The part that is `count` blocks of `block` bytes, `within` bytes into block `index`.
    #[inline]
    pub fn part(&self, index: usize, within: usize, block: usize, count: usize) -> Self {
        let skip = |stride: isize, bytes: usize| {
            stride.wrapping_mul(index as isize).wrapping_add(bytes as isize)
        };
        let offset = self.target.offset.wrapping_add_signed(skip(self.target.stride, within));
        Self {
            target: Span { offset, block, count, stride: self.target.stride },
            source: self
                .source
                .wrapping_offset(skip(self.source_stride, within * self.action.operands())),
            result: self.result.wrapping_offset(skip(self.result_stride, within)),
            ..*self
        }
    }
}

/// How far a [`Transfer`] has been carried out: whole blocks, and bytes of the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    pub index: usize,
    pub within: usize,
}

impl Position {
    /// Moves past `part` of a transfer whose blocks are `block` bytes.
    #[inline]
    pub fn advance(&mut self, part: &Span, block: usize) {
        self.within += part.block;
        if self.within == block {
            *self = Self { index: self.index + part.count, within: 0 };
        }
    }
}
