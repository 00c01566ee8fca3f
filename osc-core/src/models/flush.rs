//! A flush returns only once the operations that happened before it, on any thread, are complete.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::Cell;

use super::explore;
use crate::path::ledger::{Ledger, Open};
use crate::shim::{AtomicU64, Mutex};

/// A channel whose operations are numbers, each of which fetches a `true` into `results`.
struct Channel {
    ledger: Ledger<Vec<usize>, usize>,
    /// The batches in flight, each with its ticket.
    wire: Mutex<Vec<(u32, Vec<usize>)>>,
    results: [Cell<bool>; 2],
    /// How many operations the program knows to have been issued.
    issued: AtomicU64,
}

impl Channel {
    fn new() -> Self {
        let (wire, results, issued) = Default::default();
        Self { ledger: Ledger::new(Vec::new()), wire, results, issued }
    }

    fn issue_all(&self) {
        for operation in 0..self.results.len() {
            let mut open = self.ledger.lock();
            if !open.is_begun() {
                open.begin();
            }
            let (batch, fetches) = open.parts();
            batch.push(operation);
            fetches.push(operation);
            drop(open);
            self.issued.store(operation as u64 + 1, Release);
        }
    }

    fn transmit(&self, open: &mut Open<'_, Vec<usize>, usize>) {
        assert!(open.is_begun());
        open.send(|batch, ticket| self.wire.lock().push((ticket, mem::take(batch))));
    }

    /// Acknowledges the newest batch in flight, since replies may overtake each other.
    fn poll(&self) {
        let Some((ticket, batch)) = self.wire.lock().pop() else { return };
        let finish = |fetches: &[usize]| {
            fetches.iter().for_each(|&operation| self.results[operation].set(true));
            (fetches == batch).then_some(())
        };
        self.ledger.acknowledge(ticket, finish).expect("a reply fits its batch");
    }

    fn flush(&self) {
        let issued = self.issued.load(Acquire) as usize;
        self.ledger.ensure_sent(self.ledger.begun(), |open| self.transmit(open));
        let mark = self.ledger.sent();
        self.poll();
        while !self.ledger.is_complete(mark) {
            loom::thread::yield_now();
            self.poll();
        }
        assert!(self.results[..issued].iter().all(Cell::get));
    }
}

#[test]
fn two_flushers_are_both_right_while_a_third_thread_issues() {
    let threads = [Channel::issue_all, Channel::flush, Channel::flush];
    explore(2, Channel::new, &threads, Channel::flush);
}
