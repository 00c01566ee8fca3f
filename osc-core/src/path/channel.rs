//! One worker's operations on one target of one window, from their issue to their completion.
//!
//! Each triple has a channel of its own, so that a batch which waits for a lock holds up no other
//! window, and a thread appends without touching anything that another thread uses.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::batch::{self, OVERHEAD, Signal, Tail};
use super::ledger::{self, Ledger};
use super::native::Native;
use super::reply::{self, Fetch, Outcome};
use super::shortcut;
use super::transfer::{Position, Transfer};
use crate::device::Remote;
use crate::runtime::message::{Address, ENVELOPE, Envelope, Resumed, Subscriber, Token};
use crate::runtime::port::Port;
use crate::runtime::topology::Medium;
use crate::runtime::wait::Wait;
use crate::runtime::worker::Worker;
use crate::runtime::{Cause, Chore, Runtime};
use crate::{Error, Result};

/// The batches that may be unacknowledged. With their size, this bounds memory on both sides.
const IN_FLIGHT: u64 = 32;

/// A block no longer than this is never divided between batches.
const INDIVISIBLE: usize = 512;

/// How to reach one target of one window.
pub(crate) struct Route {
    /// The target in the world, and in the window's group.
    pub rank: usize,
    pub group_rank: usize,
    pub inbox: Token,
    /// The address of its memory in its own process.
    pub base: u64,
    /// The key for native operations, or nothing.
    pub key: Box<[u8]>,
    /// Whether the kernel may copy for it instead: see [`shortcut`].
    pub has_shortcut: bool,
    /// The way to its memory by a GPU's own copies, if there may be one.
    pub device: Option<Remote>,
}

/// A point in a channel's work that can be waited for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    batch: u64,
    native: u64,
}

struct Outbox {
    /// Starts with room for the envelope.
    bytes: Vec<u8>,
    tail: Tail,
    /// The bytes that the reply will hold.
    fetched: usize,
    sequence: u32,
    /// The batch that was newest at the progress thread's last visit, or `None` if it does not come.
    tended: Option<u64>,
}

type Open<'a> = ledger::Open<'a, Outbox, Fetch>;

#[repr(align(128))]
pub(crate) struct Channel {
    ledger: Ledger<Outbox, Fetch>,
    /// The newest batch that fetches anything.
    last_fetch: AtomicU64,
    /// The most bytes in a batch or its reply: what UCX sends as one fragment.
    capacity: usize,
    pub(super) native: Native,
    pub(super) route: Arc<Route>,
    pub(super) runtime: Arc<Runtime>,
    worker: usize,
    token: AtomicU32,
    /// The first error that the target has answered with and no call has returned.
    refusal: Mutex<Option<Error>>,
    has_refusal: AtomicBool,
    this: Weak<Self>,
}

impl Channel {
    pub fn new(runtime: Arc<Runtime>, route: Arc<Route>, worker: usize) -> Arc<Self> {
        let capacity = match runtime.topology.peers[route.rank].medium {
            Medium::Sockets => 65_000,
            Medium::Memory | Medium::Rdma => 8_000,
        };
        let outbox = Outbox {
            bytes: vec![0; ENVELOPE],
            tail: Tail::default(),
            fetched: 0,
            sequence: 0,
            tended: None,
        };
        let channel = Arc::new_cyclic(|this| Self {
            ledger: Ledger::new(outbox),
            last_fetch: AtomicU64::new(0),
            capacity,
            native: Native::default(),
            route,
            runtime,
            worker,
            token: AtomicU32::new(0),
            refusal: Mutex::new(None),
            has_refusal: AtomicBool::new(false),
            this: this.clone(),
        });
        channel
            .worker()
            .with_port(|port| channel.token.store(port.subscribe(channel.clone()), Relaxed));
        channel
    }

    /// Takes the channel, which has nothing in flight, off its worker.
    pub fn close(&self) {
        self.worker().with_port(|port| port.unsubscribe(self.token()));
    }

    #[inline]
    pub fn worker(&self) -> &Worker {
        self.runtime.pool.get(self.worker)
    }

    #[inline]
    pub fn worker_index(&self) -> usize {
        self.worker
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn peer(&self) -> usize {
        self.route.rank
    }

    pub(super) fn token(&self) -> Token {
        self.token.load(Relaxed)
    }

    /// Adds `transfer`, which is not empty, to the batches. Its source is free on return. `whole`
    /// is what must lie in one region with it.
    ///
    /// # Safety
    ///
    /// The transfer's buffers are valid as its action needs. Its result and `outcome` stay so until
    /// a later [`local_mark`](Self::local_mark) is reached or the runtime has ended.
    #[inline(always)]
    pub unsafe fn append(
        &self,
        transfer: &Transfer,
        whole: Option<&Range<usize>>,
        outcome: Option<&Outcome>,
    ) -> Result<()> {
        let mut open = self.ledger.lock();
        if transfer.target.bytes() > self.room(&mut open)
            || !(open.is_begun() || self.try_begin(&mut open))
        {
            drop(open);
            // SAFETY: the caller's promise.
            return unsafe { self.append_in_parts(*transfer, whole, outcome) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.record(&mut open, transfer, whole, outcome) };
        Ok(())
    }

    #[inline(never)]
    unsafe fn append_in_parts(
        &self,
        transfer: Transfer,
        whole: Option<&Range<usize>>,
        outcome: Option<&Outcome>,
    ) -> Result<()> {
        let (span, mut at) = (transfer.target, Position::default());
        while at.index < span.count {
            let mut open = self.open_batch()?;
            let (room, rest) = (self.room(&mut open), span.block - at.within);
            let (block, count) = match rest {
                _ if rest <= room && at.within == 0 => {
                    (rest, (span.count - at.index).min(room / rest))
                }
                _ if rest <= room => (rest, 1),
                _ if room > INDIVISIBLE => (room - room % (8 * transfer.action.granule()), 1),
                _ => (0, 0),
            };
            if block != 0 {
                let part = transfer.part(at.index, at.within, block, count);
                // SAFETY: it is part of the transfer, for which the caller vouches.
                unsafe { self.record(&mut open, &part, whole, outcome) };
                at.advance(&part.target, span.block);
            }
            if at.index < span.count && (block == 0 || self.room(&mut open) <= INDIVISIBLE) {
                self.transmit(&mut open, false);
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn record(
        &self,
        open: &mut Open<'_>,
        transfer: &Transfer,
        whole: Option<&Range<usize>>,
        outcome: Option<&Outcome>,
    ) {
        let (outbox, fetches) = open.parts();
        // SAFETY: the caller vouches for the source.
        let merged =
            whole.is_none() && unsafe { outbox.tail.try_extend(&mut outbox.bytes, transfer) };
        if !merged {
            outbox.tail = Tail::of(&outbox.bytes, transfer);
            // SAFETY: as above.
            unsafe { batch::push_transfer(&mut outbox.bytes, transfer, whole) };
        }
        if transfer.action.fetches() {
            outbox.fetched += transfer.target.bytes();
            if !(merged && fetches.last_mut().is_some_and(|last| last.try_extend(transfer))) {
                fetches.push(Fetch::of(transfer, outcome));
            }
            self.last_fetch.store(self.ledger.begun(), Relaxed);
        }
    }

    /// Adds a signal that is not answered, without waiting, and returns the mark of its batch.
    pub fn signal(&self, signal: Signal) -> Mark {
        // SAFETY: there is no answer to store.
        unsafe { self.ask(signal, std::ptr::null_mut()) }
    }

    /// Adds a signal, whose answer, if it has one, goes to `answer`.
    ///
    /// # Safety
    ///
    /// `answer` stays valid until the mark is reached or the runtime has ended.
    pub unsafe fn ask(&self, signal: Signal, answer: *mut u8) -> Mark {
        let mut open = self.ledger.lock();
        if !open.is_begun() {
            self.begin(&mut open);
        }
        let (outbox, fetches) = open.parts();
        batch::push_signal(&mut outbox.bytes, signal);
        outbox.tail = Tail::default();
        if signal.is_answered() {
            outbox.fetched += 1;
            fetches.push(Fetch::answer(answer));
        }
        Mark { batch: self.ledger.begun(), native: 0 }
    }

    /// Waits until another batch may be begun, unless one is open.
    pub fn wait_for_room(&self) -> Result<()> {
        self.open_batch().map(drop)
    }

    /// Locks a batch that is open, waiting if too many are in flight.
    fn open_batch(&self) -> Result<Open<'_>> {
        loop {
            let mut open = self.ledger.lock();
            if open.is_begun() || self.try_begin(&mut open) {
                return Ok(open);
            }
            drop(open);
            self.wait(Mark { batch: self.ledger.sent().saturating_sub(IN_FLIGHT - 1), native: 0 })?;
        }
    }

    #[inline]
    fn room(&self, open: &mut Open<'_>) -> usize {
        let outbox = open.batch();
        self.capacity.saturating_sub(outbox.bytes.len().max(outbox.fetched) + OVERHEAD)
    }

    #[inline]
    fn try_begin(&self, open: &mut Open<'_>) -> bool {
        let allowed = self.ledger.is_complete(self.ledger.begun().saturating_sub(IN_FLIGHT - 1));
        if allowed {
            self.begin(open);
        }
        allowed
    }

    #[inline]
    fn begin(&self, open: &mut Open<'_>) {
        open.begin();
        if open.batch().tended.is_none() {
            self.enlist(open);
        }
    }

    #[cold]
    fn enlist(&self, open: &mut Open<'_>) {
        open.batch().tended = Some(0);
        self.this.upgrade().into_iter().for_each(|this| self.runtime.add_chore(this));
    }

    /// Sends the open batch. `awaited` says that a thread is about to wait for it.
    fn transmit(&self, open: &mut Open<'_>, awaited: bool) {
        // Under the worker's lock the runtime cannot end, so the fetches' buffers are still valid.
        let sent = self.worker().with_port(|port| {
            let (outbox, fetches) = open.parts();
            // SAFETY: the batch holds checked operations, and `fetches` their valid results.
            if awaited && unsafe { shortcut::try_batch(self, &outbox.bytes[ENVELOPE..], fetches) } {
                return open.send(|_, ticket| _ = self.ledger.acknowledge(ticket, |_| Some(())));
            }
            self.runtime.stats.count_batch();
            open.send(|Outbox { bytes, sequence, .. }, ticket| {
                let (to, reply_to) = (self.route.inbox, self.token());
                let envelope =
                    Envelope { to, reply_to, sequence: *sequence, ticket, ..Default::default() };
                port.send(Address::receiver(self.route.rank), envelope, bytes);
                *sequence = sequence.wrapping_add(1);
            });
        });
        if sent.is_none() {
            // The batch is never acknowledged, so whoever waits for it gets the runtime's error.
            open.send(|_, _| {});
        }
        let outbox = open.batch();
        outbox.bytes.truncate(ENVELOPE);
        outbox.tail = Tail::default();
        outbox.fetched = 0;
    }

    /// Sends what is buffered, for nobody to wait for.
    pub fn send(&self) {
        self.ledger.ensure_sent(self.ledger.begun(), |open| self.transmit(open, false));
    }

    /// Whether some batch is not yet acknowledged.
    #[inline]
    pub fn has_batches(&self) -> bool {
        !self.ledger.is_complete(self.ledger.begun())
    }

    /// Starts whatever it takes to complete, at the target, all that has been issued.
    #[inline]
    pub fn push(&self) {
        self.ledger.ensure_sent(self.ledger.begun(), |open| self.transmit(open, true));
        self.push_native();
    }

    /// Covers all that a [`push`](Self::push) before it did.
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark { batch: self.ledger.sent(), native: self.native.queued() }
    }

    /// Covers the native operations alone, after [`push_native`](Self::push_native).
    pub fn native_mark(&self) -> Mark {
        Mark { batch: 0, native: self.native.queued() }
    }

    /// Starts whatever it takes to be done with the origin's buffers, and returns when that will be.
    #[inline]
    pub fn local_mark(&self) -> Mark {
        let batch = self.last_fetch.load(Relaxed);
        self.ledger.ensure_sent(batch, |open| self.transmit(open, true));
        Mark { batch, native: self.native.queued() }
    }

    #[inline]
    pub fn has_reached(&self, mark: Mark) -> bool {
        self.ledger.is_complete(mark.batch) && self.native.is_complete(mark.native)
    }

    #[inline]
    pub fn wait(&self, mark: Mark) -> Result<()> {
        let peers = || vec![self.route.rank];
        let wait =
            Wait::new("the completion of operations, or the lock or post that they need,", &peers);
        self.runtime.wait(wait.on(self.worker()), || self.has_reached(mark)).map(drop)
    }

    /// Completes, at the target, all that has been issued.
    #[inline]
    pub fn complete(&self) -> Result<()> {
        self.push();
        self.wait(self.mark())
    }

    /// Returns, once, the error that the target answered an operation with.
    #[inline]
    pub fn take_refusal(&self) -> Result<()> {
        if !self.has_refusal.load(Acquire) {
            return Ok(());
        }
        let mut refusal = self.refusal.lock();
        self.has_refusal.store(false, Relaxed);
        refusal.take().map_or(Ok(()), Err)
    }
}

impl Subscriber for Channel {
    fn deliver(&self, _: &Port, envelope: Envelope, reply: &[u8]) {
        let refuse = |error| {
            let mut refusal = self.refusal.lock();
            refusal.get_or_insert(error);
            self.has_refusal.store(true, Release);
        };
        let (misses, rank) = (envelope.sequence as usize, self.route.group_rank);
        // SAFETY: the batch is not complete and the runtime has not ended, so its fetches are valid.
        let scatter =
            |fetches: &[Fetch]| unsafe { reply::scatter(reply, misses, fetches, rank, refuse) };
        if self.ledger.acknowledge(envelope.ticket, scatter).is_none() {
            self.runtime.fail(self.route.rank, Cause::Garbled, "a reply that fits no batch");
        }
    }

    fn resume(&self, port: &Port) -> Resumed {
        self.reap_native(port)
    }

    fn leave(&self) {
        self.native.release();
    }
}

impl Chore for Channel {
    /// Sends a batch that was already open at the last tick, and collects replies that nobody has.
    fn tend(&self) -> bool {
        let Some(mut open) = self.ledger.try_lock() else { return true };
        let newest = self.ledger.begun();
        if open.batch().tended.replace(newest) != Some(newest) {
            return true;
        }
        if open.is_begun() {
            self.transmit(&mut open, false);
        }
        if self.ledger.is_complete(newest) {
            open.batch().tended = None;
            return false;
        }
        drop(open);
        self.worker().poll();
        true
    }

    fn hurry(&self) {
        if self.ledger.sent() < self.ledger.begun()
            && let Some(mut open) = self.ledger.try_lock().filter(Open::is_begun)
        {
            self.transmit(&mut open, false);
        }
    }
}
