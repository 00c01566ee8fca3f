//! A fastbox: shared memory in which one worker sends a request to the receive worker of a local
//! peer, and finds the reply.
//!
//! A fastbox holds one exchange at a time. It has one writer on each side and no queue, so a short
//! message is a single cache line.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most bytes in a message. With its stamp that is an odd number of pairs of cache lines, so
/// that the stamps of a rank's fastboxes do not compete for one set of the cache.
pub(super) const CAPACITY: usize = 129 * 128 - size_of::<AtomicU64>();

/// The bytes of a message that share a cache line with its stamp.
const FRONT: usize = 64 - size_of::<AtomicU64>();

/// All zeros is a fastbox that has not been used.
///
/// 1. It has one sender and one receiver.
/// 2. The sender may use it once it has seen that nothing is pending: it reads the last reply, and
///    then writes the next request.
/// 3. The receiver may once it has seen that a request is: it reads that, and then writes the reply.
/// 4. A write ends its side's turn, and with it any borrow of what that side has read.
#[repr(C)]
pub(super) struct Fastbox {
    pub request: Buffer,
    pub reply: Buffer,
}

impl Fastbox {
    /// Whether a request has been sent and has no reply yet.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.request.number() != self.reply.number()
    }
}

#[repr(C, align(128))]
pub(super) struct Buffer {
    /// How many messages it has had in the high half, and the last one's length in the low.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

// SAFETY: the stamps hand the bytes from their writer to their reader and back.
unsafe impl Sync for Buffer {}

impl Buffer {
    #[inline]
    fn number(&self) -> u32 {
        (self.stamp.load(Acquire) >> 32) as u32
    }

    /// Sends a message of at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    ///
    /// It is the caller's turn to, by the rules of [`Fastbox`].
    #[inline]
    pub unsafe fn write(&self, message: &[u8]) {
        // SAFETY: the other side is done with the last message.
        let (number, bytes) = (self.number().wrapping_add(1), unsafe { &mut *self.bytes.get() });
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
    /// As for [`write`](Self::write).
    #[inline]
    pub unsafe fn read(&self) -> &[u8] {
        let len = (self.stamp.load(Relaxed) as u32 as usize).min(CAPACITY);
        // SAFETY: the other side writes nothing meanwhile, and the length is within the bytes.
        unsafe { std::slice::from_raw_parts(self.bytes.get().cast(), len) }
    }
}
