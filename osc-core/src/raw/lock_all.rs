//! Shared locks on all targets.
//!
//! All are tried at once, which is one round trip unless a writer is in the way. If one is, the
//! locks above its rank are given back before waiting for it. Waiting only ever happens in rank
//! order, so this cannot deadlock with other ranks doing the same, and it waits in line, so it
//! cannot starve.

use super::Window;
use super::passive::obtain_earlier_lock;
use super::target::Target;
use crate::LockKind::Shared;
use crate::Result;
use crate::path::batch::Signal;
use crate::sync::epochs::Access;

impl Window {
    /// Takes a shared lock on every rank. All are held on return.
    #[doc(alias = "MPI_Win_lock_all")]
    pub fn lock_all(&self) -> Result<()> {
        self.begin_lock_all(Access::Changing)?;
        obtain_earlier_lock();
        let mut rest = &self.targets[..];
        while !rest.is_empty() {
            let taken = self.try_all(rest)?;
            let Some(blocked) = taken.iter().position(|&taken| taken == 0) else { break };
            let above = rest.iter().zip(taken).skip(blocked);
            self.release_all(above.filter(|(_, taken)| *taken != 0).map(|(target, _)| target))?;
            self.queue_for(&rest[blocked])?;
            rest = &rest[blocked + 1..];
        }
        self.books()?.epochs.access = Access::LockAll { checked: true };
        Ok(())
    }

    /// Opens an epoch on every rank without taking the locks, or communicating at all.
    ///
    /// # Safety
    ///
    /// Until the unlock, no rank holds or asks for an exclusive lock on this window.
    #[doc(alias = "MPI_MODE_NOCHECK")]
    pub unsafe fn lock_all_unchecked(&self) -> Result<()> {
        self.begin_lock_all(Access::LockAll { checked: false })
    }

    /// Completes all threads' operations and gives up the locks.
    #[doc(alias = "MPI_Win_unlock_all")]
    pub fn unlock_all(&self) -> Result<()> {
        let mut books = self.books()?;
        let access = books.epochs.access;
        books.epochs.check_open(
            matches!(access, Access::LockAll { .. }),
            "unlock_all",
            "lock_all",
        )?;
        books.epochs.access = Access::Changing;
        self.close_gates(&mut books);
        drop(books);
        self.complete_all()?;
        if access == (Access::LockAll { checked: true }) {
            self.release_all(self.targets.iter())?;
        }
        self.books()?.epochs.access = Access::Closed;
        self.take_refusals(self.all_channels())
    }

    fn begin_lock_all(&self, access: Access) -> Result<()> {
        let mut books = self.books()?;
        books.epochs.check_closed("lock_all")?;
        books.epochs.access = access;
        Ok(())
    }

    /// Tries all these locks at once, and returns a non-zero byte for each that it took.
    fn try_all(&self, targets: &[Target]) -> Result<Vec<u8>> {
        let mut taken = vec![0; targets.len()];
        for (target, taken) in targets.iter().zip(&mut taken) {
            match &target.control {
                Some(control) => *taken = control.try_lock(Shared, target.origin).into(),
                // SAFETY: `complete_all` ends only once this is answered or the runtime has ended.
                None => _ = unsafe { self.channel(target, 0).ask(Signal::TryLock(Shared), taken) },
            }
        }
        self.complete_all().map(|()| taken)
    }

    fn queue_for(&self, target: &Target) -> Result<()> {
        if let Some(control) = &target.control {
            return self.queue_directly(target, control, Shared);
        }
        self.channel(target, 0).signal(Signal::Lock(Shared));
        self.channel(target, 0).complete()
    }

    /// Gives up the locks on targets where no operation is outstanding.
    fn release_all<'a>(&self, targets: impl Iterator<Item = &'a Target>) -> Result<()> {
        for target in targets {
            match &target.control {
                Some(control) => self.release_directly(target, control, Shared),
                None => _ = self.channel(target, 0).signal(Signal::Unlock(Shared)),
            }
        }
        self.complete_all()
    }
}
