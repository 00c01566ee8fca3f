//! How the threads of one process take turns at a target's lock, which is the process's as a whole.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Window;
use crate::error::ensure;
use crate::path::ticket::TicketLock;
use crate::raw::target::Target;
use crate::runtime::wait::Wait;
use crate::{LockKind, Result, raw};

/// Where the threads of this process queue for each target's lock, before the process does.
pub(super) struct Turnstiles {
    /// Tells this window from all others of the process.
    id: u64,
    by_target: Box<[Turnstile]>,
}

#[derive(Default)]
struct Turnstile {
    lock: TicketLock,
    /// Counts the shared locks taken.
    shares: AtomicU32,
}

impl Turnstiles {
    pub fn new(targets: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Relaxed),
            by_target: (0..targets).map(|_| Turnstile::default()).collect(),
        }
    }
}

thread_local! {
    /// The window, target and kind of each lock that this thread has.
    static HELD: RefCell<Vec<(u64, usize, LockKind)>> = const { RefCell::new(Vec::new()) };
}

/// A thread's way through a turnstile, which it leaves when dropped.
pub(super) struct Passage<'w> {
    pub raw: &'w raw::Window,
    turnstiles: &'w Turnstiles,
    pub target: usize,
    kind: LockKind,
    /// It is noted in its thread's `HELD`, so it stays on that thread.
    not_send: PhantomData<MutexGuard<'w, ()>>,
}

impl<'w> Passage<'w> {
    /// Passes the turnstile of `target`, unless that means waiting and `wait` is false.
    #[inline]
    pub fn enter<T>(
        window: &'w Window<T>,
        target: &Target,
        kind: LockKind,
        wait: bool,
    ) -> Result<Option<Self>> {
        let (raw, turnstiles, rank) = (&*window.raw, &window.turnstiles, target.rank());
        let turnstile = &turnstiles.by_target[rank];
        match Self::held(turnstiles.id, rank) {
            // It is through already. To queue again would be to wait, behind a writer, for itself.
            Some(held) => ensure!(
                held == LockKind::Shared && kind == held,
                Sync,
                "this thread already has a lock on rank {rank}, and one of the two is exclusive"
            ),
            None if !wait && !turnstile.lock.try_acquire(kind) => return Ok(None),
            None if !wait => {}
            None => {
                if kind == LockKind::Shared && turnstile.should_drain(raw, target)? {
                    turnstile.queue(raw, LockKind::Exclusive)?;
                    turnstile.leave(raw, LockKind::Exclusive);
                }
                turnstile.queue(raw, kind)?;
            }
        }
        let _ = HELD.try_with(|held| held.borrow_mut().push((turnstiles.id, rank, kind)));
        Ok(Some(Self { raw, turnstiles, target: rank, kind, not_send: PhantomData }))
    }

    #[inline]
    fn held(window: u64, target: usize) -> Option<LockKind> {
        let find = |held: &RefCell<Vec<_>>| {
            held.borrow().iter().find(|&&(id, rank, _)| (id, rank) == (window, target)).copied()
        };
        HELD.try_with(find).ok()?.map(|(.., kind)| kind)
    }
}

impl Drop for Passage<'_> {
    #[inline]
    fn drop(&mut self) {
        let entry = (self.turnstiles.id, self.target, self.kind);
        let _ = HELD.try_with(|held| {
            let mut held = held.borrow_mut();
            held.iter().rposition(|&other| other == entry).map(|at| held.swap_remove(at))
        });
        if Self::held(entry.0, entry.1).is_none() {
            self.turnstiles.by_target[self.target].leave(self.raw, self.kind);
        }
    }
}

impl Turnstile {
    #[inline]
    fn queue(&self, raw: &raw::Window, kind: LockKind) -> Result<()> {
        let ticket = self.lock.request(kind);
        let wait = Wait::new("a lock that another of its threads holds", &Vec::new);
        raw.runtime.wait(wait, || self.lock.is_granted(ticket)).map(drop)
    }

    #[inline]
    fn leave(&self, raw: &raw::Window, kind: LockKind) {
        if self.lock.release(kind) {
            raw.runtime.node.own().ring();
        }
    }

    /// Whether this process should let go of its shared lock before sharing it further. Threads
    /// whose locks overlap would otherwise keep another rank's writer out for ever. Finding out can
    /// take a round trip, so it is done only now and then.
    fn should_drain(&self, raw: &raw::Window, target: &Target) -> Result<bool> {
        Ok(self.shares.fetch_add(1, Relaxed) % 8 == 7 && raw.keeps_writer_waiting(target)?)
    }
}
