//! Mailboxes: many-to-many messages, aggregated into packets, which the program's own threads handle.
//!
//! Each [`sender`] fills packets along the links of a [`grid`]. A rank's one [`Mailbox`] carries them
//! over the main receive worker, as its [`flow`] allows. Its lock comes after that worker's.

mod flow;
mod grid;
pub(crate) mod sender;

use std::mem;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use self::flow::{Effect, Flow, Packet};
use self::grid::{Hop, Link};
use super::{Call, Kind, Team};
use crate::completion::Token;
use crate::runtime::Cause;
use crate::runtime::message::{Address, ENVELOPE, Envelope, Handler, system};
use crate::runtime::worker::WorkerState;
use crate::{Result, wire};

/// The longest message, so that any packet has room for one.
pub(crate) const LONGEST_MESSAGE: usize = 4096;
/// The buffers that a rank keeps for later packets.
const SPARE: usize = 32;
/// The bytes of a packet before its messages: the envelope, the handler's key and the head.
const PREFIX: usize = ENVELOPE + size_of::<u64>() + size_of::<Head>();

/// An acknowledgement is a head with no messages after it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    /// In the group.
    from: u32,
    round: u32,
    relays: u64,
}

/// One rank's part in a mailbox. Dropping it does not communicate.
pub(crate) struct Mailbox {
    /// It has no other use.
    team: Arc<Team>,
    shared: Arc<Shared>,
    /// The barrier that ends the round, once this rank has entered it.
    barrier: Mutex<Option<Token>>,
}

/// The part that is a keyed handler.
struct Shared {
    key: u64,
    rank: usize,
    members: Arc<[usize]>,
    flow: Mutex<Flow>,
    spare: Mutex<Vec<Vec<u8>>>,
}

impl Mailbox {
    /// Makes one, together with the team's other members, for messages that `what` describes.
    pub fn new(team: Arc<Team>, what: &str) -> Result<Self> {
        let (key, members) = (wire::digest((team.id, "mailbox")), team.members.clone());
        let (flow, spare, barrier) = Default::default();
        let shared = Arc::new(Shared { key, rank: team.rank, members, flow, spare });
        team.receiver().with_state(|it| it.handlers.add_keyed(key, shared.clone()));
        let (this, describe) =
            (Self { team, shared, barrier }, || format!("the making of a mailbox of {what}"));
        this.team.barrier(&Call::new(Kind::Mailbox, wire::digest(what), &describe)).map(|()| this)
    }

    /// Has `change` change the flow, and carries out the effects.
    fn update<R>(&self, change: impl FnOnce(&mut Flow) -> R) -> R {
        let (result, effects) = self.shared.update(change);
        if !effects.is_empty() {
            self.team.receiver().with_state(|worker| self.shared.carry_out(worker, effects));
            self.team.runtime.node.own().doorbell.ring();
        }
        result
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if !self.team.runtime.health.is_inherited() {
            self.team.receiver().with_state(|it| it.handlers.remove_keyed(self.shared.key));
        }
    }
}

impl Shared {
    fn update<R>(&self, change: impl FnOnce(&mut Flow) -> R) -> (R, Vec<Effect>) {
        let mut flow = self.flow.lock();
        (change(&mut flow), mem::take(&mut flow.effects))
    }

    /// A buffer with room for `len` bytes, holding only the room for the prefix.
    fn buffer(&self, len: usize) -> Vec<u8> {
        let mut buffer = self.spare.lock().pop().unwrap_or_default();
        buffer.clear();
        buffer.reserve_exact(len);
        buffer.resize(PREFIX, 0);
        buffer
    }

    fn recycle(&self, buffer: Vec<u8>) {
        let mut spare = self.spare.lock();
        if spare.len() < SPARE {
            spare.push(buffer);
        }
    }

    fn carry_out(&self, worker: &WorkerState, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Send(packet) if packet.link.0 == self.rank => {
                    self.flow.lock().arrive(packet)
                }
                Effect::Send(Packet { link, round, mut bytes, .. }) => {
                    self.send(worker, link, round, &mut bytes);
                    self.recycle(bytes);
                }
                Effect::Acknowledge(link) if link.0 == self.rank => {
                    self.carry_out(worker, self.update(|flow| flow.acknowledged(link)).1)
                }
                Effect::Acknowledge(link) => self.send(worker, link, 0, &mut vec![0; PREFIX]),
            }
        }
    }

    fn send(&self, worker: &WorkerState, (to, hop): Link, round: u32, bytes: &mut Vec<u8>) {
        let head = Head { from: self.rank as u32, round, relays: (hop == Hop::Relay).into() };
        let (key, rest) = bytes[ENVELOPE..PREFIX].split_at_mut(size_of::<u64>());
        key.copy_from_slice(&self.key.to_ne_bytes());
        rest.copy_from_slice(bytemuck::bytes_of(&head));
        let envelope = Envelope { to: system::KEYED, ..Default::default() };
        worker.connections.send(Address::receiver(self.members[to]), envelope, bytes, None);
    }

    fn accept(&self, worker: &WorkerState, mut body: &[u8]) -> Option<()> {
        let Head { from, round, relays } =
            wire::take(&mut body).filter(|it: &Head| (it.from as usize) < self.members.len())?;
        let link = (from as usize, if relays == 0 { Hop::Last } else { Hop::Relay });
        if body.is_empty() {
            let (accepted, effects) = self.update(|flow| flow.acknowledged(link));
            self.carry_out(worker, effects);
            return accepted;
        }
        let mut bytes = self.buffer(PREFIX + body.len());
        bytes.extend_from_slice(body);
        self.flow.lock().arrive(Packet::new(link, round, bytes));
        Some(())
    }
}

impl Handler for Shared {
    fn deliver(&self, worker: &WorkerState, envelope: Envelope, body: &[u8]) {
        if self.accept(worker, body).is_none() {
            let rank = envelope.from.rank as usize;
            worker.runtime.health.fail(rank, Cause::Garbled, "a malformed packet of a mailbox");
        }
    }
}
