//! A worker: the lock around a [`Port`], and what other threads may know without it.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;

use super::port::{OwnedPort, Port};

pub(crate) struct Worker {
    /// 0 for the receive worker.
    pub index: usize,
    /// `None` once the runtime has ended.
    port: Mutex<Option<OwnedPort>>,
    /// [`Port::is_busy`], as of the last unlock.
    busy: AtomicBool,
    /// The threads that are asleep until something arrives here.
    pub(super) sleepers: AtomicU32,
}

impl Worker {
    pub(super) fn new(index: usize, port: Option<OwnedPort>) -> Self {
        let (busy, sleepers) = Default::default();
        Self { index, port: Mutex::new(port), busy, sleepers }
    }

    pub(super) fn replace_port(&self, port: Option<OwnedPort>) {
        // The old port is dropped under the lock, so nobody sees it gone while UCX still runs.
        *self.port.lock() = port;
        self.busy.store(false, Relaxed);
    }

    /// Ends the worker without destroying it, or by destroying it if `unless_busy` applies.
    pub(super) fn abandon(&self, unless_busy: bool) {
        let mut port = self.port.lock();
        std::mem::forget(port.take_if(|owned| !(unless_busy && owned.port().is_busy())));
        *port = None;
    }

    /// Runs `work` under the lock, unless the runtime has ended.
    #[inline]
    pub fn with_port<R>(&self, work: impl FnOnce(&Port) -> R) -> Option<R> {
        let guard = self.port.lock();
        let port = guard.as_ref()?.port();
        let result = work(port);
        self.publish_busy(port);
        Some(result)
    }

    /// Advances the worker once, unless another thread has it, and says whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        let Some(mut guard) = self.port.try_lock() else { return false };
        guard.as_mut().is_some_and(|owned| self.progress(owned))
    }

    /// As [`poll`](Self::poll), but says only whether a message has arrived.
    pub(super) fn poll_for_messages(&self) -> bool {
        let Some(mut guard) = self.port.try_lock() else { return false };
        guard.as_mut().is_some_and(|owned| {
            let before = owned.port().arrivals.get();
            self.progress(owned) && owned.port().arrivals.get() != before
        })
    }

    /// Advances the worker until nothing happens, and returns a descriptor for its next event. It
    /// gives up if another thread has the worker or events keep coming.
    pub(super) fn drain_and_arm(&self) -> Armed {
        for _ in 0..64 {
            let Some(mut guard) = self.port.try_lock() else { return Armed::Later };
            let Some(owned) = guard.as_mut() else { return Armed::Later };
            if self.progress(owned) {
                return Armed::Active;
            }
            if let Some(descriptor) = owned.arm() {
                return Armed::On(descriptor);
            }
        }
        Armed::Later
    }

    pub(super) fn is_busy(&self) -> bool {
        self.busy.load(SeqCst)
    }

    #[inline]
    fn progress(&self, owned: &mut OwnedPort) -> bool {
        let active = owned.progress();
        let port = owned.port();
        if active && self.index == 0 {
            port.runtime.progress.note_traffic();
        }
        if active && (self.index == 0 || self.sleepers.load(SeqCst) != 0) {
            port.runtime.node.own().bell.ring();
        }
        self.publish_busy(port);
        active
    }

    #[inline]
    fn publish_busy(&self, port: &Port) {
        let busy = port.is_busy();
        if busy != self.busy.load(Relaxed) {
            self.busy.store(busy, SeqCst);
            if busy {
                port.runtime.progress.start_ticking();
            }
        }
    }
}

/// What came of [`Worker::drain_and_arm`].
pub(super) enum Armed {
    On(RawFd),
    /// Something happened, so more may.
    Active,
    Later,
}
