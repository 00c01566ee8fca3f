//! Notifications: counters at the target that an origin raises behind its data.

use std::time::{Duration, Instant};

use super::target::Target;
use super::{Need, Window};
use crate::error::ensure;
use crate::path::batch::Signal;
use crate::runtime::wait::Wait;
use crate::{COUNTERS, Path, Result};

impl Window {
    /// Adds one to a counter at `target`, once the calling thread's earlier operations on it have
    /// taken effect there. It needs an epoch, and no flush after it.
    #[inline]
    pub fn notify(&self, target: usize, counter: usize) -> Result<()> {
        self.notify_target(self.target(target)?, counter)
    }

    /// Waits until this rank's `counter` has `count` notifications, and takes them. Returns false,
    /// having taken none, if `timeout` passes first.
    #[inline]
    pub fn wait_notify(
        &self,
        counter: usize,
        count: u64,
        timeout: Option<Duration>,
    ) -> Result<bool> {
        check_counter(counter)?;
        self.runtime.hurry_chores();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let wait = Wait::new("a notification", &Vec::new).until(deadline);
        self.runtime.wait(wait, || self.own_control().consume(counter, count))
    }

    /// Takes `count` notifications from this rank's `counter` if it has them, and says whether it did.
    pub fn test_notify(&self, counter: usize, count: u64) -> Result<bool> {
        check_counter(counter)?;
        let take = || self.own_control().consume(counter, count);
        Ok(take() || self.runtime.glance(None).map(|()| take())?)
    }

    #[inline]
    pub(crate) fn notify_target(&self, target: &Target, counter: usize) -> Result<()> {
        check_counter(counter)?;
        let Some(control) = target.control.as_ref().filter(|_| target.path == Path::Direct) else {
            return self.notify_by_message(target, counter);
        };
        self.admit(target, Need::Write)?;
        control.notify(counter);
        self.ring(target);
        Ok(())
    }

    fn notify_by_message(&self, target: &Target, counter: usize) -> Result<()> {
        let worker = self.runtime.thread_worker();
        self.admit(target, Need::Ride(worker))?;
        let channel = self.channel(target, worker);
        // The signal follows this channel's batches. Whatever else the thread used completes first.
        let native = channel.push_native();
        if let Some(atomics) = target.used_channel(0).filter(|_| self.ordered && worker != 0) {
            atomics.complete()?;
        }
        channel.wait(native)?;
        channel.wait_for_room()?;
        channel.signal(Signal::Notify(counter));
        match self.dynamic {
            true => channel.send(),
            false => channel.send_ahead(),
        }
        Ok(())
    }

    /// Wakes the sleeping threads of a target on this node, after a write to its control block.
    #[inline]
    pub(super) fn ring(&self, target: &Target) {
        self.runtime.node.mate(target.route.rank).inspect(|mate| mate.presence().bell.ring());
    }
}

#[inline]
pub(crate) fn check_counter(counter: usize) -> Result<()> {
    ensure!(counter < COUNTERS, Argument, "counter {counter} is not below {COUNTERS}");
    Ok(())
}
