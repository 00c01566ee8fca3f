//! A channel's messages that are not yet out of the origin's hands: those of batches that a request
//! has begun without flow-control credit, and those that UCX is sending from the program's buffers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::sender::Sender;
use crate::runtime::message::{ENVELOPE, Envelope};
use crate::runtime::worker::{SendId, WorkerState};
use crate::sys::ucp::Borrowed;

/// It changes only under its worker's lock. Anyone may read the counts.
#[derive(Default)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    is_holding: AtomicBool,
    /// How many messages have had a tail in the program's buffers, and how many are done with it.
    lent: AtomicU64,
    returned: AtomicU64,
}

#[derive(Default)]
struct State {
    held: VecDeque<Held>,
    /// Those with a tail that UCX has been given, with `None` for one that it finished at once.
    sends: VecDeque<Option<SendId>>,
}

struct Held {
    batch: u64,
    envelope: Envelope,
    message: Vec<u8>,
    tail: Option<Borrowed>,
}

impl Backlog {
    #[inline]
    pub fn lent(&self) -> u64 {
        self.lent.load(Relaxed)
    }

    #[inline]
    pub fn has_returned(&self, count: u64) -> bool {
        self.returned.load(Acquire) >= count
    }

    /// Sends a message of `batch`, now or when that has credit, and leaves `message` empty.
    #[inline]
    pub(super) fn send(
        &self,
        (sender, worker): (&Sender, &WorkerState),
        (batch, envelope): (u64, Envelope),
        message: &mut Vec<u8>,
        tail: Option<Borrowed>,
    ) {
        let is_due = !self.is_holding.load(Relaxed) && sender.has_credit(batch);
        if is_due && tail.is_none() {
            worker.connections.send(sender.link.to, envelope, message, None);
            return;
        }
        let mut state = self.state.lock();
        self.lent.fetch_add(tail.is_some().into(), Relaxed);
        if is_due {
            state.sends.push_back(worker.connections.send(sender.link.to, envelope, message, tail));
        } else {
            state.held.push_back(Held { batch, envelope, message: message.clone(), tail });
            message.truncate(ENVELOPE);
        }
        drop(state);
        if !self.advance(sender, worker).0 {
            worker.handlers.watch(sender.link.id);
        }
    }

    /// Sends what has credit by now, and counts the sends that have finished. Says whether nothing
    /// is left, and whether anything has advanced.
    pub fn advance(&self, sender: &Sender, worker: &WorkerState) -> (bool, bool) {
        let (State { held, sends }, connections) = (&mut *self.state.lock(), &worker.connections);
        let mut advanced = false;
        while held.front().is_some_and(|first| sender.has_credit(first.batch))
            && let Some(Held { envelope, mut message, tail, .. }) = held.pop_front()
        {
            let has_tail = tail.is_some();
            let send = connections.send(sender.link.to, envelope, &mut message, tail);
            sends.extend(has_tail.then_some(send));
            advanced = true;
        }
        while sends.front().is_some_and(|send| send.is_none_or(|it| connections.has_finished(it))) {
            sends.pop_front();
            self.returned.fetch_add(1, Release);
            advanced = true;
        }
        if self.is_holding.swap(!held.is_empty(), Relaxed) && held.is_empty() {
            held.shrink_to_fit();
        }
        (held.is_empty() && sends.is_empty(), advanced)
    }
}
