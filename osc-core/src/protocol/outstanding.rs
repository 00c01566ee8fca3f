//! The channels of a window that may have work outstanding, so that a flush of all targets need
//! not look at the others.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shim::BriefMutex;

/// A target's rank in the group, and a worker.
pub(super) type ChannelId = (usize, usize);

/// Each channel has a flag that says whether it is listed.
///
/// 1. Whoever gives a channel work [adds](Self::add) it, holding the lock of its open batch, of
///    its RDMA queue or of its GPU's copies. So an operation is listed before its call returns.
/// 2. A channel is removed only under all of those locks, with all its work complete and its
///    ring closed. So nobody skips rule 1 on the strength of a flag that is about to be cleared.
/// 3. The flags and `has_any` change only under `list`'s lock.
///
/// Only a later flush of all targets finds that a channel is idle and removes it. A loop of puts and
/// flushes thus leaves the list alone, and each idle channel costs one visit.
#[derive(Default)]
pub(super) struct Outstanding {
    list: BriefMutex<Vec<ChannelId>>,
    has_any: AtomicBool,
}

impl Outstanding {
    #[inline]
    pub fn add(&self, is_listed: &AtomicBool, channel: ChannelId) {
        if !is_listed.load(Acquire) {
            self.insert(is_listed, channel);
        }
    }

    #[cold]
    fn insert(&self, is_listed: &AtomicBool, channel: ChannelId) {
        let mut list = self.list.lock();
        if !is_listed.load(Relaxed) {
            list.push(channel);
            self.has_any.store(true, Release);
            is_listed.store(true, Release);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Acquire)
    }

    /// Removes those for which `keep`, having called [`note_removal`](Self::note_removal), is false.
    pub fn retain(&self, mut keep: impl FnMut(ChannelId) -> bool) {
        let mut list = self.list.lock();
        list.retain(|&channel| keep(channel));
        if list.is_empty() {
            self.has_any.store(false, Release);
        }
    }

    pub fn note_removal(is_listed: &AtomicBool) {
        is_listed.store(false, Relaxed);
    }
}
