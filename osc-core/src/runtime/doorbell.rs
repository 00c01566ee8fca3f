//! What a rank's waiting threads sleep on, and what any rank of its node wakes them by.
//!
//! A sleeper counts itself and then looks for what it awaits. A writer writes and then looks for a
//! sleeper. Each has a full fence in between, so at least one of them sees the other.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::shim::{AtomicU32, futex};
use crate::sys::fence;

/// All zeros is its first state.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Doorbell {
    sleepers: CachePadded<AtomicU32>,
    rings: AtomicU32,
}

/// A thread that counts as asleep.
pub(crate) struct Sleeper<'a> {
    doorbell: &'a Doorbell,
    rings: u32,
}

impl Doorbell {
    /// Wakes the sleepers, after a write that they may be waiting for.
    #[inline]
    pub fn ring(&self) {
        fence::full();
        self.ring_after_fence();
    }

    /// [`ring`](Self::ring), for a caller whose write was followed by a full fence.
    #[inline]
    pub fn ring_after_fence(&self) {
        if self.sleepers() != 0 {
            self.rings.fetch_add(1, SeqCst);
            futex::wake_all(&self.rings);
        }
    }

    #[inline]
    pub fn sleepers(&self) -> u32 {
        self.sleepers.load(SeqCst)
    }

    /// Any write that the caller does not see after this call will ring for it.
    pub fn add_sleeper(&self) -> Sleeper<'_> {
        let rings = self.rings.load(SeqCst);
        self.sleepers.fetch_add(1, SeqCst);
        fence::full();
        Sleeper { doorbell: self, rings }
    }
}

impl Sleeper<'_> {
    pub fn is_woken(&self) -> bool {
        self.doorbell.rings.load(SeqCst) != self.rings
    }

    /// Sleeps for `time`, or less if it is woken.
    pub fn sleep(&self, time: Duration) {
        futex::wait(&self.doorbell.rings, self.rings, time);
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.doorbell.sleepers.fetch_sub(1, SeqCst);
    }
}
