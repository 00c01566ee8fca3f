//! The fast path of a lock: the only one that the process has on the window, free, and on this node.
//!
//! It is noted in one field of the state. Whoever else locks the state records it in full first,
//! and from then on it is a lock like any other.

use std::sync::atomic::Ordering::Release;

use super::epochs::{Epochs, Summary};
use super::state::{Access, EpochState, Grant};
use super::{lock, lock_all};
use crate::memory::ticket::LockKind;
use crate::protocol::target::{CachedAccess, Target};
use crate::sys::fence;

#[derive(Clone, Copy)]
pub(super) struct FastLock {
    /// The thread that it belongs to, unless it is a raw lock.
    thread: Option<usize>,
    rank: usize,
    kind: LockKind,
}

#[inline]
pub(super) fn record_in_full(state: &mut EpochState) {
    #[cold]
    fn record(state: &mut EpochState, FastLock { thread, rank, kind }: FastLock) {
        state.add_hold(rank, Some(kind), Grant::Granted);
        if let Some(thread) = thread {
            state.queue.enter((thread, rank), kind);
        }
    }
    if let Some(lock) = state.fast_lock.take() {
        record(state, lock);
    }
}

/// Takes the lock if it can be a fast one, and otherwise changes nothing.
#[inline(always)]
pub(super) fn try_lock(
    epochs: &Epochs,
    thread: Option<usize>,
    target: &Target,
    kind: LockKind,
) -> bool {
    let Some(control) = &target.control else { return false };
    let mut state = epochs.state.lock();
    let is_idle =
        state.fast_lock.is_none() && state.access == Access::Closed && state.queue.is_empty();
    let meets_readers = || kind == LockKind::Exclusive && !lock_all::node_bias(epochs).is_off();
    let locked = is_idle
        && !meets_readers()
        && !epochs.runtime().health.is_ending()
        && control.try_lock(kind, target.origin);
    if locked && meets_readers() {
        drop(state);
        lock::release_directly(epochs, target, control, kind);
        return false;
    }
    if locked {
        state.fast_lock = Some(FastLock { thread, rank: target.rank, kind });
        target.set_access(if epochs.goes_inline(target) {
            CachedAccess::WRITE
        } else {
            CachedAccess::OPEN
        });
        epochs.summary.store(Summary::SomeTargets as u8, Release);
    }
    locked
}

/// Gives up the lock if it is a fast one with no channel to flush, and otherwise changes nothing.
#[inline(always)]
pub(super) fn try_unlock(epochs: &Epochs, thread: Option<usize>, target: &Target) -> bool {
    let (Some(control), false) = (&target.control, target.has_channels()) else { return false };
    control.lock().announce_release();
    // As in `lock::release`.
    fence::beside_update();
    let mut state = epochs.state.lock();
    let is_this = |it: &mut FastLock| {
        (it.thread, it.rank) == (thread, target.rank) && !epochs.runtime().health.is_ending()
    };
    let Some(FastLock { kind, .. }) = state.fast_lock.take_if(is_this) else { return false };
    target.set_access(CachedAccess::CLOSED);
    epochs.summary.store(Summary::Closed as u8, Release);
    match kind {
        LockKind::Exclusive if control.lock().release_announced() => {
            lock::wake_waiters(epochs, target, control)
        }
        LockKind::Exclusive => {}
        LockKind::Shared => lock::release_directly(epochs, target, control, kind),
    }
    true
}
