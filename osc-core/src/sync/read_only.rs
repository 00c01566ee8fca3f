//! Read-only epochs, in which no rank writes any part of the window, so that parts can be lent.
//!
//! 1. A rank enters the opening barrier with no epoch open, so all its writes are complete.
//! 2. From then on it cannot write, through a view either, until it has left a closing barrier.
//! 3. It enters that barrier with nothing borrowed.
//!
//! A barrier that the job's failure ends here may have succeeded elsewhere, so rule 2 then holds for good.

use std::sync::atomic::Ordering::Relaxed;

use super::epochs::Epochs;
use super::state::Access;
use crate::collective::{Call, Kind};
use crate::{ErrorKind, Result};

/// Opens one, or goes on with one whose guard was dropped. The caller has the window to itself.
pub(crate) fn begin(epochs: &Epochs) -> Result<()> {
    let state = epochs.settled_state()?;
    if state.access != Access::ReadOnly {
        state.check_unexposed("read_only").and_then(|()| state.check_closed("read_only"))?;
    }
    drop(state);
    let was_read_only = epochs.is_read_only.swap(true, Relaxed);
    let met = meet(epochs, (Kind::ReadOnly, "start"), Access::ReadOnly);
    if met.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch) {
        epochs.is_read_only.store(was_read_only, Relaxed);
    }
    met
}

pub(crate) fn end(epochs: &Epochs) -> Result<()> {
    meet(epochs, (Kind::EndOfReadOnly, "end"), Access::Closed)?;
    epochs.is_read_only.store(false, Relaxed);
    Ok(())
}

fn meet(epochs: &Epochs, (kind, which): (Kind, &str), next: Access) -> Result<()> {
    let before = epochs.begin_change(&mut *epochs.state()?);
    let describe = || format!("the {which} of a read-only epoch of window {}", epochs.number);
    let call = Call::new(kind, epochs.number, &describe);
    let met = epochs.targets.complete_all().and_then(|()| epochs.team.barrier(&call));
    epochs.state()?.access = if met.is_ok() { next } else { before };
    met
}
