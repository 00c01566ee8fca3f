//! One token for whatever is outstanding: batches, UCX's requests, or a GPU's copy.

pub(crate) mod tracker;

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use crate::runtime::Runtime;
use crate::runtime::wait::{self, Wait};
use crate::runtime::watchers::{self, Wakeup};
use crate::runtime::worker::Worker;
use crate::{Error, Result};

/// A point in a [`Source`]'s work: how many of its batches, of its requests and of its sends from
/// the program's buffers must be complete.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub batches: u64,
    pub requests: u64,
    pub sends: u64,
    pub gpu: GpuMark,
}

/// The same for its operations on a GPU's buffers: how many, and whether they must be complete at
/// their target or only done with those.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct GpuMark {
    #[cfg(feature = "device")]
    pub number: u64,
    #[cfg(feature = "device")]
    pub at_target: bool,
}

/// Something whose work completes in order.
pub(crate) trait Source: Send + Sync {
    fn runtime(&self) -> &Arc<Runtime>;

    /// The worker whose progress completes the work, and the rank that it depends on, if any.
    fn peer(&self) -> Option<(&Worker, usize)>;

    /// Sends whatever of the work up to `mark` has been kept back to be aggregated.
    fn send(&self, _mark: Mark) {}

    /// It does not wait.
    fn has_reached(&self, mark: Mark) -> Result<bool>;

    /// On return, of an error too, the work up to `mark` no longer uses any buffer.
    fn wait(&self, mark: Mark) -> Result<()>;

    /// Makes `stream` wait for `mark`, if need be by waiting for it here.
    #[cfg(feature = "device")]
    fn hold(&self, mark: Mark, _stream: crate::sys::gpu::Stream) -> Result<()> {
        self.wait(mark)
    }
}

/// Work that has been started. A thread can wait for it, and a task can be woken by it.
pub(crate) struct Token {
    source: Arc<dyn Source>,
    mark: Mark,
    wakeup: Wakeup,
}

impl Token {
    pub fn new(source: Arc<dyn Source>, mark: Mark) -> Self {
        Self { source, mark, wakeup: Wakeup::default() }
    }

    pub fn is_complete(&self) -> Result<bool> {
        self.source.has_reached(self.mark)
    }

    /// As [`is_complete`](Self::is_complete), after making progress once.
    pub fn test(&self) -> Result<bool> {
        if !self.is_complete()? {
            self.send();
            wait::poll_once(self.source.runtime(), self.source.peer().map(|(worker, _)| worker))?;
        }
        self.is_complete()
    }

    pub fn wait(&self) -> Result<()> {
        self.send();
        self.source.wait(self.mark)
    }

    /// Makes `stream` wait for it.
    #[cfg(feature = "device")]
    pub fn hold(&self, stream: crate::sys::gpu::Stream) -> Result<()> {
        self.send();
        self.source.hold(self.mark, stream)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.source.runtime().check().is_err() || self.is_complete().unwrap_or(true)
    }

    /// Lets the work go on to its end with nobody waiting, and then drops `kept`.
    pub fn detach(&self, kept: impl Send + 'static) {
        let is_ready = self.watcher();
        watchers::watch(self.source.runtime(), self.worker(), move || {
            let _kept = &kept;
            is_ready()
        });
    }

    fn send(&self) {
        if self.source.runtime().check().is_ok() {
            self.source.send(self.mark);
        }
    }

    /// The worker whose messages announce its end. A GPU announces nothing.
    fn worker(&self) -> Option<usize> {
        let peer = self.source.peer().filter(|_| self.mark.gpu == GpuMark::default());
        peer.map(|(worker, _)| worker.index)
    }

    /// Leaving the send to it lets what is started in the meantime share the batch.
    fn watcher(&self) -> impl Fn() -> bool + Send + 'static {
        let copy = Self::new(self.source.clone(), self.mark);
        move || {
            copy.send();
            copy.is_ready()
        }
    }

    /// Waits until `look` finds something, making progress for all `tokens`. It gives `None` if
    /// there is no token, or if the job has failed.
    pub fn wait_for_any<'a, T>(
        tokens: impl Iterator<Item = &'a Self> + Clone,
        look: impl Fn() -> Option<T>,
    ) -> Option<T> {
        tokens.clone().for_each(Self::send);
        let peers = || tokens.clone().filter_map(|token| token.source.peer());
        let (runtime, ranks) =
            (tokens.clone().next()?.source.runtime(), || peers().map(|it| it.1).collect());
        let first = peers().next().map_or(runtime.workers.receiver(), |(worker, _)| worker);
        let wait = Wait::new(runtime, "any of several requests", &ranks).on(first);
        let poll_and_look = || {
            let mut polled = first.index;
            for (worker, _) in peers() {
                let is_next = std::mem::replace(&mut polled, worker.index) != worker.index;
                if is_next && !runtime.health.is_inherited() {
                    worker.poll();
                }
            }
            look()
        };
        wait.without_doorbell().until_some(poll_and_look).ok()
    }
}

/// Gives what [`wait`](Token::wait) would.
impl Future for Token {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_ready() {
            return Poll::Ready(self.wait());
        }
        let (task, is_ready) = ((context.waker(), self.worker()), self.watcher());
        let Self { source, wakeup, .. } = &mut *self;
        wakeup.set(source.runtime(), task, is_ready);
        Poll::Pending
    }
}

/// Where the error of an operation that its target refused is left for whoever waits for it.
pub(crate) type Outcome = OnceLock<Error>;

/// One operation that may still be using the origin's buffers. Dropping it waits for that to end.
#[derive(Default)]
pub(crate) struct Pending {
    pub token: Option<Token>,
    /// Only an operation on a dynamic window has one.
    pub outcome: Option<Box<Outcome>>,
}

impl Pending {
    pub fn wait(&mut self) -> Result<()> {
        self.token.as_ref().map_or(Ok(()), Token::wait)?;
        self.token = None;
        self.outcome.as_ref().and_then(|outcome| outcome.get().cloned()).map_or(Ok(()), Err)
    }

    /// Does what [`wait`](Self::wait) does, if that would not wait, and says whether it did.
    #[cfg(feature = "device")]
    pub fn try_finish(&mut self) -> Result<bool> {
        let is_ready = self.token.as_ref().inspect(|it| it.send()).is_none_or(Token::is_ready);
        if is_ready { self.wait().map(|()| true) } else { Ok(false) }
    }

    /// Drops it and `buffers` once it is done with those, without waiting for that.
    pub fn detach(mut self, buffers: impl Send + 'static) {
        if let Some(token) = self.token.take().filter(|token| !token.is_ready()) {
            token.detach((self, buffers));
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
