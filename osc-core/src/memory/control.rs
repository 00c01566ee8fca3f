//! The words that synchronise access to one rank's part of a window.
//!
//! They live in memory that its node shares. An origin on the node works on them itself, and the
//! owner's receiver does the same for any other, so both kinds of origin meet in one place.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::lock_free::Mode;
use super::node_bias::{NodeBias, Reader};
use super::stripe::Stripes;
use super::ticket::{BiasWords, LockKind, LockWords, Ticket, TicketLock};

/// How many notification counters each rank has in each window.
pub const COUNTERS: usize = 256;

/// A value with a cache line to itself.
#[derive(derive_more::Deref)]
#[repr(C, align(64))]
pub(crate) struct Line<T>(T);

/// All zeros is its first state. One word per rank of the group follows it.
#[repr(C)]
pub(crate) struct Block {
    lock_words: LockWords,
    /// The world rank that last took the lock, plus one.
    holder: AtomicU32,
    /// One bit for each of the owner's receive workers that has parked a batch.
    parked_bits: AtomicU32,
    /// 1, the main receive worker's bit, while the bias waits for the lock.
    bias_waiting: AtomicU32,
    /// Counts the owner's posts.
    post_count: AtomicU32,
    pub bias: BiasWords,
    /// Counts the regions that the owner has detached. It changes before their memory is given back.
    pub detached: AtomicU64,
    /// The window's node bias, in the block of its first rank.
    pub node_bias: Line<NodeBias>,
    pub reader: Line<Reader>,
    pub mode: Line<Mode>,
    pub stripes: Stripes,
    notified: [Line<AtomicU64>; COUNTERS],
    consumed: [AtomicU64; COUNTERS],
}

#[derive(Clone, Copy)]
pub(crate) struct Control {
    block: NonNull<Block>,
    members: u32,
    is_biased: bool,
}

// SAFETY: it points only to atomics.
unsafe impl Send for Control {}
// SAFETY: as above.
unsafe impl Sync for Control {}

impl Deref for Control {
    type Target = Block;

    #[inline(always)]
    fn deref(&self) -> &Block {
        // SAFETY: `new`'s caller vouches for the memory, and a block is all atomics.
        unsafe { self.block.as_ref() }
    }
}

impl Control {
    /// The bytes that a control block takes in a group of `members`.
    pub fn size(members: usize) -> usize {
        size_of::<Block>() + members * size_of::<AtomicU32>()
    }

    /// # Safety
    ///
    /// `memory` is page-aligned, began as [`size`](Self::size) zeros, is used for nothing else,
    /// and outlives every copy of the value.
    pub unsafe fn new(memory: *mut u8, members: usize, is_biased: bool) -> Self {
        // SAFETY: valid memory is not null.
        let block = unsafe { NonNull::new_unchecked(memory.cast()) };
        Self { block, members: members as u32, is_biased }
    }

    pub fn members(&self) -> usize {
        self.members as usize
    }

    #[inline]
    pub fn lock(&self) -> TicketLock<'_> {
        TicketLock::new(&self.lock_words, self.is_biased)
    }

    /// Whether the window has a lock bias, which holds or wants this lock.
    pub fn is_bias_held(&self) -> bool {
        self.is_biased && self.bias.is_held()
    }

    /// Takes the lock for world rank `rank`, if it need not wait.
    #[inline]
    pub fn try_lock(&self, kind: LockKind, rank: u32) -> bool {
        self.lock().try_acquire(kind) && self.note_holder(rank)
    }

    /// Whether the ticket of world rank `rank` has been granted.
    #[inline]
    pub fn claim(&self, ticket: Ticket, rank: u32) -> bool {
        self.lock().is_granted(ticket) && self.note_holder(rank)
    }

    #[inline]
    fn note_holder(&self, rank: u32) -> bool {
        self.holder.store(rank + 1, Relaxed);
        true
    }

    pub fn last_holder(&self) -> Option<usize> {
        (self.holder.load(Relaxed) as usize).checked_sub(1)
    }

    pub fn set_parked(&self, receive_worker: usize, parked: bool) {
        let (bits, bit) = (&self.parked_bits, 1 << receive_worker);
        if parked {
            bits.fetch_or(bit, SeqCst)
        } else {
            bits.fetch_and(!bit, SeqCst)
        };
    }

    pub fn set_bias_waiting(&self, waiting: bool) {
        self.bias_waiting.store(waiting.into(), SeqCst);
    }

    /// The owner's receive workers that have parked a batch, or whose bias waits.
    #[inline]
    pub fn parked(&self) -> impl Iterator<Item = usize> + use<> {
        let bits = self.parked_bits.load(SeqCst) | self.bias_waiting.load(SeqCst);
        (0..u32::BITS - bits.leading_zeros())
            .filter(move |at| bits >> at & 1 != 0)
            .map(|at| at as usize)
    }

    /// Lets `origins`, which are ranks of the group, in. Only one thread of the owner posts at a time.
    #[inline]
    pub fn post(&self, origins: impl Iterator<Item = usize>) {
        origins.for_each(|origin| self.posted(origin).store(1, Release));
        self.post_count.store(self.posts().wrapping_add(1), Release);
    }

    /// A number that changes with each post.
    #[inline]
    pub fn posts(&self) -> u32 {
        self.post_count.load(Acquire)
    }

    /// Whether the owner has posted to the group's rank `origin`, which has not completed since.
    #[inline]
    pub fn is_posted(&self, origin: usize) -> bool {
        self.posted(origin).load(Acquire) != 0
    }

    #[inline]
    pub fn complete(&self, origin: usize) {
        self.posted(origin).store(0, Release);
    }

    #[inline]
    fn posted(&self, origin: usize) -> &AtomicU32 {
        assert!(origin < self.members());
        // SAFETY: `members` words follow the block.
        unsafe { self.block.add(1).cast::<AtomicU32>().add(origin).as_ref() }
    }

    /// Adds one to a counter, after everything that this thread has written.
    #[inline]
    pub fn notify(&self, counter: usize) {
        self.notified[counter].fetch_add(1, SeqCst);
    }

    /// How many notifications a counter has, or has had a moment ago.
    pub fn notifications(&self, counter: usize) -> u64 {
        let taken = self.consumed[counter].load(Acquire);
        self.notified[counter].load(Acquire) - taken
    }

    /// Takes `count` notifications from a counter, if it has that many.
    #[inline]
    pub fn consume(&self, counter: usize, count: u64) -> bool {
        let Block { notified, consumed, .. } = &**self;
        let take =
            |taken: u64| (notified[counter].load(Acquire) - taken >= count).then(|| taken + count);
        consumed[counter].fetch_update(Release, Acquire, take).is_ok()
    }
}
