//! Active-target epochs: the guards of fence, start and post.

use std::mem::ManuallyDrop;
use std::thread;

use super::{Element, Epoch, Window};
use crate::Result;
use crate::sync::epochs::Epochs;
use crate::sync::fence::{self, Assertions};
use crate::sync::post_start;

/// An epoch on all ranks that they open, divide into phases and end together. It dereferences to
/// its [`Epoch`].
///
/// Dropping it does not communicate, so the epoch stays open until the window is fenced or freed.
#[derive(Debug, derive_more::Deref)]
#[must_use = "the epoch stays open until `end`"]
pub struct Fence<'w, T: Element> {
    epoch: Epoch<'w, T>,
}

/// An epoch on ranks that [post](Window::post) to this one, which dereferences to its [`Epoch`].
///
/// Dropping it completes it, unless the thread is panicking.
#[derive(Debug, derive_more::Deref)]
#[must_use = "dropping it completes it at once"]
pub struct Access<'w, T: Element> {
    epoch: Epoch<'w, T>,
}

/// The time during which the origins of a [post](Window::post) may reach this rank's memory.
///
/// Dropping it does not wait. The window is then free for other epochs once they have completed.
#[derive(Debug)]
#[must_use = "the origins' operations are complete only after `wait`"]
pub struct Exposure<'w> {
    /// `None` once it has ended.
    epochs: Option<&'w Epochs>,
}

impl<T: Element> Window<T> {
    /// Opens a fence epoch, together with the group's other ranks.
    #[doc(alias = "MPI_Win_fence", alias = "MPI_MODE_NOPRECEDE")]
    pub fn fence(&self) -> Result<Fence<'_, T>> {
        fence::set_guarded(self.epochs(), true)?;
        let guard = Fence { epoch: Epoch::on_all(self.epochs()) };
        fence::fence(self.epochs(), Assertions::empty()).map(|()| guard)
    }

    /// Opens an epoch on `targets`. It does not wait: operations on each wait for its post.
    #[doc(alias = "MPI_Win_start")]
    pub fn start(&self, targets: &[usize]) -> Result<Access<'_, T>> {
        post_start::start(self.epochs(), targets)
            .map(|()| Access { epoch: Epoch::on_all(self.epochs()) })
    }

    /// Lets `origins` reach this rank's memory, each in one epoch that it [starts](Self::start).
    #[doc(alias = "MPI_Win_post")]
    pub fn post(&self, origins: &[usize]) -> Result<Exposure<'_>> {
        post_start::post(self.epochs(), origins).map(|()| Exposure { epochs: Some(self.epochs()) })
    }
}

impl<T: Element> Fence<'_, T> {
    /// Ends a phase and begins the next, on all ranks together. On return every rank's operations
    /// of the old phase are complete.
    #[doc(alias = "MPI_Win_fence")]
    #[inline]
    pub fn next_phase(&mut self) -> Result<()> {
        fence::next_phase(self.epoch.epochs())
    }

    /// Ends the last phase, and the epoch, on all ranks together.
    #[doc(alias = "MPI_MODE_NOSUCCEED")]
    pub fn end(self) -> Result<()> {
        fence::fence(self.epoch.epochs(), Assertions::NO_SUCCEED)
    }
}

impl<T: Element> Drop for Fence<'_, T> {
    fn drop(&mut self) {
        self.epoch.epochs().on_drop(|epochs| fence::set_guarded(epochs, false));
    }
}

impl<T: Element> Access<'_, T> {
    /// Completes all threads' operations, and tells each target so, once it has posted.
    #[doc(alias = "MPI_Win_complete")]
    pub fn complete(self) -> Result<()> {
        post_start::complete(ManuallyDrop::new(self).epoch.epochs())
    }
}

impl<T: Element> Drop for Access<'_, T> {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.epoch.epochs().on_drop(post_start::complete);
        }
    }
}

impl Exposure<'_> {
    /// Waits until every origin has completed, and so all its operations have.
    #[doc(alias = "MPI_Win_wait")]
    pub fn wait(mut self) -> Result<()> {
        self.epochs.take().map_or(Ok(()), post_start::wait)
    }

    /// Whether every origin has completed, in which case the exposure has ended.
    #[doc(alias = "MPI_Win_test")]
    pub fn test(&mut self) -> Result<bool> {
        if self.epochs.map_or(Ok(true), post_start::test)? {
            self.epochs = None;
        }
        Ok(self.epochs.is_none())
    }
}

impl Drop for Exposure<'_> {
    fn drop(&mut self) {
        self.epochs.inspect(|epochs| epochs.on_drop(post_start::abandon_exposure));
    }
}
