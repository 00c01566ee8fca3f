//! A channel's puts and gets that UCX itself carries out.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use parking_lot::Mutex;

use super::channel::{Channel, Mark};
use super::transfer::Transfer;
use crate::Result;
use crate::runtime::message::{Address, Resumed};
use crate::runtime::port::Port;
use crate::ucp::{Endpoint, RemoteKey, Request, Started, Status};

/// The requests that may be unfinished.
const IN_FLIGHT: u64 = 1024;

/// The fragments of puts that may go unflushed. Where UCX emulates a put, the target answers each
/// fragment, and keeps the answer in its memory until the origin polls.
const UNFLUSHED: u64 = 4096;
/// About the size of those fragments.
const FRAGMENT: usize = 16 << 10;

/// The most bytes in one request: some of UCX's protocols count in 32 bits.
const LONGEST: usize = 1 << 30;

/// The counts change only under the worker's lock.
#[derive(Default)]
pub(super) struct Native {
    /// The fragments put. A put that UCX finishes later counts as one, as it keeps its worker polled.
    fragments: AtomicU64,
    /// The fragments that a flush has been started for.
    flushed: AtomicU64,
    queued: AtomicU64,
    /// How many of the queued requests, counting from the first, have finished.
    complete: AtomicU64,
    /// Where the get of a flush leaves its byte.
    unread: AtomicU8,
    /// Locked only under the worker's lock, which its contents need.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` stands for an operation that failed, and never finishes: the job's end will tell why.
    requests: VecDeque<Option<Request>>,
    key: Option<RemoteKey>,
}

impl Native {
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

    pub fn release(&self) {
        *self.state.lock() = State::default();
    }
}

impl Channel {
    /// Starts a contiguous put or get, unless UCX cannot use its buffer. Sending all of it by
    /// batches then repeats any parts that were started, which does no harm.
    ///
    /// # Safety
    ///
    /// The transfer has been checked, and the route has a key. Its buffer stays valid until a later
    /// [`local_mark`](Self::local_mark) is reached or the runtime has ended.
    pub unsafe fn try_native(&self, transfer: &Transfer) -> Result<bool> {
        let native = &self.native;
        for within in (0..transfer.target.block).step_by(LONGEST) {
            if native.unflushed() >= UNFLUSHED {
                self.wait(self.push_native())?;
            } else if !native.is_complete(native.queued().saturating_sub(IN_FLIGHT)) {
                self.wait(self.native_mark())?;
            }
            let len = LONGEST.min(transfer.target.block - within);
            let Transfer { action, target, source, result, .. } = transfer.part(0, within, len, 1);
            let address = self.route.base + target.offset as u64;
            let started = self.worker().with_port(|port| {
                let buffer = if action.fetches() { result } else { source };
                // SAFETY: the caller vouches for the buffer.
                if !unsafe { port.context().can_transfer(buffer, len) } {
                    return false;
                }
                let queued = native.queued();
                // SAFETY: the worker is locked, the key is the route's and lives as long as the
                // requests do, and the caller vouches for the buffer and the range.
                self.enqueue(port, |endpoint, state| unsafe {
                    let key = self.key(endpoint, &mut state.key)?;
                    match action.fetches() {
                        true => endpoint.get(result, len, address, key),
                        false => endpoint.put(source, len, address, key),
                    }
                });
                if !action.fetches() {
                    let sent = if native.queued() == queued { len.div_ceil(FRAGMENT) } else { 1 };
                    native.fragments.store(native.fragments.load(Relaxed) + sent as u64, Relaxed);
                }
                true
            });
            if !started.ok_or_else(|| self.runtime.final_error())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// # Safety
    ///
    /// The worker is locked, `endpoint` is its own to the target, and the route has a key.
    #[inline]
    unsafe fn key<'k>(
        &self,
        endpoint: Endpoint,
        key: &'k mut Option<RemoteKey>,
    ) -> Result<&'k RemoteKey, Status> {
        Ok(match key {
            Some(key) => key,
            // SAFETY: the caller's promise.
            none => none.insert(unsafe { endpoint.unpack_key(&self.route.key) }?),
        })
    }

    /// Starts a flush of the native puts issued so far, unless one has been, and returns when the
    /// native operations will be complete.
    #[inline]
    pub fn push_native(&self) -> Mark {
        if self.native.unflushed() != 0 {
            self.flush_endpoint();
        }
        self.native_mark()
    }

    /// UCX's flush ends when the target's card has acknowledged the puts, and they may still be on
    /// their way to its memory. Whatever comes through that card stays behind them, but a signal on
    /// another rail would not. So if there is one, a get goes first, which has to wait for them.
    fn flush_endpoint(&self) {
        let native = &self.native;
        let started = self.worker().with_port(|port| {
            if self.runtime.topology.peers[self.route.rank].has_several_rails {
                // SAFETY: the worker is locked, and the target has had a put, so it has a key and a
                // first byte. The worker keeps the channel, and so the result, until then.
                self.enqueue(port, |endpoint, state| unsafe {
                    let key = self.key(endpoint, &mut state.key)?;
                    endpoint.get(native.unread.as_ptr(), 1, self.route.base, key)
                });
            }
            // SAFETY: the worker is locked.
            self.enqueue(port, |endpoint, _| unsafe { endpoint.flush() });
            native.flushed.store(native.fragments.load(Relaxed), Release);
        });
        if started.is_none() {
            // Nothing will finish it, so whoever waits gets the runtime's error.
            native.queued.fetch_add(1, Release);
        }
    }

    fn enqueue(&self, port: &Port, start: impl FnOnce(Endpoint, &mut State) -> Started) {
        let (peer, mut state) = (Address::receiver(self.route.rank), self.native.state.lock());
        let started = port.endpoint(self.route.rank).map(|endpoint| start(endpoint, &mut state));
        let request = match started {
            Some(Ok(None)) if !self.runtime.has_lost_connection() => return,
            Some(Ok(request)) => request,
            Some(Err(status)) => {
                port.lost(peer, status);
                None
            }
            None => None,
        };
        state.requests.push_back(request);
        self.native.queued.store(self.native.queued() + 1, Release);
        port.watch(self.token());
    }

    /// Counts the requests at the front that have finished.
    pub(super) fn reap_native(&self, port: &Port) -> Resumed {
        let (requests, mut advanced) = (&mut self.native.state.lock().requests, false);
        while let Some(outcome) = requests.front().and_then(|request| request.as_ref()?.outcome()) {
            outcome.unwrap_or_else(|status| port.lost(Address::receiver(self.route.rank), status));
            // UCX may report a flush as done although its peer has failed.
            if self.runtime.has_lost_connection() {
                break;
            }
            requests.pop_front();
            self.native.complete.store(self.native.complete.load(Relaxed) + 1, Release);
            advanced = true;
        }
        Resumed::new(requests.is_empty(), advanced)
    }
}
