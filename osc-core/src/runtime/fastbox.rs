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
#[repr(C)]
pub(super) struct Fastbox {
    request: Buffer,
    reply: Buffer,
}

#[repr(C, align(128))]
struct Buffer {
    /// The number of the exchange in the high half, and the message's length in the low.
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

impl Fastbox {
    /// Whether a request has been sent and has no reply yet.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.request.number() != self.reply.number()
    }

    /// Sends a request of at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    ///
    /// The caller is the fastbox's one sender, has seen that nothing is pending, and is done with the
    /// last reply.
    #[inline]
    pub unsafe fn send_request(&self, message: &[u8]) {
        // SAFETY: the receiver is done with the last request.
        unsafe { self.request.write(self.request.number().wrapping_add(1), message) }
    }

    /// # Safety
    ///
    /// The caller is the fastbox's one receiver, and has seen that a request is pending. It does not
    /// use the bytes once it has replied.
    #[inline]
    pub unsafe fn request(&self) -> &[u8] {
        // SAFETY: the sender writes no other request before the reply.
        unsafe { self.request.read() }
    }

    /// Replies to it, in at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    ///
    /// As for [`request`](Self::request).
    #[inline]
    pub unsafe fn send_reply(&self, message: &[u8]) {
        // SAFETY: the sender was done with the last reply.
        unsafe { self.reply.write(self.request.number(), message) }
    }

    /// # Safety
    ///
    /// The caller is the fastbox's one sender, and has seen that nothing is pending. It does not use
    /// the bytes once it has sent the next request.
    #[inline]
    pub unsafe fn reply(&self) -> &[u8] {
        // SAFETY: the receiver writes no other reply before the next request.
        unsafe { self.reply.read() }
    }
}
