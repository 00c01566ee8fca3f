//! Ordering one thread's operations on a target, without waiting for any to complete.

use super::epochs::{Epochs, Need};
use super::flush;
use crate::Result;
use crate::protocol::select::Atomics;
use crate::protocol::target::Target;
use crate::sys::fence;

#[inline]
pub(crate) fn order(epochs: &Epochs, target: &Target) -> Result<()> {
    epochs.targets.complete_copies(target)?;
    if !epochs.targets.is_all_mapped(target) {
        return order_by_message(epochs, target);
    }
    epochs.admit(target, Need::Read)?;
    fence::before_write();
    Ok(())
}

fn order_by_message(epochs: &Epochs, target: &Target) -> Result<()> {
    let (targets, worker) = (&epochs.targets, epochs.runtime().thread_worker());
    // The thread's atomics may not go the way of its puts.
    if targets.atomics == Atomics::Rdma || (targets.is_ordered && worker != 0) {
        return flush::flush_slowly(epochs, target, true);
    }
    epochs.admit(target, Need::QueuedOn(worker))?;
    targets.channel(target, worker).sender.order()
}
