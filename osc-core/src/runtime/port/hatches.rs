//! A port's use of [`Hatch`]es: those that it holds at other ranks, and for a receive worker also
//! its own rank's.
//!
//! A hatch only ever stands in for UCX, so whatever finds it taken or too small goes that way.
//! The two do not keep each other's order.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use super::Port;
use super::greeting::Link;
use crate::runtime::hatch::{CAPACITY, Hatch};
use crate::runtime::message::{Address, Envelope, system};
use crate::runtime::node::Presence;
use crate::sys::fence;
use crate::ucp::Listener;

/// The questions that a worker puts to a rank before it takes one of that rank's few hatches.
const REGULAR: u32 = 16;

#[derive(Default)]
pub(super) struct Hatches {
    by_rank: RefCell<FxHashMap<usize, Standing>>,
    /// The rank and hatch of each question whose answer has not been delivered.
    asked: RefCell<Vec<(usize, usize)>>,
    /// Whether a question is being delivered and has no answer yet.
    takes_answer: Cell<bool>,
    /// Its answer, with whom that is for, until the question's bytes are no longer borrowed.
    answer: Cell<Option<(Address, Vec<u8>)>>,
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
        // SAFETY: this port holds the hatch and has delivered its last answer.
        unsafe { presence.hatch(index).ask(message) };
        self.hatches.asked.borrow_mut().push((rank, index));
        self.runtime.stats.count_hatch_batch();
        // The rank says that it is dormant and then looks here; this wrote and then looks for that.
        fence::full();
        if presence.is_dormant() {
            self.post(rank, system::NUDGE, &[]);
        }
        true
    }

    /// Sends the answer to a message, and keeps its buffer. If the message is being delivered from a
    /// hatch, the answer goes back the same way.
    #[inline]
    pub fn answer(&self, to: Address, envelope: Envelope, mut message: Vec<u8>) {
        if message.len() <= CAPACITY && self.hatches.takes_answer.replace(false) {
            self.address(envelope, &mut message);
            self.hatches.answer.set(Some((to, message)));
        } else {
            self.send(to, envelope, &mut message);
            self.recycle(message);
        }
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
            for hatch in self.runtime.node.own().hatches_taken() {
                if hatch.is_pending() {
                    self.deliver_question(hatch);
                    active = true;
                }
            }
        }
        active
    }

    #[inline]
    fn deliver_question(&self, hatch: &Hatch) {
        self.hatches.takes_answer.set(true);
        // SAFETY: only the receive worker answers, and it has seen that a question is pending.
        self.received(unsafe { hatch.question() });
        self.hatches.takes_answer.set(false);
        let answer = self.hatches.answer.take();
        // SAFETY: as above. An empty answer frees the hatch, and UCX carries the real one.
        unsafe { hatch.reply(answer.as_ref().map_or(&[], |(_, message)| message)) };
        if let Some((to, message)) = answer {
            self.presence_of(to.rank as usize).inspect(|it| it.ring_for(to.worker as usize));
            self.recycle(message);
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
