//! A port's use of [`Hatch`]es: those that it holds at other ranks, and for a receive worker also
//! its own rank's.
//!
//! A hatch only ever stands in for UCX, so whatever finds it taken or too small goes that way.
//! The two do not keep each other's order.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rustc_hash::FxHashMap;

use super::greeting::Link;
use super::{Loan, Port};
use crate::runtime::hatch::{CAPACITY, Hatch, NOTHING};
use crate::runtime::message::{Address, ENVELOPE, Envelope, system};
use crate::runtime::node::Presence;
use crate::ucp::Listener;

/// The questions that a worker puts to a rank before it takes one of that rank's few hatches.
const REGULAR: u32 = 16;

#[derive(Default)]
pub(super) struct Hatches {
    by_rank: RefCell<FxHashMap<usize, Standing>>,
    /// The rank and hatch of each question whose answer has not been delivered.
    asked: RefCell<Vec<(usize, usize)>>,
    /// This rank's hatch whose question is being delivered, until it is answered.
    answering: Cell<Option<usize>>,
}

/// What a worker has at another rank.
#[derive(Clone, Copy)]
enum Standing {
    /// No hatch yet, after this many questions.
    Visitor(u32),
    Holder(usize),
    /// All were taken.
    Refused,
}

impl Port {
    /// Sends `message` through a hatch to the receive worker of `rank`, which
    /// [is direct](crate::runtime::Runtime::is_direct), if that can be done now.
    #[inline]
    pub fn try_ask(&self, rank: usize, envelope: Envelope, message: &mut [u8]) -> bool {
        let Some((index, presence)) = self.free_hatch(rank).zip(self.presence_of(rank)) else {
            return false;
        };
        if message.len() > CAPACITY || presence.is_dormant() {
            return false;
        }
        self.address(envelope, message);
        // SAFETY: this port holds the hatch and has delivered its last answer. The message fits.
        unsafe { presence.hatch(index).ask(message) };
        self.hatches.asked.borrow_mut().push((rank, index));
        self.runtime.stats.count_hatch_batch();
        // The rank says that it is dormant and then looks here; this wrote and then looks for that.
        fence(SeqCst);
        if presence.is_dormant() {
            self.post(rank, system::NUDGE, &[]);
        }
        true
    }

    /// [`send_lending`](Self::send_lending), for the answer to a message. If that is being
    /// delivered from a hatch, the answer goes back the same way.
    ///
    /// # Safety
    ///
    /// As for `send_lending`, and the bytes of the message that is answered are not used again.
    #[inline]
    pub unsafe fn answer(
        &self,
        to: Address,
        envelope: Envelope,
        message: &mut Vec<u8>,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        let rest = lent.unwrap_or(NOTHING);
        let fits = message.len() + rest.len() <= CAPACITY;
        let Some(index) = self.hatches.answering.get().filter(|_| fits) else {
            // SAFETY: the caller's promise.
            return unsafe { self.send_lending(to, envelope, message, lent) };
        };
        self.hatches.answering.set(None);
        self.address(envelope, message);
        // SAFETY: the hatch's question is pending, the answer fits, and the caller vouches for `rest`.
        unsafe { self.runtime.node.own().hatch(index).reply(message, rest) };
        message.truncate(ENVELOPE);
        // UCX wakes nobody for this answer.
        self.presence_of(to.rank as usize).inspect(|presence| presence.ring());
        None
    }

    /// Delivers the answers that have come, and says whether there were any.
    #[inline]
    pub(super) fn deliver_answers(&self) -> bool {
        let mut active = false;
        self.hatches.asked.borrow_mut().retain(|&(rank, index)| {
            let hatch = self.presence_of(rank).map(|presence| presence.hatch(index));
            let Some(hatch) = hatch.filter(|hatch| !hatch.is_pending()) else { return true };
            // SAFETY: this port holds the hatch, and asks nothing while it delivers.
            self.received(unsafe { hatch.answer() });
            active = true;
            false
        });
        active
    }

    /// The same for questions, if this is the receive worker.
    #[inline]
    pub(super) fn deliver_questions(&self) -> bool {
        let mut active = false;
        if self.own.worker == 0 {
            for (index, hatch) in self.runtime.node.own().hatches_taken().iter().enumerate() {
                if hatch.is_pending() {
                    self.deliver_question(index, hatch);
                    active = true;
                }
            }
        }
        active
    }

    #[inline]
    fn deliver_question(&self, index: usize, hatch: &Hatch) {
        self.hatches.answering.set(Some(index));
        // SAFETY: only the receive worker answers, and `answer`'s caller is done with the question.
        self.received(unsafe { hatch.question() });
        if self.hatches.answering.take().is_some() {
            // SAFETY: the question is still pending. This frees the hatch, and UCX takes the answer.
            unsafe { hatch.reply(&[], NOTHING) };
        }
    }

    /// This port's hatch at `rank`, if it has one and has delivered its last answer.
    #[inline]
    fn free_hatch(&self, rank: usize) -> Option<usize> {
        let standing = self.hatches.by_rank.borrow().get(&rank).copied();
        match standing.unwrap_or(Standing::Visitor(0)) {
            Standing::Holder(index) => {
                (!self.hatches.asked.borrow().contains(&(rank, index))).then_some(index)
            }
            Standing::Visitor(questions) => {
                self.note_visit(rank, questions);
                None
            }
            Standing::Refused => None,
        }
    }

    #[cold]
    fn note_visit(&self, rank: usize, questions: u32) {
        // Answers that a hatch cannot take, and nudges, need the link.
        let is_linked =
            matches!(self.links.borrow().get(&Address::receiver(rank)), Some(Link::Open(_)));
        let standing = match self.presence_of(rank) {
            Some(presence) if is_linked && questions >= REGULAR => {
                presence.take_hatch().map_or(Standing::Refused, Standing::Holder)
            }
            _ => Standing::Visitor(questions.saturating_add(1)),
        };
        self.hatches.by_rank.borrow_mut().insert(rank, standing);
    }

    #[inline]
    fn presence_of(&self, rank: usize) -> Option<&Presence> {
        Some(self.runtime.node.mate(rank)?.presence())
    }
}
