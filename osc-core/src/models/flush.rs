//! A flush returns only once the operations that happened before it, on any thread, are complete.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::Cell;

use super::explore;
use crate::completion::tracker::{Open, Tracker};
use crate::protocol::aggregated::ring::Ring;
use crate::shim::{AtomicU64, Mutex};

/// A channel whose operations are numbers, each of which fetches a `true` into `results`.
struct Channel {
    ring: Ring<2>,
    tracker: Tracker<Vec<usize>, usize>,
    /// The batches in flight, each with its ticket.
    wire: Mutex<Vec<(u32, Vec<usize>)>>,
    results: [Cell<bool>; 2],
    /// How many operations the program knows to have been issued.
    issued: AtomicU64,
}

impl Channel {
    fn new() -> Self {
        let (wire, results, issued) = Default::default();
        Self { ring: Ring::new(), tracker: Tracker::new(Vec::new()), wire, results, issued }
    }

    fn lock(&self) -> Open<'_, Vec<usize>, usize> {
        let mut open = self.tracker.lock();
        self.ring.drain(|all| all.for_each(|it| record(&mut open, self.ring.get(it)[0] as usize)));
        open
    }

    fn issue_under_lock(&self) {
        self.issue_all(|operation| record(&mut self.lock(), operation));
    }

    fn issue_by_ring(&self) {
        self.issue_all(|operation| {
            if !self.ring.add([operation as u64; 3]) {
                let _open = self.lock();
                self.ring.renew();
            }
        });
    }

    fn issue_all(&self, issue: impl Fn(usize)) {
        for operation in 0..self.results.len() {
            issue(operation);
            self.issued.store(operation as u64 + 1, Release);
        }
    }

    /// Acknowledges the newest batch in flight, since replies may overtake each other.
    fn poll(&self) {
        let Some((ticket, batch)) = self.wire.lock().pop() else { return };
        let finish = |fetches: &[usize]| {
            fetches.iter().for_each(|&operation| self.results[operation].set(true));
            (fetches == batch).then_some(())
        };
        self.tracker.acknowledge(ticket, finish).expect("a reply fits its batch");
    }

    fn flush(&self) {
        let issued = self.issued.load(Acquire) as usize;
        if (!self.ring.is_empty() || self.tracker.has_unsent())
            && let Some(mut open) = Some(self.lock()).filter(Open::is_begun)
        {
            open.send(|batch, ticket| self.wire.lock().push((ticket, mem::take(batch))));
        }
        let mark = self.tracker.sent();
        self.poll();
        while !self.tracker.is_complete(mark) {
            loom::thread::yield_now();
            self.poll();
        }
        assert!(self.results[..issued].iter().all(Cell::get));
    }
}

fn record(open: &mut Open<'_, Vec<usize>, usize>, operation: usize) {
    if !open.is_begun() {
        open.begin();
    }
    let (batch, fetches) = open.parts();
    batch.push(operation);
    fetches.push(operation);
}

#[test]
fn two_flushers_are_both_right_while_a_third_thread_issues() {
    let threads = [Channel::issue_under_lock, Channel::flush, Channel::flush];
    explore(2, Channel::new, &threads, Channel::flush);
}

#[test]
fn two_flushers_are_both_right_while_a_third_thread_fills_its_ring() {
    let threads = [Channel::issue_by_ring, Channel::flush, Channel::flush];
    explore(2, Channel::new, &threads, Channel::flush);
}
