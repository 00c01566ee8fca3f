//! All-to-all, and gather and scatter, which are all-to-alls in which most blocks are empty.
//!
//! One pass brings each rank a record of every block that is for it, by Bruck's algorithm: a record
//! takes the hop of each bit in the distance to its rank. A short block travels in its record. The long
//! ones follow by pairwise exchange. An empty block has no record, so a gather or scatter is a tree.

use bytemuck::{Pod, Zeroable};

use super::Turn;
use super::dissemination::Payload;
use super::stream::{Step, Streams};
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
    records: Records<B>,
}

struct Records<B> {
    block: B,
    rank: usize,
    size: usize,
    short: usize,
    /// What each round has brought.
    received: smallvec::SmallVec<[Vec<u8>; 4]>,
    message: Vec<u8>,
}

/// Tells each rank of its block.
pub(crate) fn begin<'t, 'b, B: Fn(usize) -> &'b [u8]>(
    turn: &mut Turn<'t>,
    block: B,
) -> Result<Exchange<'t, B>> {
    let (rank, size, short) = (turn.team.rank, turn.team.size(), turn.team.short_block());
    let mut records =
        Records { block, rank, size, short, received: Default::default(), message: Vec::new() };
    Ok(Exchange { streams: turn.open_streams(&mut records)?, records })
}

impl<'b, B: Fn(usize) -> &'b [u8]> Exchange<'_, B> {
    /// By rank, the length of its block for this one.
    pub fn lens(&self) -> Vec<usize> {
        let Records { block, rank, size, .. } = &self.records;
        let mut lens = vec![0; *size];
        lens[*rank] = block(*rank).len();
        self.records.arrived().for_each(|(head, _)| lens[head.from as usize % size] = head.len);
        lens
    }

    /// Fills `into`, which has a buffer of that length for each rank.
    pub fn finish(self, into: &mut [&mut [u8]]) -> Result<()> {
        let (Records { block, rank, size, short, .. }, mut has_long) = (&self.records, false);
        for (head, carried) in self.records.arrived() {
            let (from, len) = (head.from as usize % size, head.len);
            ensure!(into[from].len() == len, Protocol, "rank {from} sent a block of {len} bytes");
            if carried.len() == len {
                std::mem::take(&mut into[from]).copy_from_slice(carried);
            }
            has_long |= carried.len() != len;
        }
        into[*rank].copy_from_slice(block(*rank));
        (1..*size).try_for_each(|step| {
            let (to, from) = ((rank + step) % size, (rank + size - step) % size);
            let sent = Some(block(to)).filter(|it| it.len() > *short).unwrap_or_default();
            match sent.is_empty() && !has_long {
                true => Ok(()),
                false => {
                    self.streams.exchange(Step::new(step).send(to, sent).receive(from, into[from]))
                }
            }
        })
    }
}

impl<B> Records<B> {
    fn arrived(&self) -> impl Iterator<Item = (Head, &[u8])> {
        records_in(&self.received).filter(|(head, _)| head.distance == 0)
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

impl<'b, B: Fn(usize) -> &'b [u8]> Payload for Records<B> {
    fn outgoing(&mut self, hop: usize) -> &[u8] {
        let Self { block, rank, size, short, received, message } = self;
        let own = (hop..*size).step_by(2 * hop).map(|distance| {
            let block = block((*rank + distance) % *size);
            let carried = if block.len() <= *short { block } else { &[] };
            let (from, distance) = (*rank as u32, distance as u32);
            (Head { from, distance, len: block.len(), carried: carried.len() }, carried)
        });
        message.clear();
        let mut add = |(head, carried): (Head, &[u8])| {
            if head.len != 0 && head.distance.trailing_zeros() == hop.trailing_zeros() {
                message.reserve(size_of::<Head>() + carried.len());
                message.extend_from_slice(bytemuck::bytes_of(&Head {
                    distance: head.distance - hop as u32,
                    ..head
                }));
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
