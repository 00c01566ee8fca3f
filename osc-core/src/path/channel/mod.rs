//! One worker's operations on one target of one window, from their issue to their completion.
//!
//! Each triple has a channel of its own, so that a batch which waits for a lock holds up no other
//! window, and a thread appends without touching anything that another thread uses.

mod append;
mod bulk;
mod sizes;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::sizes::Sizes;
use super::batch::Tail;
use super::ledger::{self, Ledger};
use super::native::Native;
use super::reply::{self, Fetch};
use super::shortcut;
use super::tray::Tray;
use crate::device::Remote;
use crate::runtime::message::{Address, ENVELOPE, Envelope, Resumed, Subscriber, Token, system};
use crate::runtime::port::{Loan, Port};
use crate::runtime::wait::Wait;
use crate::runtime::worker::Worker;
use crate::runtime::{Cause, Chore, Runtime, Tended};
use crate::{Error, Result};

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
    /// The bytes that the batch's instalments count for.
    sent_ahead: usize,
    sequence: u32,
    /// The batch that was newest at the progress thread's last visit, or `None` if it does not come.
    tended: Option<u64>,
    /// Whether the tray's writer may be adding to it without telling the progress thread.
    tray_is_open: bool,
}

impl Outbox {
    fn is_empty(&self) -> bool {
        self.bytes.len() == ENVELOPE
    }

    #[inline]
    fn clear(&mut self) {
        self.bytes.truncate(ENVELOPE);
        (self.tail, self.fetched) = (Tail::default(), 0);
    }
}

type Open<'a> = ledger::Open<'a, Outbox, Fetch>;

/// The words that a channel takes between two lockings.
const TRAY: usize = 128;

#[repr(align(128))]
pub(crate) struct Channel {
    tray: Tray<TRAY>,
    ledger: Ledger<Outbox, Fetch>,
    /// The newest batch that fetches anything.
    last_fetch: AtomicU64,
    sizes: Sizes,
    /// Whether the target is another rank whose hatches this one can reach.
    is_near: bool,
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
        let outbox = Outbox {
            bytes: vec![0; ENVELOPE],
            tail: Tail::default(),
            fetched: 0,
            sent_ahead: 0,
            sequence: 0,
            tended: None,
            tray_is_open: false,
        };
        let channel = Arc::new_cyclic(|this| Self {
            tray: Tray::new(),
            ledger: Ledger::new(outbox),
            last_fetch: AtomicU64::new(0),
            sizes: Sizes::of(runtime.medium(route.rank, worker)),
            is_near: route.rank != runtime.topology.rank && runtime.is_direct(route.rank),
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

    /// Sends the open batch. `awaited` says that a thread is about to wait for it.
    fn transmit(&self, open: &mut Open<'_>, awaited: bool) {
        // SAFETY: nothing is lent.
        unsafe { self.transmit_lending(open, awaited, None) };
    }

    /// As [`transmit`](Self::transmit), with `lent` as the operands of the last record.
    ///
    /// # Safety
    ///
    /// As for [`Port::send_lending`].
    unsafe fn transmit_lending(
        &self,
        open: &mut Open<'_>,
        awaited: bool,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        let mut loan = None;
        // Under the worker's lock the runtime cannot end, so the fetches' buffers are still valid.
        let sent = self.worker().with_port(|port| {
            let (outbox, fetches) = open.parts();
            let (is_whole, batch) = (outbox.sent_ahead == 0, &outbox.bytes[ENVELOPE..]);
            // SAFETY: the batch holds checked operations, and `fetches` their valid results.
            if awaited && is_whole && unsafe { shortcut::try_batch(self, batch, fetches) } {
                return open.send(|_, ticket| _ = self.ledger.acknowledge(ticket, |_| Some(())));
            }
            // Behind others, a batch would gain nothing by a hatch, and might overtake them.
            let is_alone = is_whole && lent.is_none() && !self.has_flight();
            open.send(|outbox, ticket| {
                let envelope = Envelope { reply_to: self.token(), ticket, ..self.envelope(outbox) };
                if is_alone
                    && self.is_near
                    && port.try_ask(self.peer(), envelope, &mut outbox.bytes)
                {
                    return;
                }
                // SAFETY: the caller's promise.
                loan =
                    unsafe { port.send_lending(self.inbox(), envelope, &mut outbox.bytes, lent) };
            });
        });
        if sent.is_none() {
            // The batch is never acknowledged, so whoever waits for it gets the runtime's error.
            open.send(|_, _| {});
        }
        let outbox = open.batch();
        outbox.clear();
        outbox.sent_ahead = 0;
        loan
    }

    /// The envelope of the next message, asking for no answer.
    #[inline]
    fn envelope(&self, outbox: &mut Outbox) -> Envelope {
        self.runtime.stats.count_batch();
        let (to, sequence) = (self.route.inbox, outbox.sequence);
        outbox.sequence = sequence.wrapping_add(1);
        Envelope { to, reply_to: system::NUDGE, sequence, ..Default::default() }
    }

    #[inline]
    fn inbox(&self) -> Address {
        Address::receiver(self.route.rank)
    }

    /// As [`send`](Self::send), for operations that cannot be refused. If they fetch nothing, they
    /// go as an instalment of the open batch, whose one answer will cover them.
    pub fn send_ahead(&self) {
        /// The least that an instalment counts for, which limits their number.
        const CHARGE: usize = 1024;
        let mut open = self.lock();
        let outbox = open.batch();
        let sent_ahead = outbox.sent_ahead + outbox.bytes.len().max(CHARGE);
        if outbox.fetched != 0 || sent_ahead > self.sizes.capacity {
            self.transmit_if_begun(open, false);
        } else if !outbox.is_empty() {
            // SAFETY: nothing is lent.
            unsafe { self.send_instalment(outbox, None) };
            outbox.sent_ahead = sent_ahead;
        }
    }

    /// Sends what `outbox` holds, and then `lent`, asking for no answer. None of it fetches or can be
    /// refused. The batch stays open, and the caller adds to its `sent_ahead`.
    ///
    /// # Safety
    ///
    /// As for [`Port::send_lending`].
    unsafe fn send_instalment(
        &self,
        outbox: &mut Outbox,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        let envelope = self.envelope(outbox);
        // SAFETY: the caller's promise.
        let loan = self.worker().with_port(|port| unsafe {
            port.send_lending(self.inbox(), envelope, &mut outbox.bytes, lent)
        });
        outbox.clear();
        loan.flatten()
    }

    /// Sends what is buffered, for nobody to wait for.
    pub fn send(&self) {
        self.send_all(false);
    }

    #[inline]
    fn send_all(&self, awaited: bool) {
        if self.has_unsent() {
            self.transmit_if_begun(self.lock(), awaited);
        }
    }

    #[inline]
    fn transmit_if_begun(&self, mut open: Open<'_>, awaited: bool) {
        if open.is_begun() {
            self.transmit(&mut open, awaited);
        }
    }

    /// The tray is asked first, since that is where an operation comes from.
    #[inline]
    fn has_unsent(&self) -> bool {
        !self.tray.is_empty() || self.ledger.has_unsent()
    }

    /// Whether some batch has been sent and not acknowledged.
    #[inline]
    fn has_flight(&self) -> bool {
        !self.ledger.is_complete(self.ledger.sent())
    }

    /// Whether some batched operation is not yet acknowledged.
    #[inline]
    pub fn has_batches(&self) -> bool {
        !self.tray.is_empty() || !self.ledger.is_complete(self.ledger.begun())
    }

    /// Starts whatever it takes to complete, at the target, all that has been issued, and returns
    /// when that will be.
    #[inline]
    pub fn push(&self) -> Mark {
        self.send_all(true);
        Mark { batch: self.ledger.sent(), ..self.push_native() }
    }

    /// Covers the native requests that have been started.
    #[inline]
    pub(super) fn native_mark(&self) -> Mark {
        Mark { batch: 0, native: self.native.queued() }
    }

    /// Starts whatever it takes to be done with the origin's buffers, and returns when that will be.
    #[inline]
    pub fn local_mark(&self) -> Mark {
        let batch = self.last_fetch.load(Relaxed);
        if self.ledger.sent() < batch {
            self.send_all(true);
        }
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
        self.wait(self.push())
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
    fn tend(&self) -> Tended {
        let Some(mut open) = self.try_lock() else { return Tended::Again };
        let newest = self.ledger.begun();
        if open.batch().tended.replace(newest) != Some(newest) {
            return Tended::Again;
        }
        if open.is_begun() {
            self.transmit(&mut open, false);
        }
        if !self.ledger.is_complete(newest) {
            drop(open);
            self.worker().poll();
            Tended::Again
        } else if std::mem::take(&mut open.batch().tray_is_open) {
            self.tray.revoke();
            Tended::AfterFence
        } else {
            open.batch().tended = None;
            Tended::Done
        }
    }

    fn hurry(&self) {
        if self.has_unsent()
            && let Some(mut open) = self.try_lock()
            && !open.batch().is_empty()
        {
            self.transmit(&mut open, false);
        }
    }
}
