//! The pattern of messages that every collective starts with: in round `k` each rank sends to the one
//! `2^k` after it and hears from the one `2^k` before.
//!
//! After the last round each rank has heard, indirectly, from every other, so a pass is a barrier.
//! And because different collectives share the pattern, ranks that make different calls do not
//! hang: every message carries its call's signature, and all of them learn of a difference.

use crate::Result;

/// One round's message.
pub(crate) struct Message<B> {
    pub signature: u64,
    /// Whether the sender knows of two ranks whose signatures differ.
    pub mismatch: bool,
    pub bytes: B,
}

/// What carries the messages of one pass.
pub(crate) trait Transport {
    fn send(&self, round: usize, to: usize, message: Message<&[u8]>) -> Result<()>;
    fn receive(&self, round: usize, from: usize) -> Result<Message<Vec<u8>>>;
}

/// What a collective puts in the messages and does with them.
pub(crate) trait Payload {
    fn outgoing(&mut self, distance: usize) -> &[u8];
    fn incoming(&mut self, distance: usize, bytes: Vec<u8>);
}

/// The payload of a barrier.
impl Payload for () {
    fn outgoing(&mut self, _: usize) -> &[u8] {
        &[]
    }

    #[inline]
    fn incoming(&mut self, _: usize, _: Vec<u8>) {}
}

#[inline]
pub(crate) fn rounds(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}

/// Makes one pass as `rank` of `size`, and says whether all ranks had the same signature.
#[inline]
pub(crate) fn pass(
    (rank, size): (usize, usize),
    signature: u64,
    transport: &impl Transport,
    payload: &mut impl Payload,
) -> Result<bool> {
    let around = |rank: usize| if rank >= size { rank - size } else { rank };
    let mut mismatch = false;
    for round in 0..rounds(size) {
        let distance = 1 << round;
        let bytes = if mismatch { &[] } else { payload.outgoing(distance) };
        transport.send(round, around(rank + distance), Message { signature, mismatch, bytes })?;
        let message = transport.receive(round, around(rank + size - distance))?;
        mismatch |= message.mismatch || message.signature != signature;
        if !mismatch {
            payload.incoming(distance, message.bytes);
        }
    }
    Ok(!mismatch)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Answers at once, and notes whom its rank sends to and hears from.
    #[derive(Default)]
    struct Log {
        sent: RefCell<Vec<usize>>,
        heard: RefCell<Vec<usize>>,
    }

    impl Transport for Log {
        fn send(&self, _: usize, to: usize, _: Message<&[u8]>) -> Result<()> {
            self.sent.borrow_mut().push(to);
            Ok(())
        }

        fn receive(&self, _: usize, from: usize) -> Result<Message<Vec<u8>>> {
            self.heard.borrow_mut().push(from);
            Ok(Message { signature: 0, mismatch: false, bytes: Vec::new() })
        }
    }

    fn steps(rank: usize, size: usize) -> (Vec<usize>, Vec<usize>) {
        let log = Log::default();
        assert!(pass((rank, size), 0, &log, &mut ()).unwrap());
        (log.sent.take(), log.heard.take())
    }

    #[test]
    fn a_rank_sends_and_receives_one_message_for_each_doubling_of_the_ranks() {
        let cases = [(1, 0), (2, 1), (3, 2), (8, 3), (9, 4), (1000, 10), (1_000_000, 20)];
        for (size, messages) in cases {
            for rank in [0, size / 2, size - 1] {
                let (sent, heard) = steps(rank, size);
                assert_eq!([sent.len(), heard.len()], [messages; 2], "rank {rank} of {size}");
            }
        }
    }

    #[test]
    fn those_messages_bring_every_rank_word_of_every_other() {
        for size in 1..=128 {
            let all: Vec<_> = (0..size).map(|rank| steps(rank, size)).collect();
            let mut known: Vec<u128> = (0..size).map(|rank| 1 << rank).collect();
            for round in 0..all[0].1.len() {
                let hear = |rank: usize| {
                    let from = all[rank].1[round];
                    assert_eq!(all[from].0[round], rank, "round {round} of {size} ranks");
                    known[rank] | known[from]
                };
                known = (0..size).map(hear).collect();
            }
            assert!(known.iter().all(|ranks| ranks.count_ones() as usize == size), "{size} ranks");
        }
    }
}
