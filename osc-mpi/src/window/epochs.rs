//! Opening, flushing and closing epochs. The engine makes most checks; here are those MPI adds.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use osc_core::raw::{self, Assertions};
use osc_core::{ErrorKind, LockKind, Path};
use smallvec::SmallVec;

use super::Window;
use crate::engine::{self, poke_host_sometimes};
use crate::error::{Result, ensure, error};
use crate::host::{Group, sys};
use crate::settings;

/// The passive-target epochs that are open.
pub struct Locks {
    /// How many, counting a `lock_all` as one.
    open: AtomicUsize,
    /// Which targets have one of their own. The engine would count a second shared lock.
    held: Box<[AtomicBool]>,
    /// Whether every operation is done with its buffers when its call returns.
    is_all_direct: bool,
}

impl Locks {
    pub fn new(raw: &raw::Window, has_word_atomics: bool) -> Self {
        let is_direct = |rank| matches!(raw.path(rank), Ok(Path::Direct));
        let is_all_direct = !has_word_atomics && (0..raw.size()).all(is_direct);
        Self {
            open: 0.into(),
            held: (0..raw.size()).map(|_| false.into()).collect(),
            is_all_direct,
        }
    }
}

fn check_assertions(given: c_int, allowed: c_int) -> Result<()> {
    ensure!(given & !allowed == 0, ERR_ASSERT, "this call does not take the assertion {given:#x}");
    Ok(())
}

/// Whether a call that ends an epoch did. It may have, and yet report an operation's error.
fn has_ended(outcome: &osc_core::Result<()>) -> bool {
    !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Sync)
}

impl Window {
    pub fn fence(&self, assertions: c_int) -> Result<()> {
        const FLAGS: [(c_int, Assertions); 4] = [
            (sys::MODE_NOPRECEDE, Assertions::NO_PRECEDE),
            (sys::MODE_NOSUCCEED, Assertions::NO_SUCCEED),
            (sys::MODE_NOSTORE, Assertions::NO_STORE),
            (sys::MODE_NOPUT, Assertions::NO_PUT),
        ];
        check_assertions(assertions, FLAGS.iter().fold(0, |all, flag| all | flag.0))?;
        let given = FLAGS.iter().filter(|flag| assertions & flag.0 != 0).map(|flag| flag.1);
        Ok(self.raw.fence(given.collect())?)
    }

    pub fn post(&self, origins: Group, assertions: c_int) -> Result<()> {
        check_assertions(assertions, sys::MODE_NOCHECK | sys::MODE_NOSTORE | sys::MODE_NOPUT)?;
        Ok(self.raw.post(&self.ranks_of(origins)?)?)
    }

    pub fn start(&self, targets: Group, assertions: c_int) -> Result<()> {
        check_assertions(assertions, sys::MODE_NOCHECK)?;
        let targets = self.ranks_of(targets)?;
        self.raw.start(&targets)?;
        targets.iter().try_for_each(|&target| self.admit_loads_and_stores(target))
    }

    pub fn lock(&self, kind: c_int, rank: c_int, assertions: c_int) -> Result<()> {
        let kind = match kind {
            sys::LOCK_SHARED => LockKind::Shared,
            sys::LOCK_EXCLUSIVE => LockKind::Exclusive,
            _ => return Err(error!(ERR_LOCKTYPE, "{kind} is not a type of lock")),
        };
        check_assertions(assertions, sys::MODE_NOCHECK)?;
        if rank == sys::PROC_NULL {
            return Ok(());
        }
        let target = self.rank(rank)?;
        let held = &self.locks.held[target];
        ensure!(!held.load(Relaxed), ERR_RMA_SYNC, "this process has locked rank {rank} already");
        match assertions {
            0 => self.raw.lock(target, kind),
            // SAFETY: the program has asserted that no lock conflicts.
            _ => unsafe { self.raw.lock_unchecked(target, kind) },
        }?;
        held.store(true, Relaxed);
        self.locks.open.fetch_add(1, Relaxed);
        if settings::has_eager_locks() {
            Ok(self.raw.flush(target)?)
        } else {
            self.admit_loads_and_stores(target)
        }
    }

    pub fn unlock(&self, rank: c_int) -> Result<()> {
        if rank == sys::PROC_NULL {
            return Ok(());
        }
        let target = self.rank(rank)?;
        let outcome = self.raw.unlock(target);
        if has_ended(&outcome) {
            self.locks.held[target].store(false, Relaxed);
            self.locks.open.fetch_sub(1, Relaxed);
        }
        poke_host_sometimes();
        Ok(outcome?)
    }

    pub fn lock_all(&self, assertions: c_int) -> Result<()> {
        check_assertions(assertions, sys::MODE_NOCHECK)?;
        match assertions {
            0 => self.raw.lock_all(),
            // SAFETY: the program has asserted that no lock conflicts.
            _ => unsafe { self.raw.lock_all_unchecked() },
        }?;
        self.locks.open.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn unlock_all(&self) -> Result<()> {
        let outcome = self.raw.unlock_all();
        if has_ended(&outcome) {
            self.locks.open.fetch_sub(1, Relaxed);
        }
        poke_host_sometimes();
        Ok(outcome?)
    }

    /// One of the two flushes of one target.
    #[inline(always)]
    pub fn flush(
        &self,
        rank: c_int,
        how: impl FnOnce(&raw::Window, usize) -> osc_core::Result<()>,
    ) -> Result<()> {
        if rank == sys::PROC_NULL {
            return Ok(());
        }
        let target = self.rank(rank)?;
        self.flush_all(|raw| how(raw, target))
    }

    /// Any of the flushes.
    #[inline(always)]
    pub fn flush_all(&self, how: impl FnOnce(&raw::Window) -> osc_core::Result<()>) -> Result<()> {
        let locked = self.locks.open.load(Relaxed) != 0;
        ensure!(locked, ERR_RMA_SYNC, "a flush needs a lock or a lock_all before it");
        how(&self.raw)?;
        poke_host_sometimes();
        Ok(())
    }

    /// ARMCI-MPI calls this on all its windows in turn, so the engine's state is seldom in the cache.
    /// Leaving that alone takes a fifth off NWChem's time in one-sided calls.
    #[inline(always)]
    pub fn flush_local_all(&self) -> Result<()> {
        let is_idle = self.locks.is_all_direct && self.locks.open.load(Relaxed) != 0;
        if is_idle && engine::skip_poke() {
            Ok(())
        } else {
            self.flush_all(raw::Window::flush_local_all)
        }
    }

    pub fn sync(&self) -> Result<()> {
        poke_host_sometimes();
        Ok(self.raw.sync()?)
    }

    /// Ends whatever the program has left open at `MPI_Finalize`.
    pub fn abandon_epochs(&self) -> Result<()> {
        Ok(self.raw.abandon_epochs()?)
    }

    /// The engine may put off waiting for a lock or a post until the first operation. In a shared
    /// window the program may load and store instead, so there the wait is now.
    fn admit_loads_and_stores(&self, target: usize) -> Result<()> {
        if self.is_shared() {
            self.raw.flush(target)?;
        }
        Ok(())
    }

    fn ranks_of(&self, group: Group) -> Result<SmallVec<[usize; 8]>> {
        let ranks = group.ranks_in(*self.group)?;
        ranks.ok_or_else(|| error!(ERR_GROUP, "the group has a process that the window's lacks"))
    }
}
