//! The commonest lock: the only one that the process has on the window, free, and on this node.
//!
//! It is noted in one field of the books. Whoever else opens them enters it in full first, and from
//! then on it is a lock like any other.

use std::sync::atomic::Ordering::Release;

use super::Window;
use super::passive::fence_for_unlock;
use super::target::{Gate, Target};
use super::window::{Books, Summary};
use crate::LockKind;
use crate::sync::epochs::{Access, Grant};

#[derive(Clone, Copy)]
pub(super) struct Sole {
    /// The thread that it belongs to, unless it is a raw lock.
    thread: Option<usize>,
    rank: usize,
    kind: LockKind,
}

impl Books {
    #[inline]
    pub(super) fn enter_sole_lock(&mut self) {
        if let Some(Sole { thread, rank, kind }) = self.sole.take() {
            self.epochs.add_hold(rank, Some(kind), Grant::Granted);
            if let Some(thread) = thread {
                self.turns.enter((thread, rank), kind);
            }
        }
    }
}

impl Window {
    /// Takes the lock if it can be a sole one, and otherwise changes nothing.
    #[inline(always)]
    pub(super) fn lock_solely(
        &self,
        thread: Option<usize>,
        target: &Target,
        kind: LockKind,
    ) -> bool {
        let Some(control) = &target.control else { return false };
        let mut books = self.books.lock();
        let is_idle =
            books.sole.is_none() && books.epochs.access == Access::Closed && books.turns.is_empty();
        let locked = is_idle && !self.runtime.is_decided() && control.try_lock(kind, target.origin);
        if locked {
            books.sole = Some(Sole { thread, rank: target.rank(), kind });
            target.set_gate(if self.goes_inline(target) { Gate::WRITE } else { Gate::OPEN });
            self.summary.store(Summary::SomeTargets as u8, Release);
        }
        locked
    }

    /// Gives up the lock if it is a sole one with no channel to flush, and otherwise changes nothing.
    #[inline(always)]
    pub(super) fn unlock_solely(&self, thread: Option<usize>, target: &Target) -> bool {
        let (Some(control), None) = (&target.control, target.channels.get()) else { return false };
        fence_for_unlock();
        let mut books = self.books.lock();
        let is_this = |sole: &mut Sole| (sole.thread, sole.rank) == (thread, target.rank());
        let Some(sole) = books.sole.take_if(|it| is_this(it) && !self.runtime.is_decided()) else {
            return false;
        };
        target.set_gate(Gate::CLOSED);
        self.summary.store(Summary::Closed as u8, Release);
        self.release_directly(target, control, sole.kind);
        true
    }
}
