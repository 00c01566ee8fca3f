//! Where one worker puts a question to the receive worker of a rank on its node, and finds the answer.
//!
//! A hatch holds one exchange at a time. With one writer on each side and nothing to queue, a short
//! message is a single cache line, and a round trip costs about half of what it does through UCX.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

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
    /// Nobody else uses the bytes.
    #[inline]
    unsafe fn write(&self, number: u32, message: &[u8]) {
        // SAFETY: the caller's promise.
        let bytes = unsafe { &mut *self.bytes.get() };
        // The reader keeps taking the stamp's cache line away, so that is written last, at once.
        let front = message.len().min(FRONT);
        if message.len() > front {
            bytes[front..message.len()].copy_from_slice(&message[front..]);
        }
        bytes[..front].copy_from_slice(&message[..front]);
        self.stamp.store(u64::from(number) << 32 | message.len() as u64, Release);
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

impl Hatch {
    /// Whether a question has been put and not yet answered.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.question.number() != self.answer.number()
    }

    /// Puts a question of at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    ///
    /// The caller is the hatch's one asker, has seen that nothing is pending, and is done with the
    /// last answer.
    #[inline]
    pub unsafe fn ask(&self, message: &[u8]) {
        // SAFETY: the answerer is done with the last question.
        unsafe { self.question.write(self.question.number().wrapping_add(1), message) }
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

    /// Answers it, in at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    ///
    /// As for [`question`](Self::question).
    #[inline]
    pub unsafe fn reply(&self, message: &[u8]) {
        // SAFETY: the asker was done with the last answer.
        unsafe { self.answer.write(self.question.number(), message) }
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
