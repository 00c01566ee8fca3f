//! A channel's puts and gets that UCX itself carries out.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use parking_lot::{Mutex, MutexGuard};

use super::channel::Link;
use crate::Result;
use crate::memory::transfer::{Position, Transfer};
use crate::runtime::message::Resumed;
use crate::runtime::stats::Count;
use crate::runtime::worker::WorkerState;
use crate::sys::ucp::{Alert, Endpoint, RemoteKey, Request, Started, Status};

/// The requests that may be unfinished.
const IN_FLIGHT: u64 = 1024;

/// The fragments of puts that may go unflushed. Where UCX emulates a put, the target answers each
/// fragment, and keeps the answer in its memory until the origin polls.
const UNFLUSHED: u64 = 4096;
/// About the size of those fragments.
const FRAGMENT: usize = 16 << 10;

/// The most bytes in one request: some of UCX's protocols count in 32 bits.
const LONGEST: usize = 1 << 30;

/// The counts change only under the worker's lock and `state`'s. Anyone may read them.
pub(super) struct Queue {
    /// The fragments put. A put that UCX finishes later counts as one, as it keeps its worker polled.
    fragments: AtomicU64,
    /// The fragments that a flush has been started for.
    flushed: AtomicU64,
    queued: AtomicU64,
    /// How many of the queued requests, counting from the first, have finished.
    complete: AtomicU64,
    /// Where the get of a flush leaves its byte.
    unread: AtomicU8,
    /// Its contents are used and dropped only under the worker's lock.
    state: Mutex<State>,
    alert: Box<Alert>,
}

#[derive(Default)]
pub(super) struct State {
    /// `None` stands for an operation that failed, and never finishes: the job's end will tell why.
    requests: VecDeque<Option<Request>>,
    key: Option<RemoteKey>,
}

impl State {
    /// # Safety
    ///
    /// The worker is locked, `endpoint` is its own to the target, and the route has a key.
    #[inline]
    unsafe fn key(&mut self, link: &Link, endpoint: Endpoint) -> Result<&RemoteKey, Status> {
        Ok(match &mut self.key {
            Some(key) => key,
            // SAFETY: the caller's promise.
            none => none.insert(unsafe { endpoint.unpack_key(&link.route.key) }?),
        })
    }
}

impl Queue {
    pub fn new(alert: Box<Alert>) -> Self {
        let (fragments, flushed, queued, complete, unread, state) = Default::default();
        Self { fragments, flushed, queued, complete, unread, state, alert }
    }

    #[inline]
    pub fn queued(&self) -> u64 {
        self.queued.load(Acquire)
    }

    #[inline]
    pub fn is_complete(&self, number: u64) -> bool {
        self.complete.load(Acquire) >= number
    }

    #[inline]
    fn unflushed(&self) -> u64 {
        let flushed = self.flushed.load(Acquire);
        self.fragments.load(Relaxed) - flushed
    }

    /// Keeps operations out, if all that there have been are complete at the target.
    pub fn lock_if_idle(&self) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock().filter(|state| state.requests.is_empty() && self.unflushed() == 0)
    }

    pub fn close(&self) {
        *self.state.lock() = State::default();
    }

    /// Starts a contiguous put or get on a route that has a key, unless UCX cannot use its buffer.
    pub fn issue(&self, link: &Link, transfer: &Transfer) -> Result<bool> {
        for within in (0..transfer.target.block).step_by(LONGEST) {
            let awaited = match self.unflushed() >= UNFLUSHED {
                true => self.flush(link),
                false if self.is_complete(self.queued().saturating_sub(IN_FLIGHT)) => 0,
                false => self.queued(),
            };
            link.wait(|| self.is_complete(awaited))?;
            let len = LONGEST.min(transfer.target.block - within);
            let part = transfer.part(Position { index: 0, within }, len, 1);
            let started = link.worker().with_state(|worker| self.start(link, worker, &part));
            if !started.ok_or_else(|| link.runtime.health.final_error())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    fn start(&self, link: &Link, worker: &WorkerState, part: &Transfer) -> bool {
        let (is_get, len) = (part.action.fetches(), part.target.block);
        let (buffer, address) = (
            if is_get { part.result } else { part.source },
            link.route.base + part.target.offset as u64,
        );
        // SAFETY: a transfer's buffer is valid.
        if !unsafe { worker.connections.ucp.context.can_transfer(buffer, len) } {
            return false;
        }
        let state = &mut *self.state.lock();
        link.note_work();
        // SAFETY: the worker is locked, the key is the route's and lives as long as the requests do,
        // and a transfer is valid until its request has finished.
        let is_queued = self.enqueue(link, worker, state, |endpoint, state| unsafe {
            let key = state.key(link, endpoint)?;
            match is_get {
                true => endpoint.get(part.result, len, address, key, &self.alert),
                false => endpoint.put(part.source, len, address, key, &self.alert),
            }
        });
        if !is_get {
            let sent = if is_queued { 1 } else { len.div_ceil(FRAGMENT) };
            self.fragments.store(self.fragments.load(Relaxed) + sent as u64, Relaxed);
        }
        true
    }

    /// Starts a flush of the puts issued so far, unless one has been, and returns the number of the
    /// request with which all operations will be complete.
    #[inline]
    pub fn flush(&self, link: &Link) -> u64 {
        if self.unflushed() != 0
            && link.worker().with_state(|it| self.start_flush(link, it)).is_none()
        {
            // Nothing will finish it, so whoever waits gets the runtime's error.
            self.queued.fetch_add(1, Release);
        }
        self.queued()
    }

    /// UCX's flush ends when the target's card has acknowledged the puts, and they may still be on
    /// their way to its memory. Whatever comes through that card stays behind them, but a signal on
    /// another rail would not. So if there is one, a get goes first, which has to wait for them.
    #[inline(never)]
    fn start_flush(&self, link: &Link, worker: &WorkerState) {
        let state = &mut *self.state.lock();
        // A flush that another thread has overtaken still leaves a request.
        link.note_work();
        if link.runtime.topology.peer(link.route.rank).has_several_rails {
            // SAFETY: the worker is locked, and the target has had a put, so it has a key and a
            // first byte. The worker keeps the channel, and so the result, until then.
            self.enqueue(link, worker, state, |endpoint, state| unsafe {
                let key = state.key(link, endpoint)?;
                endpoint.get(self.unread.as_ptr(), 1, link.route.base, key, &self.alert)
            });
        }
        // SAFETY: the worker is locked.
        self.enqueue(link, worker, state, |endpoint, _| unsafe { endpoint.flush(&self.alert) });
        self.flushed.store(self.fragments.load(Relaxed), Release);
    }

    /// Starts an operation, and says whether it has left a request in the queue.
    fn enqueue(
        &self,
        link: &Link,
        worker: &WorkerState,
        state: &mut State,
        start: impl FnOnce(Endpoint, &mut State) -> Started,
    ) -> bool {
        let request = match worker.connections.endpoint(link.to).map(|it| start(it, state)) {
            Some(Ok(None)) if !link.runtime.health.has_lost_connection() => return false,
            Some(started) => {
                started.inspect_err(|&why| worker.connections.lost(link.to, why)).ok().flatten()
            }
            None => None,
        };
        if state.requests.is_empty() {
            worker.handlers.expect(link.id);
        }
        state.requests.push_back(request);
        self.queued.store(self.queued() + 1, Release);
        true
    }

    /// Counts the requests at the front that have finished.
    pub fn reap(&self, link: &Link, worker: &WorkerState) -> Resumed {
        link.runtime.stats.count(Count::PollVisits);
        let (requests, mut advanced) = (&mut self.state.lock().requests, false);
        while let Some(outcome) = requests.front().and_then(|request| request.as_ref()?.outcome()) {
            outcome.unwrap_or_else(|status| worker.connections.lost(link.to, status));
            // UCX may report a flush as done although its peer has failed.
            if link.runtime.health.has_lost_connection() {
                break;
            }
            requests.pop_front();
            self.complete.store(self.complete.load(Relaxed) + 1, Release);
            advanced = true;
        }
        Resumed::new(requests.is_empty(), advanced)
    }
}
