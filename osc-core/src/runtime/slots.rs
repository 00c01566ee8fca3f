//! Collective slots: shared memory for the short messages of a group's collectives within a node.
//!
//! Each rank of a group has slots that the others write to. A round has one writer and two slots,
//! used by turns. Two are enough: no rank finishes a collective before all have entered it, so by
//! the time a slot's turn comes again its last message has been read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::racy;
use crate::shim::AtomicU64;

/// The id of the group of all ranks, which has each rank's first set of slots.
pub(crate) const WORLD: u64 = 1;
/// The rounds that have slots: all those of a group of up to 4,096 ranks.
pub(crate) const ROUNDS: usize = 12;
const WORDS: usize = 29;
/// The most bytes that a slot holds.
pub(crate) const SLOT_BYTES: usize = WORDS * 8;

const LONG_WORDS: usize = 1024;
/// The most bytes that one of [`LongSlots`] holds.
pub(crate) const LONG_SLOT_BYTES: usize = LONG_WORDS * 8;

/// Room for longer messages, which a rank's first few sets of slots have. It is used as the slot is.
#[repr(C, align(128))]
pub(crate) struct LongSlots([[[AtomicU64; LONG_WORDS]; 2]; ROUNDS]);

impl LongSlots {
    #[inline]
    pub fn words(&self, round: usize, collective: u64) -> &[AtomicU64] {
        &self.0[round][collective as usize % 2]
    }
}

/// Stores `bytes`, for which `words` have room. Fetching ahead, here and in [`load`], makes a broadcast
/// of 2 KiB 1.4 times as fast.
#[inline]
pub(crate) fn store(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    words[..whole.len()].chunks(8).skip(1).for_each(|line| racy::prefetch(line.as_ptr().cast()));
    words
        .iter()
        .zip(whole)
        .for_each(|(word, chunk)| word.store(u64::from_le_bytes(*chunk), Relaxed));
    if !rest.is_empty() {
        words[whole.len()]
            .store(rest.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)), Relaxed);
    }
}

/// The first `len` bytes of `words`.
#[inline]
pub(crate) fn load(words: &[AtomicU64], len: usize) -> Vec<u8> {
    let words = &words[..len.div_ceil(8)];
    words.chunks(8).skip(1).for_each(|line| racy::prefetch_to_read(line.as_ptr().cast()));
    let words = words.iter().map(|word| word.load(Relaxed).to_le_bytes());
    let mut bytes = Vec::from_iter(words).into_flattened();
    bytes.truncate(len);
    bytes
}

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
    /// Gives the slots to `group` for `rounds` rounds, if they are free, before any other rank is told.
    pub fn claim(&self, group: u64, rounds: usize) -> bool {
        let is_free = self.group.compare_exchange(0, group, Acquire, Relaxed).is_ok();
        if is_free {
            self.slots.iter().take(rounds).flatten().for_each(|slot| slot.stamp.store(0, Relaxed));
            // Again, so that `belongs_to` also sees the stamps.
            self.group.store(group, Release);
        }
        is_free
    }

    pub fn release(&self) {
        self.group.store(0, Release);
    }

    #[inline]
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
        store(&self.words, bytes);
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
        load(&self.words, len)
    }
}
