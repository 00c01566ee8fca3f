//! Active-target epochs: fence, and post, start, complete and wait.
//!
//! A post sets one word per origin in the target's own control block and sends nothing. An origin
//! that cannot read that word has its first batch wait for it at the target, as for a lock.

use std::mem;

use super::Window;
use super::target::{Gate, Target};
use super::window::BooksGuard;
use crate::Result;
use crate::path::batch::Signal;
use crate::runtime::wait::Wait;
use crate::sync::collective::{Call, Kind};
use crate::sync::epochs::{Access, Grant};
use crate::sys::fence;

bitflags::bitflags! {
    /// What the caller of a [`fence`](Window::fence) promises. The last two change nothing here.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Assertions: u32 {
        /// The fence completes no operation of this rank's. It is an error if there has been one.
        #[doc(alias = "MPI_MODE_NOPRECEDE")]
        const NO_PRECEDE = 1;
        /// The fence opens no epoch, so an operation after it is an error.
        #[doc(alias = "MPI_MODE_NOSUCCEED")]
        const NO_SUCCEED = 2;
        /// This rank has not stored to its memory since the last fence.
        #[doc(alias = "MPI_MODE_NOSTORE")]
        const NO_STORE = 4;
        /// No rank will write this one's memory before the next fence.
        #[doc(alias = "MPI_MODE_NOPUT")]
        const NO_PUT = 8;
    }
}

impl Window {
    /// Completes all ranks' operations since the last fence, and lets the next ones begin. It is a
    /// collective of the window's group. If no operation follows, any other epoch may.
    #[doc(alias = "MPI_Win_fence")]
    pub fn fence(&self, assertions: Assertions) -> Result<()> {
        let mut books = self.settled_books()?;
        books.epochs.check_only_fence("fence")?;
        let before = books.epochs.access;
        if assertions.contains(Assertions::NO_PRECEDE) && before == (Access::Fence { used: true }) {
            return Err(books.epochs.forbid("a fence that no operation may precede"));
        }
        let last = assertions.contains(Assertions::NO_SUCCEED);
        // A rank that leaves the epoch may hand its memory to safe code, so none may stay in it.
        let kind = if last && books.epochs.is_strict() { Kind::LastFence } else { Kind::Fence };
        books.epochs.access = Access::Changing;
        self.close_gates(&mut books);
        drop(books);
        let met = self.meet_at_fence(kind);
        self.books()?.epochs.access = match met {
            Ok(()) if last => Access::Closed,
            Ok(()) => Access::Fence { used: false },
            Err(_) => before,
        };
        met.and_then(|()| self.take_refusals(self.all_channels()))
    }

    /// A fence between two phases of an epoch that the caller knows to be open and to stay so.
    #[inline]
    pub(crate) fn next_phase(&self) -> Result<()> {
        self.meet_at_fence(Kind::Fence)?;
        self.take_refusals(self.all_channels())
    }

    /// Notes whether a typed guard of the fence epoch is alive. There can be only one.
    pub(crate) fn guard_fence(&self, guarded: bool) -> Result<()> {
        let mut books = self.books()?;
        let was_guarded = mem::replace(&mut books.fence_guarded, guarded);
        if guarded && was_guarded {
            Err(books.epochs.forbid("a second fence guard"))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn meet_at_fence(&self, kind: Kind) -> Result<()> {
        let which = if let Kind::LastFence = kind { "the last" } else { "a" };
        let describe = || format!("{which} fence of window {}", self.number);
        let call = Call::new(kind, self.number, &describe);
        let next = self.targets.get(self.rank() + 1).unwrap_or(&self.targets[0]);
        if next.control.is_some() || !next.channels().any(|channel| channel.has_batches()) {
            self.complete_all()?;
            return self.team.barrier(&call);
        }
        let others = self.used_targets().filter(|target| target.rank() != next.rank());
        self.complete_channels(others.flat_map(Target::channels))?;
        self.team.barrier(&call.carried_by(&|arrival| {
            self.send_behind_all(next, Signal::Arrive(arrival))?;
            self.complete_channels(next.channels())
        }))
    }

    /// Lets `origins` reach this rank's memory, until each has completed. It does not wait.
    #[doc(alias = "MPI_Win_post")]
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        self.team.check_ranks(origins)?;
        let mut books = self.settled_books()?;
        books.epochs.check_unexposed("post")?;
        if let Access::Fence { .. } | Access::Changing | Access::Freed = books.epochs.access {
            books.epochs.check_closed("post")?;
            books.epochs.access = Access::Closed;
        }
        books.epochs.exposed = true;
        books.epochs.origins.clear();
        books.epochs.origins.extend(origins);
        origins.iter().for_each(|&origin| self.own_control().set_posted(origin, true));
        drop(books);
        fence::full();
        let mates =
            origins.iter().filter_map(|&origin| self.runtime.node.mate(self.team.members[origin]));
        mates.for_each(|mate| mate.presence().bell.ring_after_fence());
        self.resume_parked(&self.targets[self.rank()], self.own_control());
        Ok(())
    }

    /// Opens an epoch on `targets`. It does not wait: each one's operations wait for its post.
    #[doc(alias = "MPI_Win_start")]
    pub fn start(&self, targets: &[usize]) -> Result<()> {
        self.team.check_ranks(targets)?;
        let mut books = self.books()?;
        books.epochs.check_closed("start")?;
        books.epochs.access = Access::Started;
        targets.iter().for_each(|&target| books.epochs.add_hold(target, None, Grant::Wanted));
        Ok(())
    }

    /// Completes all threads' operations on the started targets, and tells each of them so.
    #[doc(alias = "MPI_Win_complete")]
    pub fn complete(&self) -> Result<()> {
        let mut books = self.books()?;
        books.epochs.check_open(books.epochs.access == Access::Started, "complete", "start")?;
        books.epochs.access = Access::Changing;
        let holds: smallvec::SmallVec<[_; 8]> =
            std::iter::from_fn(|| books.epochs.pop_hold()).collect();
        holds.iter().for_each(|&(rank, _)| self.targets[rank].set_gate(Gate::CLOSED));
        drop(books);

        // Messages first, so that they travel while this rank waits for the targets on its node.
        for &(rank, hold) in holds.iter().filter(|(rank, _)| self.targets[*rank].control.is_none())
        {
            if hold.grant == Grant::Wanted {
                self.channel(&self.targets[rank], 0).signal(Signal::Start(self.rank()));
            }
            self.send_behind_all(&self.targets[rank], Signal::Complete(self.rank()))?;
        }
        for target in holds.iter().map(|&(rank, _)| &self.targets[rank]) {
            let Some(control) = &target.control else { continue };
            self.wait_for_post(target, control)?;
            if target.channels.get().is_some() {
                self.complete_channels(target.channels())?;
            }
            control.set_posted(self.rank(), false);
            self.ring(target);
        }
        self.complete_all()?;
        self.books()?.epochs.access = Access::Closed;
        self.take_refusals(self.all_channels())
    }

    /// Waits until every origin of the post has completed.
    #[doc(alias = "MPI_Win_wait")]
    pub fn wait(&self) -> Result<()> {
        let books = self.books()?;
        books.epochs.check_open(books.epochs.exposed, "wait", "post")?;
        let origins = smallvec::SmallVec::<[_; 8]>::from_slice(&books.epochs.origins);
        drop(books);
        self.runtime.hurry_chores();
        let pending = || origins.iter().filter(|&&origin| self.own_control().is_posted(origin));
        let peers = || pending().map(|&origin| self.team.members[origin]).collect();
        self.runtime.wait(Wait::new("a complete", &peers), || pending().next().is_none())?;
        self.books()?.epochs.exposed = false;
        Ok(())
    }

    /// Does what [`wait`](Self::wait) does if that would not wait, and says whether it did.
    #[doc(alias = "MPI_Win_test")]
    pub fn test(&self) -> Result<bool> {
        self.runtime.glance(None)?;
        let mut books = self.books()?;
        books.epochs.check_open(books.epochs.exposed, "test", "post")?;
        Ok(self.end_exposure_if_complete(&mut books))
    }

    /// Lets the exposure epoch end by itself, once its origins have completed.
    pub(crate) fn abandon_exposure(&self) {
        self.books.lock().exposure_abandoned = true;
    }

    /// [`books`](Self::books), for a call that an abandoned exposure epoch should not hold up.
    #[inline]
    pub(super) fn settled_books(&self) -> Result<BooksGuard<'_>> {
        let mut books = self.books()?;
        if books.exposure_abandoned && self.end_exposure_if_complete(&mut books) {
            books.exposure_abandoned = false;
        }
        Ok(books)
    }

    /// Checks that no epoch of either kind is open.
    pub(crate) fn check_no_epoch(&self, call: &str) -> Result<()> {
        let books = self.settled_books()?;
        books.epochs.check_unexposed(call).and_then(|()| books.epochs.check_closed(call))
    }

    fn end_exposure_if_complete(&self, books: &mut BooksGuard<'_>) -> bool {
        let epochs = &mut books.epochs;
        epochs.exposed = epochs.origins.iter().any(|&origin| self.own_control().is_posted(origin));
        !epochs.exposed
    }
}
