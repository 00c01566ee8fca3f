//! Collective slots: shared memory for the short messages of a group's collectives within a node.
//!
//! Each rank of a group has slots that the others write to. A round has one writer and two slots,
//! used by turns. Two are enough: no rank finishes a collective before all have entered it, so by
//! the time a slot's turn comes again its last message has been read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shim::AtomicU64;

/// The id of the group of all ranks, which has each rank's first set of slots.
pub(crate) const WORLD: u64 = 1;
/// The rounds that have slots: all those of a group of up to 4,096 ranks.
pub(crate) const ROUNDS: usize = 12;
const WORDS: usize = 29;
/// The most bytes that a slot holds.
pub(crate) const SLOT_BYTES: usize = WORDS * 8;

/// One rank's slots for one group. All zeros is an unused set.
#[cfg_attr(osc_loom, derive(Default))]
#[repr(C)]
pub(crate) struct Slots {
    /// The id of the group that has them, or 0.
    group: AtomicU64,
    slots: [[Slot; 2]; ROUNDS],
}

#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Slot {
    /// The number of the collective whose message is here. They count from 1.
    stamp: AtomicU64,
    head: [AtomicU64; 2],
    words: [AtomicU64; WORDS],
}

impl Slots {
    /// Gives the slots to `group`, for `rounds` rounds, before any other rank is told of it.
    pub fn claim(&self, group: u64, rounds: usize) {
        self.slots.iter().take(rounds).flatten().for_each(|slot| slot.stamp.store(0, Relaxed));
        self.group.store(group, Release);
    }

    pub fn release(&self) {
        self.group.store(0, Release);
    }

    pub fn belongs_to(&self, group: u64) -> bool {
        self.group.load(Acquire) == group
    }

    #[inline]
    pub fn slot(&self, round: usize, collective: u64) -> &Slot {
        &self.slots[round][collective as usize % 2]
    }
}

impl Slot {
    /// Leaves a message of at most [`SLOT_BYTES`].
    #[inline]
    pub fn write(&self, collective: u64, head: [u64; 2], bytes: &[u8]) {
        for (word, chunk) in self.words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        self.head[0].store(head[0], Relaxed);
        self.head[1].store(head[1], Relaxed);
        self.stamp.store(collective, Release);
    }

    /// The head of this collective's message, once it is here.
    #[inline]
    pub fn head(&self, collective: u64) -> Option<[u64; 2]> {
        let arrived = self.stamp.load(Acquire) == collective;
        arrived.then(|| [self.head[0].load(Relaxed), self.head[1].load(Relaxed)])
    }

    /// The first `len` bytes of the message whose head has been seen.
    #[inline]
    pub fn bytes(&self, len: usize) -> Vec<u8> {
        let (mut bytes, words) = (Vec::with_capacity(len.next_multiple_of(8)), len.div_ceil(8));
        self.words[..words].iter().for_each(|word| bytes.extend(word.load(Relaxed).to_ne_bytes()));
        bytes.truncate(len);
        bytes
    }
}
