//! Locks on single targets.
//!
//! Where the target's control block is at hand, a lock is taken at once. Elsewhere it is only noted,
//! and requested by the batch of the first operation, so lock, put and unlock take one round trip.

use std::cell::Cell;
use std::sync::Weak;

use super::Window;
use super::gate::Need;
use super::target::{Gate, Target};
use super::window::BooksGuard;
use crate::path::batch::Signal;
use crate::path::control::Control;
use crate::runtime::message::system;
use crate::runtime::wait::Wait;
use crate::sync::epochs::{Access, Entry, Grant};
use crate::sys::fence;
use crate::{LockKind, Result};

thread_local! {
    /// The lock that this thread took last, if it may not have been granted yet.
    static PUT_OFF: Cell<Option<(Weak<Window>, usize)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum How {
    Wait,
    Try,
    Assume,
}

impl Window {
    /// Opens an epoch on `target`. The lock may be requested as late as the first operation, and is
    /// certainly held once a flush of the target, or this thread's next lock, has returned.
    ///
    /// Shared locks on one target are counted. Any other second lock on it is an error.
    #[doc(alias = "MPI_Win_lock")]
    pub fn lock(&self, target: usize, kind: LockKind) -> Result<()> {
        obtain_earlier_lock();
        let target = self.target(target)?;
        if self.lock_solely(None, target, kind) {
            return Ok(());
        }
        self.acquire(self.books()?, target, kind, How::Wait).map(drop)
    }

    /// Takes the lock now if nobody has to be waited for, and says whether it did.
    pub fn try_lock(&self, target: usize, kind: LockKind) -> Result<bool> {
        self.acquire(self.books()?, self.target(target)?, kind, How::Try)
    }

    /// Opens an epoch on `target` without taking the lock.
    ///
    /// # Safety
    ///
    /// Until this process's last lock on `target` has ended, no rank holds or asks for one that
    /// conflicts with this one.
    #[doc(alias = "MPI_MODE_NOCHECK")]
    pub unsafe fn lock_unchecked(&self, target: usize, kind: LockKind) -> Result<()> {
        self.acquire(self.books()?, self.target(target)?, kind, How::Assume).map(drop)
    }

    /// Completes all threads' operations on `target`, and gives up one count of its lock.
    #[doc(alias = "MPI_Win_unlock")]
    pub fn unlock(&self, target: usize) -> Result<()> {
        let target = self.target(target)?;
        if self.unlock_solely(None, target) { Ok(()) } else { self.release(target)?.1 }
    }

    /// Unlocks, and returns the books still locked, with what a dynamic window's target refused.
    #[inline(always)]
    pub(super) fn release(&self, target: &Target) -> Result<(BooksGuard<'_>, Result<()>)> {
        fence_for_unlock();
        let (rank, mut books, mut flushed) = (target.rank(), self.books()?, Ok(()));
        let mut hold = books.epochs.lock_to_leave(rank)?;
        if hold.count > 1 {
            drop(books);
            flushed = self.flush_target(target, false);
            self.forget_put_off(rank);
            books = self.books()?;
            hold = books.epochs.lock_to_leave(rank)?;
            if hold.count > 1 {
                hold.count -= 1;
                return Ok((books, flushed));
            }
        }
        let taken = hold.lock.filter(|_| !matches!(hold.grant, Grant::Assumed | Grant::Wanted));
        target.set_gate(Gate::CLOSED);
        if target.control.is_none() || target.channels.get().is_some() {
            hold.grant = Grant::Changing;
            drop(books);
            self.complete_and_unlock(target, taken)?;
            flushed = flushed.and(self.take_refusals(target.channels()));
            books = self.books()?;
        }
        books.epochs.remove_lock(rank);
        if let (Some(kind), Some(control)) = (taken, &target.control) {
            self.release_directly(target, control, kind);
        }
        Ok((books, flushed))
    }

    /// Completes the channels to `target`, and gives up a lock that was `taken` through them.
    #[inline(never)]
    fn complete_and_unlock(&self, target: &Target, taken: Option<LockKind>) -> Result<()> {
        self.forget_put_off(target.rank());
        if let (Some(kind), None) = (taken, target.control) {
            self.send_behind_all(target, Signal::Unlock(kind))?;
        }
        self.complete_channels(target.channels())
    }

    #[inline(always)]
    pub(super) fn acquire<'w>(
        &'w self,
        mut books: BooksGuard<'w>,
        target: &Target,
        kind: LockKind,
        how: How,
    ) -> Result<bool> {
        let rank = target.rank();
        loop {
            let pending =
                |grant| matches!(grant, Grant::Wanted | Grant::Asked { .. } | Grant::Changing);
            if how == How::Try && books.epochs.hold(rank).is_some_and(|hold| pending(hold.grant)) {
                return Ok(false);
            }
            match books.epochs.enter_lock(rank, kind)? {
                Entry::First => break,
                Entry::Joined => {
                    // Only a lock that waits has obtained the one that this would displace.
                    if how == How::Wait {
                        self.put_off(target);
                    }
                    return Ok(true);
                }
                Entry::Later => drop(books),
            }
            self.wait_while_changing(target)?;
            books = self.books()?;
        }
        let grant = match (how, &target.control) {
            (How::Assume, _) => Grant::Assumed,
            (_, Some(control)) if control.try_lock(kind, target.origin) => Grant::Granted,
            (How::Try, Some(_)) => return Ok(false),
            (How::Wait, None) => Grant::Wanted,
            _ => Grant::Changing,
        };
        books.epochs.add_hold(rank, Some(kind), grant);
        if grant == Grant::Changing {
            drop(books);
            let granted = match &target.control {
                Some(control) => self.queue_directly(target, control, kind).map(|()| true),
                None => self.ask_now(target, Signal::TryLock(kind)),
            }?;
            books = self.books()?;
            match books.epochs.hold(rank).filter(|_| granted) {
                Some(hold) => hold.grant = Grant::Granted,
                None => {
                    books.epochs.remove_lock(rank);
                    return Ok(false);
                }
            }
        }
        match grant {
            Grant::Wanted => self.put_off(target),
            _ => self.open_gate(&mut books, target, Need::Write),
        }
        Ok(true)
    }

    #[cold]
    fn wait_while_changing(&self, target: &Target) -> Result<()> {
        let settled = || {
            self.books
                .lock()
                .epochs
                .hold(target.rank())
                .is_none_or(|hold| hold.grant != Grant::Changing)
        };
        let peers = || vec![target.route.rank];
        self.runtime.wait(Wait::new("a shared lock", &peers).unannounced(), settled).map(drop)
    }

    /// Waits in line for a lock whose control block is at hand.
    #[cold]
    pub(super) fn queue_directly(
        &self,
        target: &Target,
        control: &Control,
        kind: LockKind,
    ) -> Result<()> {
        let ticket = control.lock().request(kind);
        self.runtime.hurry_chores();
        let what = format!("the lock on rank {}'s window", target.route.rank);
        let holder = || control.last_holder().into_iter().collect();
        self.runtime
            .wait(Wait::new(&what, &holder), || control.claim(ticket, target.origin))
            .map(drop)
    }

    #[inline]
    pub(super) fn release_directly(&self, target: &Target, control: &Control, kind: LockKind) {
        if control.lock().release(kind) {
            self.runtime.node.ring_all();
            self.resume_parked(target, control);
        }
    }

    /// Has the target's handler try its parked batches again, now rather than at its next tick.
    pub(super) fn resume_parked(&self, target: &Target, control: &Control) {
        let receiver = self.runtime.pool.receiver();
        match control.is_parked() {
            true if target.rank() == self.rank() => _ = receiver.poll(),
            true => _ = receiver.with_port(|port| port.post(target.route.rank, system::NUDGE, &[])),
            false => {}
        }
    }

    /// Sends a signal that is answered, and waits for that.
    pub(super) fn ask_now(&self, target: &Target, signal: Signal) -> Result<bool> {
        let (channel, mut answer) = (self.channel(target, 0), 0);
        // SAFETY: the wait ends only once the mark is reached or the runtime has ended.
        let mark = unsafe { channel.ask(signal, &raw mut answer) };
        channel.wait(mark).map(|()| answer != 0)
    }

    fn put_off(&self, target: &Target) {
        if target.control.is_none() {
            let _ = PUT_OFF.try_with(|lock| lock.set(Some((self.this.clone(), target.rank()))));
        }
    }

    fn forget_put_off(&self, rank: usize) {
        let is_other =
            |(window, target): &(Weak<Self>, usize)| !window.ptr_eq(&self.this) || *target != rank;
        let _ = PUT_OFF.try_with(|lock| lock.set(lock.take().filter(is_other)));
    }
}

/// An unlock is also a flush. Locking the books, which comes next, is the atomic update.
#[inline(always)]
pub(super) fn fence_for_unlock() {
    fence::beside_update();
}

/// Waits for the lock that this thread took last, on any window. Locks are thus granted in the
/// order taken, and a program that orders its locks cannot deadlock.
#[inline(always)]
pub(super) fn obtain_earlier_lock() {
    if let Ok(Some((window, rank))) = PUT_OFF.try_with(Cell::take) {
        obtain(window, rank);
    }
}

#[inline(never)]
fn obtain(window: Weak<Window>, rank: usize) {
    if let Some(window) = window.upgrade()
        && window.books.lock().epochs.access == Access::Locks
    {
        // Its epoch, or its whole world, may have ended since, which is no error of this call's.
        let _ = window.admit(&window.targets[rank], Need::Read);
    }
}
