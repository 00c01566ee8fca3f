//! Opening a target's gate: checking the epoch, and obtaining the lock or post that was put off.

use super::Window;
use super::target::{Gate, Target};
use super::window::Books;
use crate::path::batch::Signal;
use crate::path::control::Control;
use crate::runtime::wait::Wait;
use crate::sync::epochs::{Access, Grant, Hold};
use crate::{Path, Result};

/// What an operation needs of a gate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// The grant, and no more than reading of mapped memory.
    Read,
    /// The grant.
    Write,
    /// The grant, or a place behind the request for it in this worker's batches.
    Ride(usize),
}

impl Window {
    /// Returns once an operation on `target` may go ahead.
    #[inline(always)]
    pub(crate) fn admit(&self, target: &Target, need: Need) -> Result<()> {
        match (target.gate(), need) {
            (Gate::OPEN | Gate::WRITE, _) | (Gate::READ, Need::Read) => Ok(()),
            (gate, Need::Ride(worker)) if gate == Gate::behind(worker) => Ok(()),
            _ => self.admit_slowly(target, need),
        }
    }

    #[inline(never)]
    fn admit_slowly(&self, target: &Target, need: Need) -> Result<()> {
        let rider = if let Need::Ride(worker) = need { Some(worker) } else { None };
        loop {
            let mut books = self.books()?;
            let grant = books.epochs.admit(target.rank())?;
            match (grant, target.control) {
                (Grant::Wanted, Some(control)) => {
                    drop(books);
                    self.wait_for_post(target, &control)?;
                }
                (Grant::Wanted, None) => {
                    self.ask(&mut books, target, rider.unwrap_or(0));
                    continue;
                }
                (Grant::Asked { worker, .. }, _) if rider == Some(worker) => return Ok(()),
                (Grant::Asked { worker, mark }, _) => {
                    drop(books);
                    let channel = self.channel(target, worker);
                    channel.send();
                    channel.wait(mark)?;
                }
                _ => {
                    self.open_gate(&mut books, target, need);
                    return Ok(());
                }
            }
            // The hold may have been given up meanwhile, and another taken.
            let mut books = self.books()?;
            if let Some(hold) = books.epochs.hold(target.rank()).filter(|hold| hold.grant == grant)
            {
                hold.grant = Grant::Granted;
                self.open_gate(&mut books, target, need);
                return Ok(());
            }
        }
    }

    /// Puts the request for a hold that is only wanted so far in a worker's channel.
    fn ask(&self, books: &mut Books, target: &Target, worker: usize) {
        if let Some(hold) = books.epochs.hold(target.rank()) {
            let mark = self.channel(target, worker).signal(self.request_for(hold));
            hold.grant = Grant::Asked { worker, mark };
            target.set_gate(Gate::behind(worker));
        }
    }

    fn request_for(&self, hold: &Hold) -> Signal {
        hold.lock.map_or(Signal::Start(self.rank()), Signal::Lock)
    }

    pub(super) fn wait_for_post(&self, target: &Target, control: &Control) -> Result<()> {
        let peers = || vec![target.route.rank];
        self.runtime.wait(Wait::new("a post", &peers), || control.is_posted(self.rank())).map(drop)
    }

    #[inline]
    pub(super) fn open_gate(&self, books: &mut Books, target: &Target, need: Need) {
        let all_targets =
            matches!(books.epochs.access, Access::LockAll { .. } | Access::Fence { .. });
        if all_targets && target.gate() == Gate::CLOSED {
            books.opened.push(target.rank());
        }
        target.set_gate(match need {
            _ if !self.goes_inline(target) => Gate::OPEN,
            Need::Read if target.gate() != Gate::WRITE => Gate::READ,
            _ => Gate::WRITE,
        });
    }

    /// The inline path counts nothing, so it costs nothing to be able to.
    #[inline]
    pub(super) fn goes_inline(&self, target: &Target) -> bool {
        target.path == Path::Direct && !self.runtime.stats.is_enabled()
    }

    /// Closes the gates of an epoch on all targets.
    #[inline]
    pub(super) fn close_gates(&self, books: &mut Books) {
        books.opened.drain(..).for_each(|rank| self.targets[rank].set_gate(Gate::CLOSED));
    }
}
