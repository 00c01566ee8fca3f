//! Many ranks, whose senders take steps and whose messages arrive in any order.

use super::*;

#[derive(Default)]
struct Rank {
    flow: Flow,
    senders: [Sender; 2],
    is_in_barrier: bool,
}

/// A packet's byte says how many more generations it has.
#[derive(Default)]
struct Sender {
    to_send: usize,
    /// The packet that it is handling, and how many more that makes it send.
    current: Option<(Packet, u8)>,
    is_idle: bool,
}

impl Rank {
    /// Returns the change in the number of packets that have yet to be handled.
    fn step(&mut self, rng: &mut fastrand::Rng, to: usize) -> isize {
        let (flow, Sender { to_send, current, is_idle }) =
            (&mut self.flow, &mut self.senders[rng.usize(..2)]);
        let (hop, left) = match current {
            Some((packet, 0)) => {
                flow.handled(packet);
                *current = None;
                return -1;
            }
            Some((packet, more)) => {
                *more -= 1;
                if packet.link.1 == Hop::Relay {
                    (Hop::Last, packet.bytes[0])
                } else {
                    (Hop::Relay, packet.bytes[0] - 1)
                }
            }
            None if !*is_idle && !flow.has_packet() && *to_send != 0 && flow.has_room() => {
                *to_send -= 1;
                ([Hop::Last, Hop::Relay][rng.usize(..2)], rng.u8(..6))
            }
            None => {
                if *is_idle {
                    self.is_in_barrier |= flow.settle();
                } else {
                    let sends = |it: &Packet, rng: &mut fastrand::Rng| {
                        if it.link.1 == Hop::Relay { 1 } else { rng.u8(..3).min(it.bytes[0]) }
                    };
                    *current =
                        flow.take(0).map(|it| (sends(&it, rng), it)).map(|(sends, it)| (it, sends));
                }
                let rests = current.is_none() && *to_send == 0 && !flow.has_packet();
                if mem::replace(is_idle, rests) != rests {
                    flow.set_idle(0, rests);
                }
                return 0;
            }
        };
        flow.submit(Packet::new((to, hop), 0, vec![left]));
        1
    }
}

#[test]
fn all_ranks_are_in_the_barrier_only_once_every_packet_is_handled_and_then_they_are() {
    for seed in 0..1000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (size, mut network, mut unhandled) = (rng.usize(1..6), Vec::new(), 0);
        let mut ranks = Vec::from_iter((0..size).map(|_| Rank::default()));
        for Rank { flow, senders, .. } in &mut ranks {
            senders
                .iter_mut()
                .for_each(|it| it.to_send = usize::from(flow.add_sender()) * rng.usize(..4).pow(3));
        }
        for step in 0.. {
            assert!(step < 1_000_000, "seed {seed} is stuck");
            if ranks.iter().all(|rank| rank.is_in_barrier) {
                break;
            }
            if !network.is_empty() && rng.u8(..3) == 0 {
                match network.swap_remove(rng.usize(..network.len())) {
                    (from, Effect::Send(packet @ Packet { link: (to, hop), .. })) => {
                        Flow::arrive(&mut ranks[to].flow, Packet { link: (from, hop), ..packet })
                    }
                    (from, Effect::Acknowledge((to, hop))) => {
                        ranks[to].flow.acknowledged((from, hop)).unwrap()
                    }
                }
            }
            let (own, to) = (rng.usize(..size), rng.usize(..size));
            unhandled += ranks[own].step(rng, to);
            let flow = &mut ranks[own].flow;
            assert!(flow.inbox.iter().all(|it| it.len() <= size * CREDITS), "seed {seed}");
            network.extend(flow.effects.drain(..).map(|effect| (own, effect)));
        }
        assert_eq!((unhandled, network.len()), (0, 0), "seed {seed}");
        assert!(ranks.iter().all(|rank| rank.flow.unacknowledged == 0), "seed {seed}");
    }
}
