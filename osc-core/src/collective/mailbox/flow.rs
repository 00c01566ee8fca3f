//! One rank's flow control and termination detection for a mailbox. It does no I/O.
//!
//! A packet is acknowledged once it has been handled, and a link has only [`CREDITS`] packets that are
//! not. The acknowledgements also show when a round is over, by Dijkstra and Scholten's algorithm:
//!
//! 1. A rank is *passive* when all its senders wait in `finish` and all its packets are acknowledged.
//! 2. The first time that it is, it enters a barrier.
//! 3. After that, it withholds the acknowledgement of the first packet that it handles until it is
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
        self.inbox[self.next_hop().filter(|_| round == self.round)? as usize].pop_front()
    }

    /// Follows the handling of a packet. Its sender is not idle until it has submitted what that sent.
    pub fn handled(&mut self, link: Link) {
        match self.engagement {
            Engagement::None => self.engagement = Engagement::Withholding(link),
            _ => self.effects.push(Effect::Acknowledge(link)),
        }
    }

    /// Counts a sender in `finish` as idle, or no longer.
    pub fn set_idle(&mut self, round: u32, is_idle: bool) {
        if round == self.round {
            self.idle = if is_idle { self.idle + 1 } else { self.idle - 1 };
        }
    }

    /// Does what is due if the rank is passive, and says whether it is to enter the barrier now.
    pub fn settle(&mut self) -> bool {
        if self.idle != self.senders || self.unacknowledged != 0 {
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
mod tests {
    use super::*;

    /// A rank with one sender. A packet's byte says how many more generations it has.
    #[derive(Default)]
    struct Rank {
        flow: Flow,
        to_send: usize,
        is_idle: bool,
        is_in_barrier: bool,
    }

    #[test]
    fn all_ranks_are_in_the_barrier_only_once_every_packet_is_handled_and_then_they_are() {
        for seed in 0..500 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let size = rng.usize(1..6);
            let mut ranks = Vec::from_iter(
                (0..size).map(|_| Rank { to_send: rng.usize(..30), ..Rank::default() }),
            );
            assert!(ranks.iter_mut().all(|rank| rank.flow.add_sender()));
            let (mut network, mut unhandled) = (Vec::new(), 0);
            for step in 0.. {
                assert!(step < 1_000_000, "seed {seed} is stuck");
                if ranks.iter().all(|rank| rank.is_in_barrier) {
                    break;
                }
                if !network.is_empty() && rng.u8(..3) == 0 {
                    match network.swap_remove(rng.usize(..network.len())) {
                        (from, Effect::Send(Packet { link: (to, hop), round, bytes })) => {
                            Flow::arrive(
                                &mut ranks[to].flow,
                                Packet { link: (from, hop), round, bytes },
                            )
                        }
                        (from, Effect::Acknowledge((to, hop))) => {
                            ranks[to].flow.acknowledged((from, hop)).unwrap()
                        }
                    }
                }
                let (own, to) = (rng.usize(..size), rng.usize(..size));
                let Rank { flow, to_send, is_idle, is_in_barrier } = &mut ranks[own];
                let mut submit = |flow: &mut Flow, hop, left| {
                    flow.submit(Packet { link: (to, hop), round: 0, bytes: vec![left] });
                    unhandled += 1;
                };
                if *is_idle && flow.has_packet() {
                    flow.set_idle(0, false);
                    *is_idle = false;
                } else if *is_idle {
                    *is_in_barrier |= flow.settle();
                } else if let Some(Packet { link, bytes, .. }) = flow.take(0) {
                    match link.1 {
                        Hop::Relay => submit(flow, Hop::Last, bytes[0]),
                        Hop::Last => (0..rng.u8(..3).min(bytes[0]))
                            .for_each(|_| submit(flow, Hop::Relay, bytes[0] - 1)),
                    }
                    flow.handled(link);
                    unhandled -= 1;
                } else if *to_send == 0 {
                    flow.set_idle(0, true);
                    *is_idle = true;
                } else if flow.has_room() {
                    submit(flow, [Hop::Last, Hop::Relay][rng.usize(..2)], rng.u8(..6));
                    *to_send -= 1;
                }
                assert!(flow.inbox.iter().all(|it| it.len() <= size * CREDITS), "seed {seed}");
                network.extend(flow.effects.drain(..).map(|effect| (own, effect)));
            }
            assert_eq!((unhandled, network.len()), (0, 0), "seed {seed}");
        }
    }
}
