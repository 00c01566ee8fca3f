//! Where one worker puts a question to the receive worker of a rank on its node, and finds the answer.
//!
//! A hatch holds one exchange at a time. With one writer on each side and nothing to queue, a short
//! message is a single cache line, and a round trip costs about half of what it does through UCX.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::racy;

/// The most bytes in a message. With its stamp that is an odd number of pairs of cache lines, so
/// that the stamps of a rank's hatches do not compete for one set of the cache.
pub(super) const CAPACITY: usize = 129 * 128 - size_of::<AtomicU64>();

/// The bytes of a message that share a cache line with its stamp.
const FRONT: usize = 64 - size_of::<AtomicU64>();

/// All zeros is a hatch that has not been used.
#[repr(C)]
pub(super) struct Hatch {
    question: Shelf,
    answer: Shelf,
}

#[repr(C, align(128))]
struct Shelf {
    /// The number of the exchange in the high half, and the message's length in the low.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

// SAFETY: the stamps hand the bytes from their writer to their reader and back.
unsafe impl Sync for Shelf {}

impl Shelf {
    #[inline]
    fn number(&self) -> u32 {
        (self.stamp.load(Acquire) >> 32) as u32
    }

    /// # Safety
    ///
    /// Nobody else uses the bytes. `rest` is valid, and fits in them after `start`.
    #[inline]
    unsafe fn write(&self, number: u32, start: &[u8], rest: *const [u8]) {
        let (bytes, front) = (self.bytes.get().cast::<u8>(), start.len().min(FRONT));
        // SAFETY: the caller's promise.
        unsafe {
            // The reader keeps taking the stamp's cache line away, so that is written last, at once.
            if start.len() + rest.len() > front {
                racy::copy(start[front..].as_ptr(), bytes.add(front), start.len() - front);
                racy::copy(rest.cast(), bytes.add(start.len()), rest.len());
            }
            bytes.copy_from_nonoverlapping(start.as_ptr(), front);
        }
        self.stamp.store(u64::from(number) << 32 | (start.len() + rest.len()) as u64, Release);
    }

    /// # Safety
    ///
    /// Its number has been seen, and nobody writes the bytes while they are borrowed.
    #[inline]
    unsafe fn read(&self) -> &[u8] {
        let len = (self.stamp.load(Relaxed) as u32 as usize).min(CAPACITY);
        // SAFETY: the caller's promise, and the length is within the bytes.
        unsafe { std::slice::from_raw_parts(self.bytes.get().cast(), len) }
    }
}

/// For want of a `rest`.
pub(super) const NOTHING: *const [u8] = &[];

impl Hatch {
    /// Whether a question has been put and not yet answered.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.question.number() != self.answer.number()
    }

    /// # Safety
    ///
    /// The caller is the hatch's one asker, has seen that nothing is pending, and is done with the
    /// last answer. The message is at most [`CAPACITY`] long.
    #[inline]
    pub unsafe fn ask(&self, message: &[u8]) {
        // SAFETY: the answerer is done with the last question, and the caller vouches for the length.
        unsafe { self.question.write(self.question.number().wrapping_add(1), message, NOTHING) }
    }

    /// # Safety
    ///
    /// The caller is the hatch's one answerer, and has seen that a question is pending. It does not
    /// use the bytes once it has answered.
    #[inline]
    pub unsafe fn question(&self) -> &[u8] {
        // SAFETY: the asker writes no other question before the answer.
        unsafe { self.question.read() }
    }

    /// Answers with `start` and then `rest`.
    ///
    /// # Safety
    ///
    /// As for [`question`](Self::question). `rest` is valid, and both are within [`CAPACITY`].
    #[inline]
    pub unsafe fn reply(&self, start: &[u8], rest: *const [u8]) {
        // SAFETY: the asker was done with the last answer, and the caller vouches for the rest.
        unsafe { self.answer.write(self.question.number(), start, rest) }
    }

    /// # Safety
    ///
    /// The caller is the hatch's one asker, and has seen that nothing is pending. It does not use
    /// the bytes once it has asked again.
    #[inline]
    pub unsafe fn answer(&self) -> &[u8] {
        // SAFETY: the answerer writes no other answer before the next question.
        unsafe { self.answer.read() }
    }
}
