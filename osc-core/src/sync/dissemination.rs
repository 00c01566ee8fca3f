//! The pattern of messages that every collective follows: in round `k` each rank sends to the one
//! `2^k` after it and hears from the one `2^k` before.
//!
//! After the last round each rank has heard, indirectly, from every other, so a pass is a barrier.
//! And because different collectives share the pattern, ranks that make different calls do not
//! hang: every message carries its call's signature, and all of them learn of a difference.

use crate::Result;

/// One round's message.
pub(crate) struct Note<B> {
    pub signature: u64,
    /// Whether the sender knows of two ranks whose signatures differ.
    pub mismatch: bool,
    pub bytes: B,
}

/// What carries the messages of one pass.
pub(crate) trait Courier {
    fn send(&self, round: usize, to: usize, note: Note<&[u8]>) -> Result<()>;
    fn receive(&self, round: usize, from: usize) -> Result<Note<Vec<u8>>>;
}

/// What a collective puts in the messages and does with them.
pub(crate) trait Cargo {
    fn outgoing(&self, distance: usize) -> &[u8];
    fn incoming(&mut self, distance: usize, bytes: Vec<u8>);
}

/// The cargo of a barrier.
impl Cargo for () {
    fn outgoing(&self, _: usize) -> &[u8] {
        &[]
    }

    fn incoming(&mut self, _: usize, _: Vec<u8>) {}
}

pub(crate) fn rounds(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}

/// Makes one pass as `rank` of `size`, and says whether all ranks had the same signature.
#[inline]
pub(crate) fn pass(
    (rank, size): (usize, usize),
    signature: u64,
    courier: &impl Courier,
    cargo: &mut impl Cargo,
) -> Result<bool> {
    let around = |rank: usize| if rank >= size { rank - size } else { rank };
    let mut mismatch = false;
    for round in 0..rounds(size) {
        let distance = 1 << round;
        let bytes = if mismatch { &[] } else { cargo.outgoing(distance) };
        courier.send(round, around(rank + distance), Note { signature, mismatch, bytes })?;
        let note = courier.receive(round, around(rank + size - distance))?;
        mismatch |= note.mismatch || note.signature != signature;
        if !mismatch {
            cargo.incoming(distance, note.bytes);
        }
    }
    Ok(!mismatch)
}
