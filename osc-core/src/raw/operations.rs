//! The raw window's calls that rest on a promise of the caller's.

#![allow(unsafe_code)]

use super::{Operation, Request, Shape, Window};
use crate::Result;
use crate::memory::ticket::LockKind;
use crate::sync::lock::{self, How};
use crate::sync::lock_all;
use crate::window::issue::issue;
use crate::window::unfinished::{Unfinished, Until};

impl Window {
    /// Issues an operation on `target`, at `displacement` in that rank's units. Its buffers are in
    /// use until a flush, local or not, or the end of the epoch.
    ///
    /// # Safety
    ///
    /// The operation's buffers are valid for all of `shape`. Until then, or until a call returns
    /// the job's failure, they stay so, nothing writes the source and nothing touches the result.
    #[inline(always)]
    pub unsafe fn issue(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<()> {
        let target = self.target(target)?;
        let place = (displacement, target.unit);
        // SAFETY: the caller's promise.
        unsafe { issue(&self.0.epochs, operation, shape, target, place, Until::Flush) }
    }

    /// As [`issue`](Self::issue), but returns only once it is done with the buffers.
    ///
    /// # Safety
    ///
    /// The operation's buffers are valid for all of `shape`.
    #[inline(always)]
    pub unsafe fn execute(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<()> {
        let target = self.target(target)?;
        let place = (displacement, target.unit);
        // SAFETY: the caller's promise.
        unsafe { issue(&self.0.epochs, operation, shape, target, place, Until::Return) }
    }

    /// Issues an operation, without waiting for its target, and returns a request that says when it
    /// is done with the buffers. As ever, only a flush says that an update has reached the target.
    ///
    /// # Safety
    ///
    /// As for [`issue`](Self::issue), with the request's end as a further way for the buffers to
    /// become free.
    #[doc(
        alias = "MPI_Rput",
        alias = "MPI_Rget",
        alias = "MPI_Raccumulate",
        alias = "MPI_Rget_accumulate"
    )]
    pub unsafe fn request(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<Request> {
        let (epochs, target) = (&*self.0.epochs, self.target(target)?);
        let lends_source = operation.lends_source || operation.action.kernel().is_none();
        // SAFETY: the caller's promise.
        let request = Unfinished::request(&epochs.targets, lends_source, |until| unsafe {
            issue(epochs, operation, shape, target, (displacement, target.unit), until)
        });
        request.map(Request)
    }

    /// Adds `len` bytes at `memory` to a dynamic window, at byte `offset` of this rank's part.
    ///
    /// An operation must lie within one region, or in several whose offsets are their addresses.
    ///
    /// # Safety
    ///
    /// Until it is detached, the window freed or the world finalized, the memory stays valid and
    /// may be written from any thread.
    #[doc(alias = "MPI_Win_attach")]
    pub unsafe fn attach(&self, offset: usize, memory: *mut u8, len: usize) -> Result<()> {
        self.0.regions_to_attach(memory, len)?.write().attach(offset, memory, len, &mut None)
    }

    /// Opens an epoch on `target` without taking the lock.
    ///
    /// # Safety
    ///
    /// Until this process's last lock on `target` has ended, no rank holds or asks for one that
    /// conflicts with this one.
    #[doc(alias = "MPI_MODE_NOCHECK")]
    pub unsafe fn lock_unchecked(&self, target: usize, kind: LockKind) -> Result<()> {
        lock::lock(&self.0.epochs, self.target(target)?, kind, How::Assume).map(drop)
    }

    /// Opens an epoch on every rank without taking the locks, or communicating at all.
    ///
    /// # Safety
    ///
    /// Until the unlock, no rank holds or asks for an exclusive lock on this window.
    #[doc(alias = "MPI_MODE_NOCHECK")]
    pub unsafe fn lock_all_unchecked(&self) -> Result<()> {
        lock_all::lock(&self.0.epochs, false)
    }
}
