//! Lists of pieces, and how far a transfer has come through one.

use super::frame::Span;

/// One piece of a [`Transfer`](crate::Transfer), in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Where it starts in this process's region.
    pub local: usize,
    /// Where it starts in the peer's.
    pub remote: usize,
    /// How long it is.
    pub len: usize,
}

/// An entry of a list, as far as it concerns this process's region.
pub(super) trait Entry: Copy {
    fn here(self) -> Span;
}

impl Entry for Piece {
    #[inline(always)]
    fn here(self) -> Span {
        Span { offset: self.local, len: self.len }
    }
}

impl Entry for Span {
    #[inline(always)]
    fn here(self) -> Span {
        self
    }
}

#[derive(Default)]
pub(super) struct Cursor {
    index: usize,
    within: usize,
}

impl Cursor {
    /// How many entries ahead a copy starts fetching.
    const AHEAD: usize = 4;

    /// Goes on by `len` bytes, which `list` has left. `each` gets the spans that those lie in, and the
    /// offset of one that is soon to come.
    #[inline(always)]
    pub fn advance(
        &mut self,
        list: &[impl Entry],
        mut len: usize,
        mut each: impl FnMut(Span, usize),
    ) {
        while len != 0 {
            let whole = list[self.index].here();
            let part =
                Span { offset: whole.offset + self.within, len: len.min(whole.len - self.within) };
            each(part, list.get(self.index + Self::AHEAD).map_or(0, |it| it.here().offset));
            (len, self.within) = (len - part.len, self.within + part.len);
            if self.within == whole.len {
                (self.index, self.within) = (self.index + 1, 0);
            }
        }
    }
}
