//! All-to-all, and gather and scatter, which are all-to-alls in which most blocks are empty.
//!
//! One pass brings each rank a record of every block that is for it, by Bruck's algorithm: a record
//! takes the hop of each bit in the distance to its rank. A short block travels in its record. The long
//! ones follow by pairwise exchange. An empty block has no record, so a gather or scatter is a tree.

use bytemuck::{Pod, Zeroable};

use super::dissemination::Payload;
use super::stream::{Step, Streams};
use super::{Team, Turn};
use crate::error::ensure;
use crate::{Result, wire};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    from: u32,
    /// How far it has yet to go.
    distance: u32,
    /// The length of the block, and how much of that follows: all or nothing.
    len: usize,
    carried: usize,
}

/// An all-to-all whose pass is over. `B` gives this rank's block for each rank.
pub(crate) struct Exchange<'t, B> {
    streams: Streams<'t>,
    records: Records<'t, B>,
}

struct Records<'t, B> {
    team: &'t Team,
    block: B,
    /// What each round has brought.
    received: smallvec::SmallVec<[Vec<u8>; 4]>,
    message: Vec<u8>,
}

/// Tells each rank of its block.
pub(crate) fn begin<'t, 'b, B: Fn(usize) -> &'b [u8]>(
    turn: &mut Turn<'t>,
    block: B,
) -> Result<Exchange<'t, B>> {
    let (received, message) = Default::default();
    let mut records = Records { team: turn.team, block, received, message };
    Ok(Exchange { streams: turn.open_streams(&mut records)?, records })
}

impl<'b, B: Fn(usize) -> &'b [u8]> Exchange<'_, B> {
    /// By rank, the length of its block for this one.
    pub fn lens(&self) -> Vec<usize> {
        let Records { team, block, .. } = &self.records;
        let mut lens = vec![0; team.size()];
        lens[team.rank] = block(team.rank).len();
        self.arrived().for_each(|(from, len, _)| lens[from] = len);
        lens
    }

    /// Fills `into`, which has a buffer of that length for each rank.
    pub fn finish(self, into: &mut [&mut [u8]]) -> Result<()> {
        let (Records { team, block, .. }, mut has_long) = (&self.records, false);
        for (from, len, carried) in self.arrived() {
            ensure!(into[from].len() == len, Protocol, "rank {from} sent a block of {len} bytes");
            if carried.len() == len {
                std::mem::take(&mut into[from]).copy_from_slice(carried);
            }
            has_long |= carried.len() != len;
        }
        into[team.rank].copy_from_slice(block(team.rank));
        let short = team.short_block();
        for step in 1..team.size() {
            let (to, from) = (team.after(step), team.before(step));
            let sent = Some(block(to)).filter(|it| it.len() > short).unwrap_or_default();
            if has_long || !sent.is_empty() {
                self.streams.exchange(Step::new(step).send(to, sent).receive(from, into[from]))?;
            }
        }
        Ok(())
    }

    /// The rank, the length and what has been carried of each other rank's block for this one.
    fn arrived(&self) -> impl Iterator<Item = (usize, usize, &[u8])> {
        let Records { team, received, .. } = &self.records;
        let own = records_in(received).filter(|(head, _)| head.distance == 0);
        own.map(|(head, carried)| (head.from as usize % team.size(), head.len, carried))
    }
}

fn records_in(messages: &[Vec<u8>]) -> impl Iterator<Item = (Head, &[u8])> {
    messages.iter().flat_map(|message| {
        let mut rest = &message[..];
        std::iter::from_fn(move || {
            let head: Head = wire::take(&mut rest)?;
            Some((head, rest.split_off(..head.carried)?))
        })
    })
}

impl<'b, B: Fn(usize) -> &'b [u8]> Payload for Records<'_, B> {
    fn outgoing(&mut self, hop: usize) -> &[u8] {
        let Self { team, block, received, message } = self;
        let short = team.short_block();
        let own = (hop..team.size()).step_by(2 * hop).map(|distance| {
            let block = block(team.after(distance));
            let carried = if block.len() <= short { block } else { &[] };
            let (from, distance) = (team.rank as u32, distance as u32);
            (Head { from, distance, len: block.len(), carried: carried.len() }, carried)
        });
        message.clear();
        let mut add = |(head, carried): (Head, &[u8])| {
            if head.len != 0 && head.distance.trailing_zeros() == hop.trailing_zeros() {
                message.reserve(size_of::<Head>() + carried.len());
                let head = Head { distance: head.distance - hop as u32, ..head };
                message.extend_from_slice(bytemuck::bytes_of(&head));
                message.extend_from_slice(carried);
            }
        };
        own.for_each(&mut add);
        records_in(received).for_each(add);
        message
    }

    fn incoming(&mut self, _: usize, bytes: Vec<u8>) {
        self.received.push(bytes);
    }
}
