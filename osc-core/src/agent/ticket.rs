//! What a transfer's link shares with whoever waits for it or cancels it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::region::Region;
use crate::Result;
use crate::completion::{Mark, Source};
use crate::error::error;
use crate::runtime::Runtime;
use crate::runtime::wait::Wait;
use crate::runtime::worker::Worker;

/// A wait with a time-out never warns of a stall, and an agent's may rightly take any time.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

pub(crate) struct Ticket {
    runtime: Arc<Runtime>,
    worker: usize,
    /// Its region in this process. Each access holds the lock, and the outcome is set under it.
    local: Mutex<Option<Arc<Region>>>,
    /// With the old value of an update.
    outcome: OnceLock<Result<[u8; 8]>>,
    #[cfg(feature = "device")]
    pub gpu: super::gpu::Progress,
}

impl Ticket {
    pub(super) fn new(runtime: Arc<Runtime>, worker: usize, local: Option<Arc<Region>>) -> Self {
        Self {
            runtime,
            worker,
            local: Mutex::new(local),
            outcome: OnceLock::new(),
            #[cfg(feature = "device")]
            gpu: Default::default(),
        }
    }

    /// Gives it its outcome, unless it has one, and says whether it did. Either way, its region is
    /// not touched again.
    pub fn finish(&self, outcome: Result<[u8; 8]>) -> bool {
        let mut local = self.local.lock();
        local.take().filter(|_| outcome.is_err()).inspect(|region| region.settle());
        self.outcome.set(outcome).is_ok()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Makes an `access` to its region. If that is revoked, or it is finished already, it is finished on return.
    #[inline]
    pub(super) fn lend<T>(&self, access: impl FnOnce() -> T) -> Option<T> {
        let accessed = self.local.lock().as_deref()?.lend(access);
        if accessed.is_none() {
            self.finish(Err(error!(Token, "the local region has been revoked")));
        }
        accessed
    }

    /// Its outcome, if it has one or the agent has ended.
    pub fn outcome(&self) -> Option<Result<[u8; 8]>> {
        let has_ended = self.runtime.check().is_err();
        self.outcome.get().cloned().or_else(|| has_ended.then(|| Err(super::ended(&self.runtime))))
    }

    /// The same, after waiting for it for up to `timeout`.
    pub fn wait_for(&self, timeout: Option<Duration>) -> Option<Result<[u8; 8]>> {
        self.wait_until(timeout, || self.is_finished());
        self.outcome()
    }

    /// Waits for up to `timeout` until a stream can wait for the rest, and says whether one can.
    #[cfg(feature = "device")]
    pub fn wait_until_queued(&self, timeout: Option<Duration>) -> bool {
        let is_queued = || self.outcome().is_some() || self.gpu.packed_on.get().is_some();
        self.wait_until(timeout, is_queued);
        is_queued()
    }

    fn wait_until(&self, timeout: Option<Duration>, done: impl FnMut() -> bool) {
        let wait = Wait::new(&self.runtime, "a transfer with another agent", &Vec::new);
        let _ = wait.on(self.worker()).timeout(Some(timeout.unwrap_or(FOR_EVER))).until(done);
    }

    fn worker(&self) -> &Worker {
        self.runtime.workers.get(self.worker)
    }
}

impl Source for Ticket {
    fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    fn peer(&self) -> Option<(&Worker, usize)> {
        Some((self.worker(), 0))
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        self.outcome().transpose().map(|it| it.is_some())
    }

    fn wait(&self, _: Mark) -> Result<()> {
        self.wait_for(None).transpose().map(drop)
    }

    #[cfg(feature = "device")]
    fn hold(&self, mark: Mark, stream: crate::sys::gpu::Stream) -> Result<()> {
        self.wait_until_queued(None);
        match self.gpu.packed_on.get().filter(|_| self.outcome().is_none()) {
            Some(own) => own.as_stream().end()?.hold(stream),
            None => self.wait(mark),
        }
    }
}
