//! The bias of a window whose ranks all map each other's control blocks. While it is on, a `lock_all`
//! takes no lock, and writes only a word of its own rank's.
//!
//! 1. Only a `lock_all` that holds every rank's lock turns it on.
//! 2. A writer that has taken its lock, and finds the bias other than off, revokes it and goes on
//!    only when no reader is left. Later readers take the locks, and so queue behind that writer.
//! 3. A reader writes its word and then reads the bias. A writer does the reverse. Each has a full
//!    fence in between, so one of them sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shim::AtomicU32;
use crate::sys::fence;

const OFF: u32 = 0;
const ON: u32 = 1;
const REVOKED: u32 = 2;

#[derive(Default)]
pub(crate) struct NodeBias(AtomicU32);

/// Whether one rank's `lock_all` rests on the bias.
#[derive(Default)]
pub(crate) struct Reader(AtomicU32);

impl Reader {
    #[inline]
    pub fn is_in(&self) -> bool {
        self.0.load(Acquire) != 0
    }
}

impl NodeBias {
    #[inline]
    pub fn is_off(&self) -> bool {
        self.0.load(Acquire) == OFF
    }

    pub fn turn_on(&self) {
        self.0.store(ON, Release);
    }

    /// Says whether the reader may stay. If it is in and may not, it has to [`leave`](Self::leave).
    #[inline]
    pub fn enter(&self, reader: &Reader) -> bool {
        self.0.load(Relaxed) == ON && {
            reader.0.swap(1, Relaxed);
            fence::beside_update();
            self.0.load(Acquire) == ON
        }
    }

    /// Says whether a writer may be waiting for this.
    #[inline]
    pub fn leave(&self, reader: &Reader) -> bool {
        reader.0.swap(0, Release);
        fence::beside_update();
        self.0.load(Relaxed) != ON
    }

    /// Revokes it for a writer that has its lock, and says whether all `readers` have left.
    pub fn revoke<'a>(&self, mut readers: impl Iterator<Item = &'a Reader>) -> bool {
        let _ = self.0.compare_exchange(ON, REVOKED, Relaxed, Relaxed);
        fence::full();
        let is_clear = self.is_off() || !readers.any(Reader::is_in);
        if is_clear {
            self.0.store(OFF, Release);
        }
        is_clear
    }
}
