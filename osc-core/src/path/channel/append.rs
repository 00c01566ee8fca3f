//! Adding operations and signals to a channel's open batch.

use std::iter;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::bulk::BULK;
use super::{Channel, Mark, Open};
use crate::Result;
use crate::memory::racy;
use crate::path::batch::{self, Kind, OVERHEAD, PLAIN_HEAD, Signal, Tail, Word};
use crate::path::reply::{Fetch, Outcome};
use crate::path::transfer::{Position, Transfer};

/// A thread waits while this many batches are unacknowledged. With their size, this bounds memory
/// on both sides.
const IN_FLIGHT: u64 = 32;

/// A block no longer than this is never divided between batches.
const INDIVISIBLE: usize = 512;

impl Channel {
    /// Adds a word without taking a lock. Only the worker's own thread calls this.
    #[inline(always)]
    pub fn append_own_word(&self, word: Word) -> Result<()> {
        if self.tray.add(bytemuck::cast(word)) { Ok(()) } else { self.renew_tray() }
    }

    /// Adds a word for a thread that shares the worker.
    #[inline(never)]
    pub fn append_word(&self, kind: Kind, offset: usize, operand: u64) -> Result<()> {
        self.record_words(&mut self.lock(), iter::once(Word { kind, offset, operand }));
        self.wait_for_flight()
    }

    /// Each trayful waits for room and has the progress thread's attention, as a new batch does.
    #[cold]
    fn renew_tray(&self) -> Result<()> {
        let mut open = self.lock();
        self.tray.renew();
        open.batch().tray_is_open = true;
        self.enlist(&mut open);
        drop(open);
        self.wait_for_flight()
    }

    /// Locks the open batch, which then holds or follows all that has been issued.
    #[inline(always)]
    pub(super) fn lock(&self) -> Open<'_> {
        self.with_tray(self.ledger.lock())
    }

    pub(super) fn try_lock(&self) -> Option<Open<'_>> {
        self.ledger.try_lock().map(|open| self.with_tray(open))
    }

    #[inline(always)]
    fn with_tray<'a>(&self, mut open: Open<'a>) -> Open<'a> {
        self.tray.empty(|entries| self.record_words(&mut open, entries.map(bytemuck::cast)));
        open
    }

    #[inline(never)]
    fn record_words(&self, open: &mut Open<'_>, words: impl ExactSizeIterator<Item = Word>) {
        if open.is_begun() && words.len() * (PLAIN_HEAD + Word::LEN) > self.room(open) {
            self.transmit(open, false);
        }
        if !open.is_begun() && !self.try_begin(open) {
            // These words have been accepted, but the next one waits.
            self.begin(open);
            self.tray.revoke();
        }
        let outbox = open.batch();
        outbox.tail.push_words(&mut outbox.bytes, words);
    }

    /// Adds `transfer`, which is not empty, to the batches. Its source is free on return. `whole`
    /// is what must be attached, on a dynamic window, for any of it to apply.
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
        if transfer.target.block >= BULK {
            // SAFETY: the caller's promise.
            return unsafe { self.send_bulk(*transfer, whole, outcome) };
        }
        let mut open = self.lock();
        if transfer.target.bytes() > self.room(&mut open)
            || !(open.is_begun() || self.try_begin(&mut open))
        {
            racy::rarely();
            drop(open);
            // SAFETY: the caller's promise.
            return unsafe { self.append_in_parts(*transfer, whole, outcome) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.record(&mut open, transfer, whole, outcome) };
        Ok(())
    }

    #[inline(never)]
    pub(super) unsafe fn append_in_parts(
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

    /// Adds a signal. One that is answered is sent at once, and its answer goes to `answer`.
    ///
    /// # Safety
    ///
    /// `answer` stays valid until the mark is reached or the runtime has ended.
    pub unsafe fn ask(&self, signal: Signal, answer: *mut u8) -> Mark {
        let mut open = self.lock();
        if !open.is_begun() {
            self.begin(&mut open);
        }
        let (outbox, fetches) = open.parts();
        batch::push_signal(&mut outbox.bytes, signal);
        outbox.tail = Tail::default();
        if signal.is_answered() {
            outbox.fetched += 1;
            fetches.push(Fetch::answer(answer));
            // A try-lock must end its batch, so no other thread's signal may get in behind it.
            self.transmit(&mut open, false);
        }
        Mark { batch: self.ledger.begun(), native: 0 }
    }

    /// Waits until another batch may be begun, unless one is open.
    pub fn wait_for_room(&self) -> Result<()> {
        self.open_batch().map(drop)
    }

    /// Locks a batch that is open, waiting if too many are in flight.
    pub(super) fn open_batch(&self) -> Result<Open<'_>> {
        loop {
            let mut open = self.lock();
            if open.is_begun() || self.try_begin(&mut open) {
                return Ok(open);
            }
            drop(open);
            self.wait_for_flight()?;
        }
    }

    fn wait_for_flight(&self) -> Result<()> {
        self.wait(Mark { batch: self.ledger.sent().saturating_sub(IN_FLIGHT - 1), native: 0 })
    }

    #[inline]
    fn room(&self, open: &mut Open<'_>) -> usize {
        let outbox = open.batch();
        self.sizes.capacity.saturating_sub(outbox.bytes.len().max(outbox.fetched) + OVERHEAD)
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
        self.enlist(open);
    }

    #[inline]
    fn enlist(&self, open: &mut Open<'_>) {
        if open.batch().tended.is_none() {
            racy::rarely();
            open.batch().tended = Some(0);
            self.this.upgrade().into_iter().for_each(|this| self.runtime.add_chore(this));
        }
    }
}
