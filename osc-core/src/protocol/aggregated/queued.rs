//! Batches for [`QueuedMemory`], such as a GPU's.
//!
//! Like all of the receiver it never waits. A batch's transfers join the memory's queue, and its
//! reply is held back until they have taken effect, while the next batches go ahead. A signal parks
//! its batch until all before it have completed.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::memory::kind::QueuedMemory;
use crate::memory::transfer::{Action, Span};
use crate::runtime::Cause;
use crate::runtime::message::{Address, Envelope};
use crate::runtime::worker::WorkerState;

pub(crate) struct QueuedBatches {
    /// Locked only under the main receive worker's lock. `None` once closed, or after a failure.
    work: Mutex<Option<Work>>,
}

struct Work {
    queue: Box<dyn QueuedMemory>,
    replies: VecDeque<Reply>,
}

/// What a batch has left in the queue.
#[derive(Default)]
pub(crate) struct Backlog {
    /// The number of each transfer that fetches, and where its bytes go in the reply.
    fetches: Vec<(usize, usize)>,
    /// How many transfers must have completed before the signal that the batch has stopped at.
    before_signal: Option<usize>,
}

struct Reply {
    /// How many transfers must have completed before it is sent.
    after: usize,
    to: (Address, Envelope),
    bytes: Vec<u8>,
    backlog: Backlog,
}

impl QueuedBatches {
    pub fn new(queue: Box<dyn QueuedMemory>) -> Self {
        Self { work: Mutex::new(Some(Work { queue, replies: VecDeque::new() })) }
    }

    /// Takes a record that has been checked. What it fetches belongs at `fetch_at` in the reply.
    pub fn push(
        &self,
        (action, span): (Action, Span),
        operands: &[u8],
        fetch_at: usize,
        backlog: &mut Backlog,
    ) {
        let Some(Work { queue, .. }) = &mut *self.work.lock() else { return };
        // Blocks that overlap must each see the update of the one before, and those that are aligned
        // may be updated by another means than the rest.
        let stride = span.stride.unsigned_abs();
        let one_by_one =
            action.kernel().is_some_and(|it| stride < span.block || stride % it.size() != 0);
        let (parts, count) = if one_by_one { (span.count, 1) } else { (1, span.count) };
        let each = operands.len() / parts;
        for index in 0..parts {
            if action.fetches() {
                backlog.fetches.push((queue.pushed(), fetch_at + index * span.block));
            }
            let offset = span.offset.wrapping_add_signed(span.stride * index as isize);
            queue.push(action, Span { offset, count, ..span }, &operands[index * each..][..each]);
        }
    }

    /// Whether all that was queued when the batch came to its signal has completed.
    pub fn has_caught_up(&self, backlog: &mut Backlog) -> bool {
        let Some(Work { queue, .. }) = &*self.work.lock() else { return false };
        let before = backlog.before_signal.take().unwrap_or(queue.pushed());
        backlog.before_signal = (queue.completed() < before).then_some(before);
        backlog.before_signal.is_none()
    }

    /// Sends the reply to a batch, once the batch's transfers have completed.
    pub fn reply(
        &self,
        state: &WorkerState,
        to: (Address, Envelope),
        bytes: Vec<u8>,
        backlog: Backlog,
    ) {
        if let Some(Work { queue, replies }) = &mut *self.work.lock() {
            replies.push_back(Reply { after: queue.pushed(), to, bytes, backlog });
        }
        self.advance(state);
    }

    /// Starts the copies that can start, and sends the replies that are due. The origins cannot be
    /// told which of their operations a failing device has lost, so that ends the job.
    pub fn advance(&self, state: &WorkerState) {
        let mut work = self.work.lock();
        let Some(Work { queue, replies }) = &mut *work else { return };
        if let Err(error) = queue.advance() {
            let runtime = &state.runtime;
            runtime.health.fail(runtime.topology.rank, Cause::Device, &error.to_string());
            *work = None;
            return;
        }
        while replies.front().is_some_and(|reply| reply.after <= queue.completed())
            && let Some(Reply { to: (to, envelope), mut bytes, backlog, .. }) = replies.pop_front()
        {
            for (number, at) in backlog.fetches {
                let fetched = queue.take_fetched(number);
                bytes[at..][..fetched.len()].copy_from_slice(&fetched);
            }
            if envelope.wants_reply() {
                state.connections.send(to, envelope, &mut bytes, None);
            }
            state.connections.recycle(bytes);
        }
    }

    /// Whether [`advance`](Self::advance) has more to do. No message will say when.
    pub fn is_busy(&self) -> bool {
        self.work.lock().as_ref().is_some_and(|it| it.queue.completed() < it.queue.pushed())
    }

    /// Waits for the copies that have started, and starts no more.
    pub fn close(&self) {
        self.work.lock().take();
    }
}
