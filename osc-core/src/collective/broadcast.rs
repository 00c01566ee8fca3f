//! Broadcast. A short buffer goes down a binomial tree. Of a long one the root gives each other rank
//! one block, and those pass the blocks round a ring, so that no rank sends or receives it twice.

use super::Turn;
use super::dissemination::Payload;
use super::stream::{Step, Streams};
use crate::Result;

/// The fewest bytes in each block of a ring. Below that, a tree's fewer steps count for more.
const SHORTEST_BLOCK: usize = 2 << 10;

/// Whether a buffer of `len` bytes is better carried by passes than round a ring.
pub(super) fn is_short(turn: &Turn<'_>, len: usize) -> bool {
    len <= turn.team.short().max((turn.team.size() - 1) * SHORTEST_BLOCK)
}

/// Gives `bytes` the value that it has at `root`. The call vouches that the lengths are equal.
pub(crate) fn broadcast(turn: &mut Turn<'_>, root: usize, bytes: &mut [u8]) -> Result<()> {
    let size = turn.team.size();
    let after_root = turn.team.before(root);
    if is_short(turn, bytes.len()) {
        let mut payload = Tree { own: bytes, received: Vec::new(), after_root, size };
        turn.carry(&mut payload)?;
        let received = payload.received;
        if received.len() == bytes.len() {
            bytes.copy_from_slice(&received);
        }
        return Ok(());
    }
    let streams = turn.open_streams(&mut ())?;
    let ring = Ring { first: root + 1, count: size - 1, granule: 1 };
    let Some(place) = after_root.checked_sub(1) else {
        let send =
            |at| Step::new(0).send(ring.rank(&streams, at), &bytes[ring.block(bytes.len(), at)]);
        return (0..ring.count).try_for_each(|at| streams.exchange(send(at)));
    };
    let own = ring.block(bytes.len(), place);
    streams.exchange(Step::new(0).receive(root, &mut bytes[own]))?;
    ring.circulate(&streams, (place, place), bytes, Step::new)
}

/// `count` ranks from `first` on, round the team. Each has a block of a buffer, in whole elements.
pub(super) struct Ring {
    pub first: usize,
    pub count: usize,
    pub granule: usize,
}

impl Ring {
    fn rank(&self, streams: &Streams<'_>, place: usize) -> usize {
        (self.first + place % self.count) % streams.team.size()
    }

    fn block(&self, len: usize, number: usize) -> std::ops::Range<usize> {
        let each = (len / self.granule).div_ceil(self.count) * self.granule;
        (number * each).min(len)..((number + 1) * each).min(len)
    }

    /// Has the rank at `place` send `block` on, and then each block that it receives but the last.
    /// `step` is given numbers from 1.
    pub fn circulate(
        &self,
        streams: &Streams<'_>,
        (place, block): (usize, usize),
        bytes: &mut [u8],
        step: impl Fn(usize) -> Step<'static>,
    ) -> Result<()> {
        let (to, from) =
            (self.rank(streams, place + 1), self.rank(streams, place + self.count - 1));
        (1..self.count).try_for_each(|number| {
            let blocks = [number - 1, number]
                .map(|back| self.block(bytes.len(), (block + self.count - back) % self.count));
            let [sent, received] = bytes.get_disjoint_mut(blocks).unwrap_or_default();
            streams.exchange(step(number).send(to, sent).receive(from, received))
        })
    }
}

/// Those who have the bytes send them to those who do not.
struct Tree<'a> {
    own: &'a [u8],
    received: Vec<u8>,
    after_root: usize,
    size: usize,
}

impl Payload for Tree<'_> {
    fn outgoing(&mut self, distance: usize) -> &[u8] {
        match self.after_root {
            0 => self.own,
            after if after < distance && after + distance < self.size => &self.received,
            _ => &[],
        }
    }

    fn incoming(&mut self, distance: usize, bytes: Vec<u8>) {
        if (distance..2 * distance).contains(&self.after_root) {
            self.received = bytes;
        }
    }
}
