//! The one shape of work that every protocol carries out: equal blocks, evenly spaced on each side.

#![allow(unsafe_code)]

use std::ops::Range;

use super::racy;
use super::reduction::Kernel;
use crate::sys::cma::Direction;
use crate::sys::ucp::Borrowed;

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
pub(crate) struct Descriptor {
    pub action: Action,
    pub target: Span,
    pub source: *const u8,
    pub source_stride: isize,
    pub result: *mut u8,
    pub result_stride: isize,
}

impl Descriptor {
    #[inline]
    pub fn contiguous(
        action: Action,
        (source, result): (*const u8, *mut u8),
        offset: usize,
        len: usize,
    ) -> Self {
        let target = Span::contiguous(offset, len);
        Self { action, target, source, source_stride: 0, result, result_stride: 0 }
    }

    /// One whose buffers have no gaps between their blocks, as in a batch and its reply.
    #[inline]
    pub fn packed(action: Action, (source, result): (*const u8, *mut u8), target: Span) -> Self {
        let [source_stride, result_stride] =
            [action.operands(), 1].map(|it| (it * target.block) as _);
        Self { action, target, source, source_stride, result, result_stride }
    }
}

/// A contiguous put or get: its direction, its bytes at the origin, and those at the target.
pub(crate) type PlainCopy = (Direction, *mut u8, Span);

/// A [`Descriptor`] that has been checked, so that a protocol may carry it out.
#[derive(Clone, Copy, derive_more::Deref)]
pub(crate) struct Transfer(Descriptor);

impl Transfer {
    /// # Safety
    ///
    /// The span is whole elements, and is in the memory of the one target that the transfer is
    /// issued to. The buffers are valid as the action needs, until the protocol that is given the
    /// transfer reports local completion or the runtime has ended.
    #[inline(always)]
    pub unsafe fn new(descriptor: Descriptor) -> Self {
        Self(descriptor)
    }

    /// The part that is `count` blocks of `block` bytes from `at` on.
    #[inline]
    pub fn part(&self, at: Position, block: usize, count: usize) -> Self {
        let (Position { index, within }, whole) = (at, self.target);
        assert!(index + count <= whole.count && within + block <= whole.block);
        let skip = |stride: isize, bytes: usize| {
            stride.wrapping_mul(index as isize).wrapping_add(bytes as isize)
        };
        let offset = whole.offset.wrapping_add_signed(skip(whole.stride, within));
        Self(Descriptor {
            target: Span { offset, block, count, stride: whole.stride },
            source: self
                .source
                .wrapping_offset(skip(self.source_stride, within * self.action.operands())),
            result: self.result.wrapping_offset(skip(self.result_stride, within)),
            ..self.0
        })
    }

    /// For a contiguous put or get.
    #[inline]
    pub fn as_copy(&self) -> PlainCopy {
        match self.action.fetches() {
            true => (Direction::Read, self.result, self.target),
            false => (Direction::Write, self.source.cast_mut(), self.target),
        }
    }

    /// Appends its operands to `bytes`, packed.
    #[inline(always)]
    pub fn pack_operands(&self, bytes: &mut Vec<u8>) {
        let (count, block) = (self.target.count, self.target.block * self.action.operands());
        if block != 0 {
            bytes.reserve(block * count);
            let packed = (bytes.spare_capacity_mut().as_mut_ptr().cast(), block as isize);
            // SAFETY: the source is valid. The room was reserved, and this fills it.
            unsafe {
                match count {
                    1 => racy::copy(self.source, packed.0, block),
                    _ => {
                        racy::copy_strided((self.source, self.source_stride), packed, block, count)
                    }
                }
                bytes.set_len(bytes.len() + block * count);
            }
        }
    }

    /// The operands of its first block, if it has any, to be sent without a copy.
    pub fn borrow_operands(&self) -> Option<Borrowed> {
        let len = self.target.block * self.action.operands();
        // SAFETY: the source is valid until local completion, which includes the send's.
        (len != 0).then(|| unsafe { Borrowed::new(self.source, len) })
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
