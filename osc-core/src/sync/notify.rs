//! Notifications: counters at the target that an origin raises behind its data.

use std::time::{Duration, Instant};

use super::epochs::{Epochs, Need};
use crate::Result;
use crate::completion::Source;
use crate::error::ensure;
use crate::memory::control::COUNTERS;
use crate::protocol::aggregated::codec::Signal;
use crate::protocol::target::Target;
use crate::runtime::wait::{self, Wait};

#[inline]
pub(crate) fn notify(epochs: &Epochs, target: &Target, counter: usize) -> Result<()> {
    check_counter(counter)?;
    let Some(control) = target.control.as_ref().filter(|_| epochs.targets.is_all_mapped(target))
    else {
        return notify_by_message(epochs, target, counter);
    };
    epochs.admit(target, Need::Write)?;
    control.notify(counter);
    ring(epochs, target);
    Ok(())
}

fn notify_by_message(epochs: &Epochs, target: &Target, counter: usize) -> Result<()> {
    let (targets, worker) = (&epochs.targets, epochs.runtime().thread_worker());
    epochs.admit(target, Need::QueuedOn(worker))?;
    let channel = targets.channel(target, worker);
    // The signal follows this channel's operations. The thread's atomics may have taken another.
    if let Some(atomics) = target.used_channel(0).filter(|_| targets.is_ordered && worker != 0) {
        atomics.wait(atomics.flush())?;
    }
    drop(channel.sender.open_batch()?);
    channel.sender.send_signal(Signal::Notify(counter), !targets.is_dynamic);
    Ok(())
}

#[inline]
pub(crate) fn wait(
    epochs: &Epochs,
    counter: usize,
    count: u64,
    timeout: Option<Duration>,
) -> Result<bool> {
    check_counter(counter)?;
    epochs.runtime().progress.send_deferred();
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let wait = Wait::new(epochs.runtime(), "a notification", &Vec::new).deadline(deadline);
    // The notification that this one answers may still be waiting for this thread's RDMA.
    let own = epochs.runtime().workers.busy_worker_of_thread();
    own.map_or(wait, |worker| wait.on(worker)).until(|| epochs.control().consume(counter, count))
}

pub(crate) fn test(epochs: &Epochs, counter: usize, count: u64) -> Result<bool> {
    check_counter(counter)?;
    let take = || epochs.control().consume(counter, count);
    Ok(take() || wait::poll_once(epochs.runtime(), None).map(|()| take())?)
}

/// Wakes the sleeping threads of a target on this node, after a write to its control block.
#[inline]
pub(super) fn ring(epochs: &Epochs, target: &Target) {
    epochs.runtime().node.local_peer(target.route.rank).inspect(|it| it.shared().doorbell.ring());
}

#[inline]
pub(crate) fn check_counter(counter: usize) -> Result<()> {
    ensure!(counter < COUNTERS, Argument, "counter {counter} is not below {COUNTERS}");
    Ok(())
}
