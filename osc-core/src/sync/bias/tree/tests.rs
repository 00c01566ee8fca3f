//! Random programs on many nodes, whose messages arrive in any order.

use fastrand::Rng;

use super::*;
use crate::memory::ticket::LockKind::Exclusive;
use crate::memory::ticket::LockWords;

/// What the program of one rank is doing.
#[derive(Clone)]
enum Program {
    Idle,
    LockAll,
    /// Exclusive locks in ascending order: those held, the one asked for, and those to come.
    Writer(Vec<usize>, Option<(usize, Ticket)>, Vec<usize>),
    /// A try-lock's target, its question, and whether any other lock has been in use since.
    Trying(usize, u64, bool),
}

struct Job {
    nodes: Vec<Node>,
    locks: Vec<Lock<'static>>,
    programs: Vec<Program>,
    /// Each with the rank that it is for. `None` is an alert.
    in_flight: Vec<(usize, Option<Message>)>,
    sent: Vec<usize>,
}

impl Job {
    fn new(size: usize) -> Self {
        let words = Vec::from_iter((0..size).map(|_| <(LockWords, BiasWords)>::default())).leak();
        let locks = words.iter().map(|(lock, bias)| (TicketLock::new(lock, true), bias)).collect();
        let nodes = (0..size).map(|rank| Node::new(rank, size)).collect();
        Self {
            nodes,
            locks,
            programs: vec![Program::Idle; size],
            in_flight: Vec::new(),
            sent: vec![0; size],
        }
    }

    fn advance(&mut self, rank: usize, message: Option<Message>) {
        let effects = self.nodes[rank].advance(message, self.locks[rank]);
        self.sent[rank] += effects.messages.len();
        self.in_flight.extend(effects.messages.into_iter().map(|(to, it)| (to, Some(it))));
    }

    /// Delivers some message, and says whether there was any.
    fn deliver(&mut self, rng: &mut Rng) -> bool {
        let index = rng.choice(0..self.in_flight.len());
        index
            .map(|at| self.in_flight.swap_remove(at))
            .map(|(to, it)| self.advance(to, it))
            .is_some()
    }

    fn begin(&mut self, rank: usize, rng: &mut Rng) {
        let size = self.nodes.len();
        let choice = rng.u8(..4);
        for program in self.programs.iter_mut().filter(|_| choice < 3) {
            if let Program::Trying(.., is_contested) = program {
                *is_contested = true;
            }
        }
        self.programs[rank] = match choice {
            0 | 1 => return self.lock_all(rank),
            2 => Program::Writer(
                Vec::new(),
                None,
                (0..size).rev().filter(|_| rng.usize(..size) < 2).collect(),
            ),
            _ => {
                let target = rng.usize(..size);
                self.in_flight.push((target, None));
                let is_contested = self.is_any_other_busy(rank);
                Program::Trying(target, self.locks[target].1.ask(), is_contested)
            }
        };
    }

    fn lock_all(&mut self, rank: usize) {
        self.programs[rank] = Program::LockAll;
        if !self.nodes[rank].enter() {
            self.advance(rank, None);
        }
    }

    fn is_any_other_busy(&self, rank: usize) -> bool {
        let is_locking = |it: &Program| matches!(it, Program::LockAll | Program::Writer(..));
        self.programs.iter().enumerate().any(|(other, it)| other != rank && is_locking(it))
    }

    /// Takes the rank's program one step further, and says whether it could.
    fn run(&mut self, rank: usize) -> bool {
        if self.nodes[rank].is_in_line() {
            self.advance(rank, None);
        }
        let any_lock_all = self.nodes.iter().any(Node::has_entered);
        match &mut self.programs[rank] {
            Program::Idle => return false,
            Program::LockAll if !self.nodes[rank].has_entered() => return false,
            Program::LockAll => {
                assert!(self.nodes.iter().all(|node| node.holds_lock), "a lock_all lacks a lock");
                if self.nodes[rank].leave() {
                    self.advance(rank, None);
                }
            }
            Program::Writer(held, asked @ Some(_), _) => {
                let granted =
                    asked.take_if(|(target, ticket)| self.locks[*target].0.is_granted(*ticket));
                assert!(granted.is_none() || !any_lock_all, "a writer is in beside a lock_all");
                return granted.map(|(target, _)| held.push(target)).is_some();
            }
            Program::Writer(held, asked, rest) => match rest.pop() {
                Some(target) => {
                    *asked = Some((target, self.locks[target].0.request(Exclusive)));
                    self.in_flight.extend(self.locks[target].1.is_held().then_some((target, None)));
                    return true;
                }
                None => held.iter().for_each(|&target| _ = self.locks[target].0.release(Exclusive)),
            },
            &mut Program::Trying(target, question, is_contested) => {
                let (lock, words) = &self.locks[target];
                if !words.is_answered(question) {
                    return false;
                }
                let locked = lock.try_acquire(Exclusive);
                assert!(
                    if locked { !any_lock_all } else { is_contested },
                    "a try-lock gave {locked}"
                );
                locked.then(|| lock.release(Exclusive));
            }
        }
        self.programs[rank] = Program::Idle;
        true
    }

    /// Goes on until nothing can, leaving the programs of the ranks that are `stopped` as they are.
    fn settle(&mut self, rng: &mut Rng, stopped: &[usize]) {
        let running = Vec::from_iter((0..self.nodes.len()).filter(|rank| !stopped.contains(rank)));
        // A node that was in line may have advanced without a message to show for it yet.
        let mut idle_rounds = 0;
        while idle_rounds < 3 {
            let ran = running.iter().filter(|&&rank| self.run(rank)).count();
            while self.deliver(rng) {
                idle_rounds = 0;
            }
            idle_rounds = if ran == 0 { idle_rounds + 1 } else { 0 };
        }
    }

    fn is_done(&self, rank: usize) -> bool {
        matches!(self.programs[rank], Program::Idle)
    }
}

#[test]
fn each_subtree_is_a_range_and_each_edge_a_power_of_two() {
    fn visit(rank: usize, size: usize, depth: u32, order: &mut Vec<usize>) {
        assert!(depth <= size.ilog2() + 1, "rank {rank} of {size} is too deep");
        order.push(rank);
        for child in relatives(rank, size).1 {
            assert!((child - rank).is_power_of_two() && relatives(child, size).0 == Some(rank));
            visit(child, size, depth + 1, order);
        }
    }
    for size in (1..300).chain([100_000]) {
        let mut order = Vec::new();
        visit(0, size, 0, &mut order);
        assert!(order.into_iter().eq(0..size));
    }
}

#[test]
fn random_programs_exclude_each_other_and_all_end() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let (size, calm) = (rng.usize(2..12), rng.u8(4..60));
        let mut job = Job::new(size);
        for _ in 0..600 {
            match (rng.usize(..size), rng.u8(..calm)) {
                (rank, 0) if job.is_done(rank) => job.begin(rank, rng),
                (rank, odd) if odd % 2 == 1 => _ = job.run(rank),
                _ => _ = job.deliver(rng),
            }
        }
        job.settle(rng, &[]);
        assert!(
            (0..size).all(|rank| job.is_done(rank) && job.nodes[rank].is_idle()),
            "seed {seed}"
        );
    }
}

#[test]
fn a_try_lock_is_refused_while_a_lock_all_is_held_and_leaves_no_trace() {
    for seed in 0..200 {
        let (rng, mut job) = (&mut Rng::with_seed(seed), Job::new(7));
        job.lock_all(3);
        let has_writer = seed % 2 == 1;
        if has_writer {
            job.programs[1] = Program::Writer(Vec::new(), None, vec![rng.usize(..7)]);
            job.settle(rng, &[3]);
        }
        job.programs[5] = Program::Trying(6, job.locks[6].1.ask(), true);
        job.in_flight.push((6, None));
        job.settle(rng, &[3]);
        assert!(job.is_done(5));
        job.lock_all(4);
        assert_eq!(job.nodes[4].has_entered(), !has_writer);
    }
}

#[test]
fn a_rank_sends_few_messages_however_many_writers_are_in_the_way() {
    for size in [8usize, 64, 1024] {
        let (rng, mut job) = (&mut Rng::with_seed(1), Job::new(size));
        (0..size).for_each(|rank| job.lock_all(rank));
        job.settle(rng, &[]);
        assert_eq!(job.sent.iter().sum::<usize>(), 0);

        let tickets = Vec::from_iter(job.locks.iter().map(|lock| lock.0.request(Exclusive)));
        job.in_flight.extend((0..size).map(|rank| (rank, None)));
        job.settle(rng, &[]);
        (0..size).for_each(|rank| job.lock_all(rank));
        // The worst case: each writer leaves only when the bias has come to wait for it.
        for (rank, ticket) in tickets.into_iter().enumerate() {
            while job.deliver(rng) {}
            assert!(job.nodes[rank].is_in_line() && job.locks[rank].0.is_granted(ticket));
            job.locks[rank].0.release(Exclusive);
            job.advance(rank, None);
        }
        job.settle(rng, &[]);
        let most = *job.sent.iter().max().unwrap();
        assert!((0..size).all(|rank| job.is_done(rank)));
        assert!(most <= 12 + 7 * size.ilog2() as usize, "{most} messages among {size} ranks");
    }
}
