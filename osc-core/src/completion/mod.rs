//! One token for whatever is outstanding: batches, UCX's requests, or a GPU's copy.

pub(crate) mod tracker;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::runtime::Runtime;
use crate::runtime::wait::{self, Wait};
use crate::runtime::worker::Worker;
use crate::{Error, Result};

/// A point in a [`Source`]'s work: how many of its batches and of its requests must be complete.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub batches: u64,
    pub requests: u64,
}

/// Something whose work completes in order.
pub(crate) trait Source: Send + Sync {
    fn runtime(&self) -> &Runtime;

    /// The worker whose progress completes the work, and the rank that it depends on, if any.
    fn peer(&self) -> Option<(&Worker, usize)>;

    /// It neither waits nor makes progress.
    fn has_reached(&self, mark: Mark) -> Result<bool>;

    /// On return, of an error too, the work up to `mark` no longer uses any buffer.
    fn wait(&self, mark: Mark) -> Result<()>;
}

/// Work that has been started. A thread can wait for it, and a task can be woken by it.
pub(crate) struct Token {
    source: Arc<dyn Source>,
    mark: Mark,
    /// The waker of the latest [`poll`](Self::poll), shared with the progress thread.
    waker: Option<Arc<Mutex<Waker>>>,
}

impl Token {
    pub fn new(source: Arc<dyn Source>, mark: Mark) -> Self {
        Self { source, mark, waker: None }
    }

    pub fn is_complete(&self) -> Result<bool> {
        self.source.has_reached(self.mark)
    }

    /// As [`is_complete`](Self::is_complete), after making progress once.
    pub fn test(&self) -> Result<bool> {
        if !self.is_complete()? {
            wait::poll_once(self.source.runtime(), self.source.peer().map(|(worker, _)| worker))?;
        }
        self.is_complete()
    }

    pub fn wait(&self) -> Result<()> {
        self.source.wait(self.mark)
    }

    /// Gives what [`wait`](Self::wait) would, or else has the progress thread wake the task then.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if !is_ready(&*self.source, self.mark) {
            match &self.waker {
                Some(waker) => waker.lock().clone_from(context.waker()),
                None => self.waker = Some(self.watch(context.waker())),
            }
        }
        // The progress thread may have woken an earlier waker meanwhile.
        if is_ready(&*self.source, self.mark) { Poll::Ready(self.wait()) } else { Poll::Pending }
    }

    fn watch(&self, waker: &Waker) -> Arc<Mutex<Waker>> {
        let (source, mark, runtime) = (self.source.clone(), self.mark, self.source.runtime());
        let shared = Arc::new(Mutex::new(waker.clone()));
        let waker = shared.clone();
        source.peer().inspect(|(worker, _)| _ = worker.sleepers.fetch_add(1, SeqCst));
        runtime.progress.watch(Box::new(move || {
            let is_ready = is_ready(&*source, mark);
            if is_ready {
                source.peer().inspect(|(worker, _)| _ = worker.sleepers.fetch_sub(1, SeqCst));
                let waker = waker.lock().clone();
                wait::without_unwinding(|| waker.wake());
            }
            is_ready
        }));
        if runtime.check().is_err() {
            runtime.progress.notify_watchers();
        }
        shared
    }

    /// Waits until `look` finds something, making progress for all `tokens`. It gives `None` if
    /// there is no token, or if the job has failed.
    pub fn wait_for_any<'a, T>(
        tokens: impl Iterator<Item = &'a Self> + Clone,
        look: impl Fn() -> Option<T>,
    ) -> Option<T> {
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
}

impl Drop for Pending {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// Whether the work has completed or failed.
fn is_ready(source: &dyn Source, mark: Mark) -> bool {
    source.runtime().check().is_err() || source.has_reached(mark).unwrap_or(true)
}
