//! One rank's flow control and termination detection for a mailbox. It does no I/O.
//!
//! A packet is acknowledged once it has been handled, and a link has only [`CREDITS`] packets that are
//! not. The acknowledgements also show when a round is over, by Dijkstra and Scholten's algorithm:
//!
//! 1. A rank is *passive* when all its senders wait in `finish` with nothing to handle, and all its
//!    packets are acknowledged.
//! 2. The first time that it is, it enters a barrier.
//! 3. After that, it withholds the acknowledgement of the first packet that it takes until it is
//!    passive again.
//!
//! So every rank with work left hangs, by withheld acknowledgements, on one that is not in the barrier.
//!
//! A packet for its last hop is always handled, and one to relay only while there is room to pass its
//! messages on. Flow control therefore has no cycle.

use std::collections::VecDeque;
use std::mem;

use rustc_hash::FxHashMap;

use super::grid::{Hop, Link};

/// The unacknowledged packets of one link. One may be withheld, so there are at least two.
pub(super) const CREDITS: usize = 4;
/// With this many packets waiting for credit, the program's own sends wait.
pub(super) const MOST_QUEUED: usize = 8;

pub(super) struct Packet {
    /// Where it comes from, or goes to.
    pub link: Link,
    pub round: u32,
    pub bytes: Vec<u8>,
    /// Whether it has been taken, and is the one whose acknowledgement is withheld.
    is_withheld: bool,
}

impl Packet {
    pub fn new(link: Link, round: u32, bytes: Vec<u8>) -> Self {
        Self { link, round, bytes, is_withheld: false }
    }
}

/// What the caller has to do for the [`Flow`].
pub(super) enum Effect {
    Send(Packet),
    Acknowledge(Link),
}

/// What keeps the round from ending on this rank's account.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Engagement {
    /// It has not entered the barrier.
    #[default]
    Root,
    Withholding(Link),
    None,
}

#[derive(Default)]
pub(super) struct Flow {
    pub round: u32,
    /// For each link, its packets in flight and those that wait for credit.
    links: FxHashMap<Link, (usize, VecDeque<Packet>)>,
    /// By hop, the packets that wait for credit, and those that wait to be handled.
    queued: [usize; 2],
    inbox: [VecDeque<Packet>; 2],
    /// Those of the next round.
    early: Vec<Packet>,
    unacknowledged: usize,
    /// The senders that there are, and those of them that wait in `finish` with nothing to do.
    senders: usize,
    idle: usize,
    engagement: Engagement,
    pub effects: Vec<Effect>,
}

impl Flow {
    /// Counts a new sender, unless the others have told the group that this rank has finished.
    pub fn add_sender(&mut self) -> bool {
        let is_late = self.engagement != Engagement::Root && self.senders != 0;
        self.senders += usize::from(!is_late);
        !is_late
    }

    pub fn remove_sender(&mut self) {
        self.senders -= 1;
    }

    pub fn submit(&mut self, packet: Packet) {
        let (in_flight, queue) = self.links.entry(packet.link).or_default();
        self.unacknowledged += 1;
        if *in_flight < CREDITS {
            *in_flight += 1;
            self.effects.push(Effect::Send(packet));
        } else {
            self.queued[packet.link.1 as usize] += 1;
            queue.push_back(packet);
        }
    }

    /// Gives `None` if the link has nothing in flight.
    pub fn acknowledged(&mut self, link: Link) -> Option<()> {
        let (in_flight, queue) = self.links.get_mut(&link).filter(|it| it.0 != 0)?;
        self.unacknowledged -= 1;
        match queue.pop_front() {
            Some(next) => {
                self.queued[link.1 as usize] -= 1;
                self.effects.push(Effect::Send(next));
            }
            None => *in_flight -= 1,
        }
        Some(())
    }

    pub fn has_room(&self) -> bool {
        self.queued[0] + self.queued[1] < MOST_QUEUED
    }

    pub fn arrive(&mut self, packet: Packet) {
        match packet.round == self.round.wrapping_add(1) {
            true => self.early.push(packet),
            false => self.inbox[packet.link.1 as usize].push_back(packet),
        }
    }

    fn next_hop(&self) -> Option<Hop> {
        let may_relay = self.queued[Hop::Last as usize] < MOST_QUEUED;
        let is_due =
            |&hop: &Hop| !self.inbox[hop as usize].is_empty() && (hop == Hop::Last || may_relay);
        [Hop::Relay, Hop::Last].into_iter().find(is_due)
    }

    pub fn has_packet(&self) -> bool {
        self.next_hop().is_some()
    }

    /// A packet for a sender that is in `round` to handle.
    pub fn take(&mut self, round: u32) -> Option<Packet> {
        let mut packet =
            self.inbox[self.next_hop().filter(|_| round == self.round)? as usize].pop_front()?;
        if self.engagement == Engagement::None {
            (self.engagement, packet.is_withheld) = (Engagement::Withholding(packet.link), true);
        }
        Some(packet)
    }

    /// Follows the handling of a packet. Its sender is not idle until it has submitted what that sent.
    pub fn handled(&mut self, packet: &Packet) {
        if !packet.is_withheld {
            self.effects.push(Effect::Acknowledge(packet.link));
        }
    }

    /// The ranks that have packets of this one's to handle.
    pub fn debtors(&self) -> impl Iterator<Item = usize> {
        self.links.iter().filter(|it| it.1.0 != 0).map(|it| it.0.0)
    }

    /// Counts a sender in `finish` as idle, or no longer.
    pub fn set_idle(&mut self, round: u32, is_idle: bool) {
        if round == self.round {
            self.idle = if is_idle { self.idle + 1 } else { self.idle - 1 };
        }
    }

    /// Does what is due if the rank is passive, and says whether it is to enter the barrier now.
    pub fn settle(&mut self) -> bool {
        if self.idle != self.senders || self.unacknowledged != 0 || self.has_packet() {
            return false;
        }
        let engagement = mem::replace(&mut self.engagement, Engagement::None);
        if let Engagement::Withholding(link) = engagement {
            self.effects.push(Effect::Acknowledge(link));
        }
        engagement == Engagement::Root
    }

    /// Follows the end of the barrier.
    pub fn begin_round(&mut self) {
        (self.round, self.idle, self.engagement) =
            (self.round.wrapping_add(1), 0, Engagement::Root);
        mem::take(&mut self.early).into_iter().for_each(|packet| self.arrive(packet));
    }
}

#[cfg(test)]
mod tests;
