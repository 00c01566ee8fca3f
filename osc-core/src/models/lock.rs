//! Writers exclude everyone, all get their turn, every sleeper is woken, and the lock ends up free.

use loom::cell::Cell;

use super::{explore, wait_for};
use crate::LockKind::{self, Exclusive, Shared};
use crate::memory::ticket::{LockWords, TicketLock};
use crate::runtime::doorbell::Doorbell;
use crate::sys::fence;

#[derive(Default)]
struct Guarded {
    words: LockWords,
    writes: Cell<u32>,
    doorbell: Doorbell,
}

impl Guarded {
    fn lock(&self) -> TicketLock<'_> {
        TicketLock::new(&self.words, false)
    }

    fn wait_and_use(&self, kind: LockKind) {
        let ticket = self.lock().request(kind);
        let is_granted = || self.lock().is_granted(ticket);
        while !is_granted() {
            wait_for(&self.doorbell, || {
                (self.lock().is_being_released() || is_granted()).then_some(())
            });
            while self.lock().is_being_released() && !is_granted() {
                loom::thread::yield_now();
            }
        }
        self.use_and_release(kind);
    }

    /// The fast path of an exclusive lock.
    fn write_and_announce(&self) {
        if self.lock().try_acquire(Exclusive) {
            self.writes.set(self.writes.get() + 1);
            self.lock().announce_release();
            fence::beside_update();
            if self.lock().release_announced() {
                self.doorbell.ring();
            }
        }
    }

    fn try_to_use(&self, kind: LockKind) {
        if self.lock().try_acquire(kind) {
            self.use_and_release(kind);
        }
    }

    fn use_and_release(&self, kind: LockKind) {
        let writes = self.writes.get();
        if kind == Exclusive {
            self.writes.set(writes + 1);
        }
        if self.lock().release(kind) {
            self.doorbell.ring();
        }
    }

    fn is_free(&self) {
        assert!(!self.lock().has_writer() && self.lock().try_acquire(Exclusive));
    }
}

const WRITER: fn(&Guarded) = |it| it.wait_and_use(Exclusive);
const FAST: fn(&Guarded) = Guarded::write_and_announce;
const READER: fn(&Guarded) = |it| it.wait_and_use(Shared);

#[test]
fn a_release_wakes_a_thread_that_asks_at_that_very_moment() {
    for pair in
        [[WRITER, WRITER], [WRITER, READER], [READER, WRITER], [FAST, WRITER], [FAST, READER]]
    {
        explore(4, Guarded::default, &pair, Guarded::is_free);
    }
}

#[test]
fn a_writer_excludes_readers_and_other_writers() {
    explore(2, Guarded::default, &[WRITER, READER, READER], Guarded::is_free);
    explore(2, Guarded::default, &[WRITER, WRITER, READER], |it| {
        it.is_free();
        assert_eq!(it.writes.get(), 2);
    });
}

#[test]
fn a_try_lock_excludes_as_a_lock_does_and_leaves_no_trace_if_it_fails() {
    let (writer, reader): (fn(&Guarded), fn(&Guarded)) =
        (|it| it.try_to_use(Exclusive), |it| it.try_to_use(Shared));
    explore(2, Guarded::default, &[WRITER, writer, reader], Guarded::is_free);
    explore(2, Guarded::default, &[READER, writer, reader], Guarded::is_free);
}

#[test]
fn requests_are_granted_in_the_order_made() {
    loom::model(|| {
        let words = LockWords::default();
        let (lock, kinds) =
            (TicketLock::new(&words, false), [Shared, Shared, Exclusive, Shared, Exclusive]);
        let tickets = kinds.map(|kind| lock.request(kind));
        assert!(!lock.try_acquire(Shared));
        for (left, holders) in [2, 1, 1, 1, 1].into_iter().enumerate() {
            for (place, &ticket) in tickets[left..].iter().enumerate() {
                assert_eq!(lock.is_granted(ticket), place < holders);
            }
            assert_eq!(lock.release(kinds[left]), left < 4);
        }
    });
}
