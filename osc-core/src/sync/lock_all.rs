//! Shared locks on all targets.
//!
//! Within one node they are taken one by one, in rank order, so that this cannot deadlock with a
//! program whose own locks ascend. A window that spans nodes has a [bias](super::bias) instead.

use super::epochs::Epochs;
use super::lock;
use super::state::Access;
use crate::Result;
use crate::memory::control::Control;
use crate::memory::ticket::LockKind::Shared;
use crate::protocol::target::Target;

/// Takes the locks, unless they are not `checked`. All are held on return.
pub(crate) fn lock(epochs: &Epochs, checked: bool) -> Result<()> {
    let mut state = epochs.state()?;
    state.check_closed("lock_all")?;
    if checked {
        state.access = Access::Changing;
        drop(state);
        lock::obtain_earlier_lock();
        match &epochs.bias {
            Some(bias) => bias.lock_all(epochs.runtime())?,
            None => {
                controls(epochs)
                    .filter(|(it, control)| !control.try_lock(Shared, it.origin))
                    .try_for_each(|(it, control)| lock::wait_in_line(epochs, it, control, Shared))?
            }
        }
        state = epochs.state()?;
    }
    state.access = Access::LockAll { checked };
    Ok(())
}

pub(crate) fn unlock(epochs: &Epochs) -> Result<()> {
    let mut state = epochs.state()?;
    state.check_open(matches!(state.access, Access::LockAll { .. }), "unlock_all", "lock_all")?;
    let access = epochs.begin_change(&mut state);
    drop(state);
    epochs.targets.complete_all()?;
    match &epochs.bias {
        _ if access != (Access::LockAll { checked: true }) => {}
        Some(bias) => bias.unlock_all(epochs.runtime()),
        None => controls(epochs)
            .for_each(|(it, control)| lock::release_directly(epochs, it, control, Shared)),
    }
    epochs.state()?.access = Access::Closed;
    epochs.targets.take_all_refusals()
}

/// Every target and its control block, in a window without a bias.
fn controls(epochs: &Epochs) -> impl Iterator<Item = (&Target, &Control)> {
    epochs.targets.eager.iter().filter_map(|target| Some((target, target.control.as_ref()?)))
}
