//! The origin's side of aggregation: it fills a channel's open batch, sends it, and takes the reply.
//!
//! Any thread may flush a channel, so a lock guards the open batch. Whoever takes it first moves
//! the words in the channel's ring there, so that they keep their place among its operations.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::backlog::Backlog;
use super::codec::{Kind, PLAIN_HEAD, Signal, Word};
use super::open_batch::OpenBatch;
use super::reply::{self, Fetch, Whole};
use super::ring::Ring;
use super::sizes::Sizes;
use crate::completion::tracker::{self, Tracker};
use crate::memory::transfer::{Position, Transfer};
use crate::protocol::channel::{Issuer, Link};
use crate::protocol::cma;
use crate::protocol::pools::{MOST_UNSENT, RING_WORDS, Rings};
use crate::protocol::select::{self, Carrier};
use crate::runtime::Cause;
use crate::runtime::message::{Envelope, system};
use crate::runtime::progress::Ticked;
use crate::runtime::stats::Count;
use crate::runtime::topology::Medium;
use crate::runtime::wait::Wait;
use crate::runtime::worker::WorkerState;
use crate::sys::ucp::Borrowed;
use crate::{Error, Result};

/// Flow control: no batch is sent while this many of its channel's are unacknowledged.
const IN_FLIGHT: u64 = 32;
/// A block no longer than this is never divided between batches.
const INDIVISIBLE: usize = 512;
/// A channel is given a ring after its worker's thread has added this many words without one.
const WORDS_FOR_RING: u32 = 16;
const NO_RING: usize = usize::MAX;

pub(crate) struct Sender {
    rings: Arc<Rings>,
    /// Which of those it has. Only the worker's own thread changes that, under the lock.
    ring: AtomicUsize,
    tracker: Tracker<State, Fetch>,
    /// The newest batch that fetches anything.
    last_fetch: AtomicU64,
    /// The newest batch that has a [`Signal::Order`].
    last_order: AtomicU64,
    pub backlog: Backlog,
    pub(super) sizes: Sizes,
    pub link: Link,
    /// The first error that the target has answered with and no call has returned.
    refusal: Mutex<Option<Error>>,
    has_refusal: AtomicBool,
}

/// What the lock guards.
#[derive(Default)]
pub(crate) struct State {
    pub(super) batch: OpenBatch,
    sequence: u32,
    /// The newest batch that has gone as a message.
    last_message: u64,
    /// Whether the next message has a signal that must not overtake the channel's RDMA.
    follows_rdma: bool,
    /// The batch that was newest at the progress thread's last tick, or `None` if it is not on its list.
    last_ticked: Option<u64>,
    ring: RingState,
    words_without_ring: u32,
}

/// Whether the ring's writer may add words without taking the lock afterwards.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RingState {
    #[default]
    Closed,
    Open,
    /// It may not, but only the heavy fence before the next tick makes sure that it knows.
    Closing,
}

pub(crate) type Open<'a> = tracker::Open<'a, State, Fetch>;

/// Adding operations.
impl Sender {
    pub fn new(link: Link, medium: Medium) -> Self {
        let (last_fetch, last_order, backlog, refusal, has_refusal) = Default::default();
        let (rings, ring) = (link.pools.rings(link.worker), NO_RING.into());
        let (tracker, sizes) = (Tracker::new(State::default()), Sizes::of(medium));
        Self {
            rings,
            ring,
            tracker,
            last_fetch,
            last_order,
            backlog,
            sizes,
            link,
            refusal,
            has_refusal,
        }
    }

    /// Adds a word, without a lock if the channel has a ring. Only the worker's own thread calls this.
    #[inline(always)]
    pub fn append_own_word(&self, word: Word) -> Result<()> {
        match self.ring() {
            Some(ring) if ring.add(bytemuck::cast(word)) => Ok(()),
            Some(_) => self.renew_ring(),
            None => self.append_word(word.kind, word.offset, word.operand, true),
        }
    }

    /// Adds a word under the lock. It comes in parts, so that its caller need not put it in memory.
    #[inline(never)]
    pub fn append_word(
        &self,
        kind: Kind,
        offset: usize,
        operand: u64,
        is_owner: bool,
    ) -> Result<()> {
        let mut open = self.lock();
        self.record_words(&mut open, iter::once(Word { kind, offset, operand }));
        open.state().words_without_ring += u32::from(is_owner);
        let wants_ring = is_owner && open.state().words_without_ring >= WORDS_FOR_RING;
        drop(open);
        if wants_ring {
            self.take_ring();
        }
        self.wait_for_credit()
    }

    #[inline(always)]
    fn ring(&self) -> Option<&Ring<RING_WORDS>> {
        self.rings.rings.get(self.ring.load(Acquire)).map(|ring| &**ring)
    }

    #[cold]
    fn take_ring(&self) {
        let (index, previous) = self.rings.reassign(self.link.channel.clone());
        if let Some(previous) = previous {
            let mut open = previous.sender.lock();
            previous.sender.ring.store(NO_RING, Release);
            open.state().ring = RingState::Closed;
        }
        let (mut open, ring) = (self.lock(), &self.rings.rings[index]);
        // A channel that was dropped after a failure may have left words behind.
        ring.drain(|_| ());
        ring.revoke();
        self.ring.store(index, Release);
        open.state().words_without_ring = 0;
    }

    /// Before refilling the ring, waits for flow-control credit, and asks the progress thread to
    /// send its words if nobody flushes.
    #[cold]
    fn renew_ring(&self) -> Result<()> {
        let mut open = self.lock();
        self.ring().inspect(|ring| ring.renew());
        open.state().ring = RingState::Open;
        self.activate(&mut open);
        drop(open);
        self.wait_for_credit()
    }

    /// Locks the open batch, which then holds or follows all that has been issued.
    #[inline(always)]
    fn lock(&self) -> Open<'_> {
        self.with_ring(self.tracker.lock())
    }

    #[inline(always)]
    fn with_ring<'a>(&self, mut open: Open<'a>) -> Open<'a> {
        if let Some(ring) = self.ring() {
            ring.drain(|entries| self.record_words(&mut open, entries.map(bytemuck::cast)));
        }
        open
    }

    #[inline(never)]
    fn record_words(&self, open: &mut Open<'_>, words: impl ExactSizeIterator<Item = Word>) {
        let len = words.len() * (PLAIN_HEAD + Word::LEN);
        if len > open.state().batch.room() {
            open.state().batch.grow(&self.link.pools, len, self.sizes.capacity);
            if len > open.state().batch.room() && open.is_begun() {
                self.transmit(open, false);
            }
        }
        if !open.is_begun() && !self.try_begin(open) {
            // These words have been accepted, but the next one waits.
            self.begin(open);
            self.ring().inspect(|ring| ring.revoke());
        }
        open.state().batch.push_words(words);
    }

    /// Adds a transfer that is not empty. Its source is free on return.
    #[inline(always)]
    pub fn append(&self, transfer: &Transfer, whole: Option<&Whole>, issuer: Issuer) -> Result<()> {
        let mut open = self.lock();
        if transfer.target.bytes() > open.state().batch.room()
            || !(open.is_begun() || self.try_begin(&mut open))
        {
            crate::memory::racy::rarely();
            drop(open);
            return self.append_in_parts(*transfer, whole, issuer);
        }
        self.record(&mut open, transfer, whole);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn append_in_parts(
        &self,
        transfer: Transfer,
        whole: Option<&Whole>,
        issuer: Issuer,
    ) -> Result<()> {
        let (span, granule, mut at) =
            (transfer.target, transfer.action.granule(), Position::default());
        while at.index < span.count {
            let (mut open, rest) = (self.open_batch(issuer)?, span.block - at.within);
            let wanted = rest + span.block * (span.count - at.index - 1);
            open.state().batch.grow(&self.link.pools, wanted, self.sizes.capacity);
            let room = open.state().batch.room();
            let (block, count) = match rest {
                _ if rest <= room && at.within == 0 => {
                    (rest, (span.count - at.index).min(room / rest))
                }
                _ if rest <= room => (rest, 1),
                _ if room > INDIVISIBLE => {
                    (room - room % if room < 8 * granule { granule } else { 8 * granule }, 1)
                }
                _ => (0, 0),
            };
            if block != 0 {
                let part = transfer.part(at, block, count);
                self.record(&mut open, &part, whole);
                at.advance(&part.target, span.block);
            }
            if at.index < span.count && (block == 0 || open.state().batch.room() <= INDIVISIBLE) {
                self.transmit(&mut open, false);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn record(&self, open: &mut Open<'_>, transfer: &Transfer, whole: Option<&Whole>) {
        let (state, fetches) = open.parts();
        state.batch.push(fetches, transfer, whole);
        if transfer.action.fetches() {
            self.note_fetch();
        }
    }

    /// Notes that the open batch, which is locked, fetches something.
    #[inline]
    pub(super) fn note_fetch(&self) {
        self.last_fetch.store(self.tracker.begun(), Relaxed);
    }

    /// Adds a signal that is not answered, without waiting, and returns the number of its batch.
    pub fn signal(&self, signal: Signal) -> u64 {
        let _open = self.push_signal(signal);
        self.tracker.begun()
    }

    /// Sends a signal that takes effect after all of the channel's operations, without waiting for
    /// those. If the batch `may_stay_open`, none of them can be refused.
    pub fn send_signal(&self, signal: Signal, may_stay_open: bool) {
        /// The least that a part counts for, which limits their number.
        const CHARGE: usize = 1024;
        let mut open = self.push_signal(signal);
        let state = open.state();
        state.follows_rdma = self.link.rdma.is_busy();
        let charge = state.batch.bytes.len().max(CHARGE);
        // The batch's one reply will then cover these operations and later ones.
        if may_stay_open
            && state.batch.fetched == 0
            && state.batch.sent_ahead + charge <= self.sizes.capacity
        {
            self.send_part(state, charge, None);
        } else {
            self.transmit(&mut open, false);
        }
    }

    /// Makes later operations take effect after those so far, without waiting for any of them.
    pub fn order(&self) -> Result<()> {
        let mut open = self.open_batch(Issuer::Blocking)?;
        open.state().batch.push_signal(Signal::Order);
        self.last_order.store(self.tracker.begun(), Relaxed);
        open.state().follows_rdma = self.link.rdma.is_busy();
        open.state().batch.grow(&self.link.pools, 1, self.sizes.capacity);
        if open.state().follows_rdma || open.state().batch.room() == 0 {
            self.transmit(&mut open, false);
        }
        Ok(())
    }

    /// Whether an [`order`](Self::order) is on its way, which only messages would stay behind.
    #[inline]
    pub fn keeps_order(&self) -> bool {
        !self.tracker.is_complete(self.last_order.load(Relaxed))
    }

    /// Sends a signal that is answered, at once: a try-lock must end its batch.
    pub(super) fn send_question(&self, signal: Signal, answer: Fetch) -> u64 {
        let mut open = self.push_signal(signal);
        open.parts().1.push(answer);
        self.transmit(&mut open, false);
        self.tracker.begun()
    }

    fn push_signal(&self, signal: Signal) -> Open<'_> {
        let mut open = self.lock();
        if !open.is_begun() {
            self.begin(&mut open);
        }
        open.state().batch.push_signal(signal);
        open
    }

    /// Locks a batch that is open. If none is, and there is no credit, a request begins one all the same.
    pub fn open_batch(&self, issuer: Issuer) -> Result<Open<'_>> {
        loop {
            let mut open = self.lock();
            if open.is_begun() || self.try_begin(&mut open) {
                return Ok(open);
            }
            if issuer != Issuer::Blocking {
                self.begin(&mut open);
                return Ok(open);
            }
            drop(open);
            self.wait_for_credit()?;
        }
    }

    /// Waits until flow control lets another batch be begun.
    fn wait_for_credit(&self) -> Result<()> {
        self.wait(self.tracker.sent().saturating_sub(IN_FLIGHT - 1))?;
        let wait = Wait::new(&self.link.runtime, "room to send", &Vec::new).on(self.link.worker());
        wait.without_doorbell().until(|| !self.is_congested()).map(drop)
    }

    #[inline]
    fn is_congested(&self) -> bool {
        let unsent = self.link.runtime.workers.unsent.load(Relaxed);
        unsent >= MOST_UNSENT / 2 && (unsent >= MOST_UNSENT || self.has_flight())
    }

    /// The batch that has to be complete for the newest to be sent.
    #[inline]
    pub fn awaited_for_credit(&self) -> u64 {
        self.tracker.begun().saturating_sub(IN_FLIGHT)
    }

    /// Whether flow control lets this batch be sent.
    #[inline]
    pub(super) fn has_credit(&self, batch: u64) -> bool {
        self.tracker.is_complete(batch.saturating_sub(IN_FLIGHT))
    }

    #[inline]
    fn try_begin(&self, open: &mut Open<'_>) -> bool {
        let has_credit = self.has_credit(self.tracker.begun() + 1) && !self.is_congested();
        if has_credit {
            self.begin(open);
        }
        has_credit
    }

    #[inline]
    fn begin(&self, open: &mut Open<'_>) {
        if !open.state().batch.has_buffer() {
            open.state().batch.grow(&self.link.pools, 0, self.sizes.capacity);
        }
        open.begin();
        self.activate(open);
    }

    /// Makes the channel known to flushes of all targets, and to the progress thread.
    #[inline]
    fn activate(&self, open: &mut Open<'_>) {
        self.link.note_work();
        if open.state().last_ticked.is_none() {
            crate::memory::racy::rarely();
            open.state().last_ticked = Some(0);
            if let Some(channel) = self.link.channel.upgrade() {
                self.link.runtime.progress.defer(channel);
            }
        }
    }
}

/// Sending batches, and their completion.
impl Sender {
    /// Sends the open batch. `is_awaited` says that a thread is about to wait for it.
    pub(super) fn transmit(&self, open: &mut Open<'_>, is_awaited: bool) {
        self.transmit_with(open, is_awaited, None);
    }

    /// As [`transmit`](Self::transmit), with `tail` as the operands of the last record.
    pub(super) fn transmit_with(
        &self,
        open: &mut Open<'_>,
        is_awaited: bool,
        tail: Option<Borrowed>,
    ) {
        let link = &self.link;
        // Under the worker's lock the runtime cannot end, so the fetches' buffers are still valid.
        let sent = link.worker().with_state(|worker| {
            let (state, fetches) = open.parts();
            let (is_intact, is_alone) =
                (state.batch.sent_ahead == 0 && tail.is_none(), !self.has_flight());
            let follows_message = !self.tracker.is_complete(state.last_message);
            if select::is_for_rdma(link, is_intact, follows_message)
                && let Some(message) =
                    link.rdma.carry(link, worker, &mut state.batch.bytes, fetches)
            {
                return open
                    .send(|_, ticket| link.rdma.acknowledge_after(self, worker, ticket, message));
            }
            let mut carrier = select::for_batch(link, is_intact, is_awaited, is_alone);
            if carrier == Carrier::Cma {
                if cma::copy_batch(link, &state.batch, fetches) {
                    return open.send(|_, ticket| self.acknowledge_itself(ticket));
                }
                carrier = select::for_batch(link, is_intact, false, is_alone);
            }
            open.send(|state, ticket| {
                let envelope = Envelope { reply_to: link.id, ticket, ..self.envelope(state) };
                state.last_message = self.tracker.begun();
                let by_fastbox = carrier == Carrier::Fastbox && !state.follows_rdma;
                let (rank, message) = (link.route.rank, &mut state.batch.bytes);
                if !(by_fastbox && worker.fastboxes.try_send(worker, rank, envelope, message)) {
                    self.send_message(worker, state, envelope, tail);
                }
            });
        });
        if sent.is_none() {
            // The batch is never acknowledged, so whoever waits for it gets the runtime's error.
            open.send(|_, _| {});
        }
        open.state().batch.clear();
        open.state().batch.sent_ahead = 0;
    }

    /// Gives UCX what the batch holds. A message that follows RDMA has no `tail`.
    #[inline]
    fn send_message(
        &self,
        worker: &WorkerState,
        state: &mut State,
        envelope: Envelope,
        tail: Option<Borrowed>,
    ) {
        let (batch, message) = (self.tracker.begun(), &mut state.batch.bytes);
        match std::mem::take(&mut state.follows_rdma) {
            true => self.link.rdma.send_after(self, worker, envelope, message),
            false => self.backlog.send((self, worker), (batch, envelope), message, tail),
        }
    }

    /// Completes a batch that the origin has carried out itself.
    pub(in crate::protocol) fn acknowledge_itself(&self, ticket: u32) {
        self.tracker.acknowledge(ticket, |_| Some(()));
    }

    /// The envelope of the next message, asking for no reply.
    #[inline]
    fn envelope(&self, state: &mut State) -> Envelope {
        self.link.runtime.stats.count(Count::Batches);
        let (to, sequence) = (self.link.route.receiver, state.sequence);
        state.sequence = sequence.wrapping_add(1);
        Envelope { to, reply_to: system::WAKE, sequence, ..Default::default() }
    }

    /// Sends what the batch holds so far and then `tail`, asking for no reply. None of it fetches or
    /// can be refused. The batch stays open, and counts `charge` more bytes as sent ahead.
    pub(super) fn send_part(&self, state: &mut State, charge: usize, tail: Option<Borrowed>) {
        let envelope = self.envelope(state);
        self.link.worker().with_state(|it| self.send_message(it, state, envelope, tail));
        state.batch.clear();
        state.batch.sent_ahead += charge;
    }

    /// Sends what is buffered, for nobody to wait for.
    pub fn send(&self) {
        self.send_all(false);
    }

    #[inline]
    fn send_all(&self, is_awaited: bool) {
        if self.has_unsent() {
            self.transmit_if_begun(self.lock(), is_awaited);
        }
    }

    #[inline]
    fn transmit_if_begun(&self, mut open: Open<'_>, is_awaited: bool) {
        if open.is_begun() {
            self.transmit(&mut open, is_awaited);
        }
    }

    #[inline]
    fn has_words(&self) -> bool {
        self.ring().is_some_and(|ring| !ring.is_empty())
    }

    /// A word moves from the ring to the batch, so the ring is looked at first, here and below.
    #[inline]
    fn has_unsent(&self) -> bool {
        self.has_words() || self.tracker.has_unsent()
    }

    /// Whether some operation is not yet acknowledged.
    #[inline]
    pub fn has_batches(&self) -> bool {
        self.has_words() || !self.tracker.is_complete(self.tracker.begun())
    }

    /// Whether some batch has been sent and not acknowledged.
    #[inline]
    pub fn has_flight(&self) -> bool {
        !self.tracker.is_complete(self.tracker.sent())
    }

    /// Sends all that has been issued, and returns the number of the last batch.
    #[inline]
    pub fn flush(&self) -> u64 {
        self.send_all(true);
        self.tracker.sent()
    }

    /// The number of the last batch that fetches anything.
    #[inline]
    pub fn last_fetch(&self) -> u64 {
        self.last_fetch.load(Relaxed)
    }

    /// Sends the batches up to this one, for somebody to wait for.
    #[inline]
    pub fn send_through(&self, batch: u64) {
        if self.tracker.sent() < batch {
            self.send_all(true);
        }
    }

    #[inline]
    pub fn is_complete(&self, batch: u64) -> bool {
        self.tracker.is_complete(batch)
    }

    #[inline]
    pub fn wait(&self, batch: u64) -> Result<()> {
        self.link.wait(|| self.is_complete(batch))
    }

    /// Takes the target's reply to a batch.
    pub fn acknowledge(&self, envelope: Envelope, reply: &[u8]) {
        let refuse = |error| {
            let mut refusal = self.refusal.lock();
            refusal.get_or_insert(error);
            self.has_refusal.store(true, Release);
        };
        let (misses, route) = (envelope.sequence as usize, &self.link.route);
        let scatter =
            |fetches: &[Fetch]| reply::scatter(reply, misses, fetches, route.group_rank, refuse);
        if self.tracker.acknowledge(envelope.ticket, scatter).is_none() {
            self.link.runtime.health.fail(route.rank, Cause::Garbled, "a reply that fits no batch");
        }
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

    /// Keeps operations out, if all that there have been are complete and left nothing to report.
    pub fn lock_if_idle(&self) -> Option<Open<'_>> {
        let mut open = (!self.has_batches()).then(|| self.tracker.try_lock())??;
        let is_idle = open.state().ring == RingState::Closed
            && !self.has_batches()
            && self.backlog.has_returned(self.backlog.lent());
        (is_idle && !self.has_refusal.load(Acquire)).then_some(open)
    }

    /// Sends a batch that was already open at the last tick, and collects replies that nobody has.
    /// Once all is complete it closes the ring, and then gives the buffer back.
    pub fn tick(&self) -> Ticked {
        let Some(mut open) = self.tracker.try_lock().map(|it| self.with_ring(it)) else {
            return Ticked::Again;
        };
        let newest = self.tracker.begun();
        if open.state().last_ticked.replace(newest) != Some(newest) {
            return Ticked::Again;
        }
        if open.is_begun() {
            self.transmit(&mut open, false);
        }
        if !self.tracker.is_complete(newest) {
            drop(open);
            self.link.worker().poll();
            return Ticked::Again;
        }
        let state = open.state();
        if state.ring == RingState::Open {
            self.ring().inspect(|ring| ring.revoke());
            state.ring = RingState::Closing;
            return Ticked::AfterFence;
        }
        (state.ring, state.last_ticked) = (RingState::Closed, None);
        state.batch.release(&self.link.pools);
        open.shrink();
        Ticked::Done
    }

    /// Sends what is buffered, unless another thread has the lock.
    pub fn try_send(&self, release_buffer: bool) {
        let open = (release_buffer || self.has_unsent()).then(|| self.tracker.try_lock());
        let Some(mut open) = open.flatten().map(|it| self.with_ring(it)) else { return };
        if open.is_begun() && (release_buffer || !open.state().batch.records().is_empty()) {
            self.transmit(&mut open, false);
        }
        if release_buffer {
            open.state().batch.release(&self.link.pools);
        }
    }
}
