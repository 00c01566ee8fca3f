//! Lists of pieces, and how far a transfer has come through one.

/// The most pieces in a transfer.
pub(crate) const MOST_PIECES: usize = 1 << 22;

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

#[derive(Default)]
pub(crate) struct Pieces {
    list: Vec<Piece>,
    /// The first that is not used up, and how much of it is.
    index: usize,
    within: usize,
    left: usize,
}

impl Pieces {
    /// A piece no longer than this is never divided, so a word arrives whole.
    pub const INDIVISIBLE: usize = 512;

    /// `bytes` is the sum of their lengths.
    pub fn new(list: Vec<Piece>, bytes: usize) -> Self {
        Self { list, index: 0, within: 0, left: bytes }
    }

    /// The bytes that have yet to be taken.
    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// Takes as much of the next piece that is not empty as fits in `room`.
    #[inline(always)]
    pub fn take(&mut self, room: usize) -> Option<Piece> {
        while self.list.get(self.index)?.len == self.within {
            (self.index, self.within) = (self.index + 1, 0);
        }
        let (Piece { local, remote, len }, within) = (self.list[self.index], self.within);
        (len - within <= room || room >= Self::INDIVISIBLE).then_some(())?;
        let len = room.min(len - within);
        (self.within, self.left) = (within + len, self.left - len);
        Some(Piece { local: local + within, remote: remote + within, len })
    }

    /// The local offset of a piece that is soon to come, for a copy to start fetching.
    #[inline(always)]
    pub fn upcoming(&self) -> usize {
        self.list.get(self.index + 4).map_or(0, |it| it.local)
    }
}
