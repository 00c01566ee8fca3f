//! Locks that belong to a thread, as the typed window's do: a thread whose lock conflicts with
//! another thread's waits its turn, where a raw lock would be an error.

use super::Window;
use super::passive::{How, obtain_earlier_lock};
use super::target::{Gate, Target};
use super::window::BooksGuard;
use crate::path::batch::Signal;
use crate::runtime::wait::Wait;
use crate::sync::turns::Claimant;
use crate::{LockKind, Result};

/// The calling thread, by an address that no other live thread has, and `target`.
#[inline]
fn claimant(target: &Target) -> Claimant {
    thread_local!(static ANCHOR: u8 = const { 0 });
    (ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr()), target.rank())
}

impl Window {
    /// Locks `target` for the calling thread. Only [`How::Try`] can return false.
    #[inline(always)]
    pub(crate) fn lock_in_turn(&self, target: &Target, kind: LockKind, how: How) -> Result<bool> {
        if how != How::Try {
            obtain_earlier_lock();
        }
        if how != How::Assume && self.lock_solely(Some(claimant(target).0), target, kind) {
            return Ok(true);
        }
        self.lock_among_others(target, kind, how)
    }

    #[inline(never)]
    fn lock_among_others(&self, target: &Target, kind: LockKind, how: How) -> Result<bool> {
        let claimant = claimant(target);
        let mut books = self.books()?;
        if kind == LockKind::Shared && how == How::Wait && books.turns.is_time_to_ask(claimant) {
            drop(books);
            books = self.join_without_starving(target, claimant)?;
        } else if !books.turns.join(claimant, kind)? {
            if how == How::Try {
                books.turns.leave(claimant);
                return Ok(false);
            }
            drop(books);
            books = self.wait_for_turn(claimant)?;
        }
        let locked = self.acquire(books, target, kind, how);
        if !matches!(locked, Ok(true)) {
            self.leave_turn(self.books()?, claimant);
        }
        locked
    }

    /// Ends a [`lock_in_turn`](Self::lock_in_turn) of the calling thread's.
    #[inline(always)]
    pub(crate) fn unlock_in_turn(&self, target: &Target) -> Result<()> {
        if self.unlock_solely(Some(claimant(target).0), target) {
            return Ok(());
        }
        self.unlock_among_others(target)
    }

    #[inline(never)]
    fn unlock_among_others(&self, target: &Target) -> Result<()> {
        let (books, flushed) = self.release(target)?;
        self.leave_turn(books, claimant(target));
        flushed
    }

    #[inline]
    fn leave_turn(&self, mut books: BooksGuard<'_>, claimant: Claimant) {
        if books.turns.leave(claimant) {
            drop(books);
            self.runtime.node.own().bell.ring();
        }
    }

    #[cold]
    fn wait_for_turn(&self, claimant: Claimant) -> Result<BooksGuard<'_>> {
        let wait = Wait::new("a lock that another of its threads holds", &Vec::new);
        self.runtime.wait(wait, || self.books.lock().turns.has_turn(claimant))?;
        self.books()
    }

    /// Waits for a turn to share the lock. If another rank's writer wants it, the turn comes only
    /// after the other threads have left, so that the process lets go and gets in line again.
    #[cold]
    fn join_without_starving(&self, target: &Target, claimant: Claimant) -> Result<BooksGuard<'_>> {
        let writer_waits = match &target.control {
            Some(control) => control.lock().has_writer(),
            None => target.gate() != Gate::CLOSED && self.ask_now(target, Signal::HasWriter)?,
        };
        let kind = if writer_waits { LockKind::Exclusive } else { LockKind::Shared };
        self.books()?.turns.join(claimant, kind)?;
        let mut books = self.wait_for_turn(claimant)?;
        books.turns.change(claimant, LockKind::Shared);
        self.runtime.node.own().bell.ring();
        Ok(books)
    }
}
