//! Completing operations: every channel concerned is pushed, and only then is any waited for.

use std::sync::Arc;

use smallvec::SmallVec;

use super::target::{Gate, Target};
use super::window::Summary;
use super::{Need, Window};
use crate::Result;
use crate::path::batch::Signal;
use crate::path::channel::{Channel, Mark};
use crate::sync::epochs::Grant;
use crate::sys::fence;

impl Window {
    /// Completes, at `target`, every operation on it that happened before this call on any thread.
    #[doc(alias = "MPI_Win_flush")]
    #[inline]
    pub fn flush(&self, target: usize) -> Result<()> {
        self.flush_target(self.target(target)?, false)
    }

    /// As [`flush`](Self::flush), but need cover only the calling thread's operations.
    #[inline]
    pub fn flush_thread(&self, target: usize) -> Result<()> {
        self.flush_target(self.target(target)?, true)
    }

    /// [`flush`](Self::flush) of every target at once.
    #[doc(alias = "MPI_Win_flush_all")]
    pub fn flush_all(&self) -> Result<()> {
        if !self.is(Summary::AllTargets) {
            self.obtain_all_locks()?;
        }
        self.complete_all()?;
        self.take_refusals(self.all_channels())
    }

    /// Waits until all threads' operations on `target` are done with the origin's buffers.
    #[doc(alias = "MPI_Win_flush_local")]
    #[inline]
    pub fn flush_local(&self, target: usize) -> Result<()> {
        let target = self.target(target)?;
        match target.gate() {
            Gate::READ | Gate::WRITE => return Ok(()),
            Gate::CLOSED => _ = self.books()?.epochs.admit(target.rank())?,
            _ => {}
        }
        self.complete_locally(target.channels())?;
        self.take_refusals(target.channels())
    }

    /// [`flush_local`](Self::flush_local) of every target at once.
    #[doc(alias = "MPI_Win_flush_local_all")]
    pub fn flush_local_all(&self) -> Result<()> {
        self.check_some_epoch("flush_local_all")?;
        self.complete_locally(self.all_channels())?;
        self.take_refusals(self.all_channels())
    }

    /// Orders this thread's loads and stores of window memory before it with those after it.
    #[doc(alias = "MPI_Win_sync")]
    #[inline]
    pub fn sync(&self) -> Result<()> {
        fence::full();
        self.runtime.check()
    }

    /// On the direct path other threads' stores are already in memory, as far as they happened
    /// before this call, and the fence puts them before whatever this thread does next. An epoch
    /// that has only read needs none, since each read has had its own.
    #[inline(always)]
    pub(crate) fn flush_target(&self, target: &Target, own_only: bool) -> Result<()> {
        if target.admits_inline(true, 0) {
            fence::full();
        } else if !target.admits_inline(false, 0) {
            return self.flush_channels(target, own_only);
        }
        Ok(())
    }

    #[inline(never)]
    fn flush_channels(&self, target: &Target, own_only: bool) -> Result<()> {
        self.admit(target, Need::Read)?;
        if own_only && target.channels.get().is_some() {
            let workers = [Some(self.runtime.thread_worker()), self.ordered.then_some(0)];
            let channels =
                workers.into_iter().flatten().filter_map(|worker| target.used_channel(worker));
            self.complete_channels(channels.clone())?;
            return self.take_refusals(channels);
        }
        self.complete_channels(target.channels())?;
        self.take_refusals(target.channels())
    }

    fn check_some_epoch(&self, call: &str) -> Result<()> {
        if self.is(Summary::Closed) { Err(self.books()?.epochs.forbid(call)) } else { Ok(()) }
    }

    /// Waits for the locks that have not been granted yet, as a flush of their targets would.
    fn obtain_all_locks(&self) -> Result<()> {
        self.check_some_epoch("flush_all")?;
        let pending = || -> Result<_> {
            let epochs = &mut self.books()?.epochs;
            let held = (0..epochs.held().len()).find_map(|index| {
                let rank = epochs.held()[index];
                let hold = epochs.hold(rank).filter(|hold| hold.lock.is_some())?;
                matches!(hold.grant, Grant::Wanted | Grant::Asked { .. }).then_some(rank)
            });
            Ok(held)
        };
        for _ in 0..self.size() {
            let Some(rank) = pending()? else { break };
            // Another thread may have unlocked it meanwhile, which is no error of this call's.
            self.admit(&self.targets[rank], Need::Read).or_else(|_| self.runtime.check())?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete_all(&self) -> Result<()> {
        if self.used.is_empty() {
            return self.sync();
        }
        self.complete_channels(self.all_channels())
    }

    #[inline]
    pub(super) fn complete_channels<'a>(
        &self,
        channels: impl Iterator<Item = &'a Arc<Channel>>,
    ) -> Result<()> {
        self.runtime.check()?;
        note_and_wait(channels, Channel::push)?;
        self.sync()
    }

    pub(super) fn complete_locally<'a>(
        &self,
        channels: impl Iterator<Item = &'a Arc<Channel>>,
    ) -> Result<()> {
        self.runtime.check()?;
        note_and_wait(channels, Channel::local_mark)?;
        self.runtime.check()
    }

    /// Returns the first error that a dynamic window's target has answered with, and forgets the rest.
    #[inline]
    pub(super) fn take_refusals<'a>(
        &self,
        channels: impl Iterator<Item = &'a Arc<Channel>>,
    ) -> Result<()> {
        if self.dynamic {
            channels.map(|channel| channel.take_refusal()).fold(Ok(()), Result::and)
        } else {
            Ok(())
        }
    }

    /// Sends `signal` so that it takes effect after all operations on `target`. It rides behind one
    /// channel's batches; the other channels, and native operations, have to complete first.
    pub(super) fn send_behind_all(&self, target: &Target, signal: Signal) -> Result<()> {
        let rider = target.channels().filter(|channel| channel.has_batches()).last();
        let rider = rider.unwrap_or_else(|| self.channel(target, 0));
        let native = rider.push_native();
        self.complete_channels(target.channels().filter(|channel| !Arc::ptr_eq(channel, rider)))?;
        rider.wait(native)?;
        rider.signal(signal);
        rider.send();
        Ok(())
    }
}

/// Has each channel `start` completing, and waits for the marks that this returns. All are noted
/// before the first wait. A mark read after a wait would cover what other threads have issued
/// meanwhile, and each busy thread would cost a round trip of its own.
#[inline]
fn note_and_wait<'a>(
    channels: impl Iterator<Item = &'a Arc<Channel>>,
    start: impl Fn(&Channel) -> Mark,
) -> Result<()> {
    // Beside this many messages, an allocation is lost in the noise.
    let mut unfinished = SmallVec::<[_; 64]>::new();
    channels.for_each(|channel| {
        let mark = start(channel);
        if !channel.has_reached(mark) {
            unfinished.push((channel, mark));
        }
    });
    unfinished.iter().try_for_each(|&(channel, mark)| channel.wait(mark))
}
