//! A single-producer ring, in which a worker's own thread leaves 8-byte puts and accumulates
//! without taking a lock.
//!
//! Whoever locks the channel's open batch first moves them there, so they keep their place among
//! its other operations, and any thread can flush them.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shim::AtomicU64;
use crate::sys::fence;

pub(crate) type Entry = [u64; 3];

/// A ring of `N` entries.
///
/// 1. Only the worker's own thread, the writer, calls [`add`](Self::add) and [`renew`](Self::renew).
/// 2. Anyone may call [`is_empty`](Self::is_empty).
/// 3. All calls but `add` and `is_empty` hold the open batch of the channel that has the ring.
/// 4. Only the writer moves the ring to another channel, having emptied it.
pub(crate) struct Ring<const N: usize> {
    added: AtomicU64,
    taken: AtomicU64,
    /// When `added` reaches this, the writer has to [`renew`](Self::renew) it.
    limit: AtomicU64,
    entries: [[AtomicU64; 3]; N],
}

impl<const N: usize> Ring<N> {
    pub fn new() -> Self {
        let (added, taken, limit) = Default::default();
        Self { added, taken, limit, entries: std::array::from_fn(|_| Default::default()) }
    }

    /// Adds an entry. If this returns false, the ring must be emptied before the next.
    #[inline(always)]
    #[must_use]
    pub fn add(&self, entry: Entry) -> bool {
        let number = self.added.load(Relaxed);
        let words = &self.entries[number as usize % N];
        for index in [0, 1, 2] {
            words[index].store(entry[index], Relaxed);
        }
        self.added.store(number + 1, Release);
        // See `revoke`.
        fence::light();
        number + 1 < self.limit.load(Relaxed)
    }

    /// Whether every entry that was added before this call has been taken, with all that its taker
    /// did with it.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.added.load(Relaxed) <= self.taken.load(Acquire)
    }

    /// Gives the numbers of all entries to `take`, unless there are none, and then removes them.
    #[inline]
    pub fn drain(&self, take: impl FnOnce(Range<usize>)) {
        let (next, end) = (self.taken.load(Relaxed), self.added.load(Acquire));
        if next != end {
            take(next as usize..end as usize);
            self.taken.store(end, Release);
        }
    }

    /// An entry that is being [drained](Self::drain).
    #[inline(always)]
    pub fn get(&self, number: usize) -> Entry {
        self.entries[number % N].each_ref().map(|word| word.load(Relaxed))
    }

    /// Lets the writer, who is the caller, fill the ring without asking again.
    pub fn renew(&self) {
        self.limit.store(self.taken.load(Relaxed) + N as u64, Relaxed);
    }

    /// Makes the writer ask after its next entry. Once the caller has made a
    /// [heavy fence](fence::heavy), it sees any entry that the writer has added without asking.
    pub fn revoke(&self) {
        self.limit.store(0, Relaxed);
    }
}
