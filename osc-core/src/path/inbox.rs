//! The target's side of the batched path: it applies each sender's batches in order and answers.
//!
//! It never waits. A batch that cannot go on is parked, with those behind it from the same channel,
//! and tried again after each progress of the receive worker.

use rustc_hash::FxHashMap;

use super::applier::{Applier, Cursor, Sender};
use super::regions::Keeper;
use super::ticket::LockKind;
use crate::device::Owner;
use crate::runtime::Cause;
use crate::runtime::message::{Envelope, Resumed, Subscriber};
use crate::runtime::port::{Loan, Port};
use crate::shim::BriefMutex;

pub(crate) struct Inbox {
    pub applier: Applier,
    /// Locked only under the receive worker's lock.
    senders: BriefMutex<Senders>,
    /// Owns what the applier points to.
    _memory: Keeper,
}

#[derive(Default)]
struct Senders {
    by_rank: FxHashMap<u32, Origin>,
    /// The rank and worker of each stream that has parked batches.
    waiting: Vec<(u32, usize)>,
}

#[derive(Default)]
struct Origin {
    holds: Option<LockKind>,
    /// By the index of the sending worker.
    streams: Vec<Stream>,
}

#[derive(Default)]
struct Stream {
    /// The sequence number of the batch whose turn it is.
    next: u32,
    parked: FxHashMap<u32, (Envelope, Vec<u8>)>,
    /// How far that batch has come, with its reply so far, if it has been checked and begun.
    begun: Option<(Cursor, Vec<u8>)>,
    /// A reply that is still being sent from the window's memory. The next batch waits for it,
    /// since that may change the memory or let others do so.
    loan: Option<Loan>,
}

impl Inbox {
    pub fn new(applier: Applier, memory: Keeper) -> Self {
        Self { applier, senders: Default::default(), _memory: memory }
    }

    /// Takes the batch whose turn it is as far as it will go, and says whether that was to its end.
    #[inline]
    fn run(
        &self,
        port: &Port,
        holds: &mut Option<LockKind>,
        stream: &mut Stream,
        envelope: Envelope,
        batch: &[u8],
    ) -> bool {
        stream.loan.take_if(|loan| port.is_over(*loan));
        if stream.loan.is_some() {
            return false;
        }
        if let Some(memory) = self.applier.lendable(batch) {
            let answer = Envelope { to: envelope.reply_to, sequence: 0, ..envelope };
            let mut reply = port.buffer();
            // SAFETY: the window is not freed before its origins have had their replies.
            stream.loan =
                unsafe { port.send_lending(envelope.from, answer, &mut reply, Some(memory)) };
            port.recycle(reply);
            stream.next = stream.next.wrapping_add(1);
            return true;
        }
        let rank = envelope.from.rank;
        let (mut cursor, mut reply) = match stream.begun.take() {
            Some(begun) => begun,
            None => match self.applier.check(batch, *holds) {
                Ok(()) => (Cursor::default(), port.buffer()),
                Err(flaw) => {
                    port.runtime.fail(rank as usize, Cause::Garbled, flaw);
                    return false;
                }
            },
        };
        let sender = &mut Sender { rank, holds, node: Some(&port.runtime.node) };
        // SAFETY: the batch was checked, just now or before it was begun.
        let done = unsafe { self.applier.apply(batch, sender, &mut cursor, &mut reply) };
        if std::mem::take(&mut cursor.handed_over) {
            port.runtime.node.ring_all();
        }
        if !done {
            stream.begun = Some((cursor, reply));
            return false;
        }
        if let Some(arrival) = cursor.arrival {
            port.runtime.mailbox.accept_arrival(arrival);
        }
        reply.extend_from_slice(bytemuck::cast_slice(&cursor.misses));
        let sequence = cursor.misses.len() as u32;
        let answer = Envelope { to: envelope.reply_to, sequence, ..envelope };
        if let Some(owner) = self.applier.device() {
            owner.answer(port, (envelope.from, answer), reply, cursor.backlog);
            port.watch(envelope.to);
        } else if envelope.wants_answer() {
            port.answer(envelope.from, answer, reply);
        } else {
            port.recycle(reply);
        }
        stream.next = stream.next.wrapping_add(1);
        true
    }
}

impl Subscriber for Inbox {
    fn deliver(&self, port: &Port, envelope: Envelope, batch: &[u8]) {
        let (rank, worker) = (envelope.from.rank, envelope.from.worker as usize);
        if worker >= crate::settings::WORKER_LIMIT {
            return port.runtime.fail(rank as usize, Cause::Garbled, "a batch from no worker");
        }
        let Senders { by_rank, waiting } = &mut *self.senders.lock();
        let Origin { holds, streams } = by_rank.entry(rank).or_default();
        if streams.len() <= worker {
            streams.resize_with(worker + 1, Stream::default);
        }
        let stream = &mut streams[worker];
        let first = stream.parked.is_empty();
        if first
            && envelope.sequence == stream.next
            && self.run(port, holds, stream, envelope, batch)
        {
            return;
        }
        // A second batch under one number must not inherit the first one's check.
        stream.parked.entry(envelope.sequence).or_insert_with(|| (envelope, batch.to_vec()));
        if first {
            waiting.push((rank, worker));
            self.applier.control.set_parked(true);
            port.watch(envelope.to);
        }
    }

    fn resume(&self, port: &Port) -> Resumed {
        let Senders { by_rank, waiting } = &mut *self.senders.lock();
        let device = self.applier.device().inspect(|owner| owner.advance(port));
        let mut advanced = false;
        waiting.retain(|(rank, worker)| {
            let Some(Origin { holds, streams }) = by_rank.get_mut(rank) else { return false };
            let stream = &mut streams[*worker];
            while let Some((envelope, batch)) = stream.parked.remove(&stream.next) {
                if !self.run(port, holds, stream, envelope, &batch) {
                    stream.parked.insert(stream.next, (envelope, batch));
                    break;
                }
                advanced = true;
            }
            !stream.parked.is_empty()
        });
        if waiting.is_empty() {
            self.applier.control.set_parked(false);
        }
        // Nothing announces the end of a device's copy, so whoever polls must not go to sleep.
        let copying = device.is_some_and(Owner::is_busy);
        Resumed::new(waiting.is_empty() && !copying, advanced || copying)
    }

    fn leave(&self) {
        self.applier.device().inspect(|owner| owner.close());
    }
}
