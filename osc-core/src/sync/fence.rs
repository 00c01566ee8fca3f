//! Fence epochs. A fence is a flush of all targets and one barrier.

use std::mem;

use super::epochs::Epochs;
use super::state::Access;
use crate::Result;
use crate::collective::{Call, Kind};
use crate::protocol::aggregated::codec::Signal;

bitflags::bitflags! {
    /// What the caller of a [`fence`](crate::raw::Window::fence) promises. The last two change nothing here.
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

pub(crate) fn fence(epochs: &Epochs, assertions: Assertions) -> Result<()> {
    let mut state = epochs.settled_state()?;
    state.check_only_fence("fence")?;
    if assertions.contains(Assertions::NO_PRECEDE) && state.access == (Access::Fence { used: true })
    {
        return Err(state.forbid("a fence that no operation may precede"));
    }
    let last = assertions.contains(Assertions::NO_SUCCEED);
    // A rank that leaves the epoch may hand its memory to safe code, so none may stay in it.
    let kind = if last && state.strict { Kind::LastFence } else { Kind::Fence };
    let before = epochs.begin_change(&mut state);
    drop(state);
    let met = meet(epochs, kind);
    epochs.state()?.access = match met {
        Ok(()) if last => Access::Closed,
        Ok(()) => Access::Fence { used: false },
        Err(_) => before,
    };
    met.and_then(|()| epochs.targets.take_all_refusals())
}

/// A fence between two phases of an epoch that the caller knows to be open and to stay so.
#[inline]
pub(crate) fn next_phase(epochs: &Epochs) -> Result<()> {
    meet(epochs, Kind::Fence)?;
    epochs.targets.take_all_refusals()
}

/// Notes whether a typed guard of the epoch is alive. There can be only one.
pub(crate) fn set_guarded(epochs: &Epochs, guarded: bool) -> Result<()> {
    let mut state = epochs.state()?;
    let was_guarded = mem::replace(&mut state.is_guarded, guarded);
    if guarded && was_guarded { Err(state.forbid("a second fence guard")) } else { Ok(()) }
}

/// If there are batches for the next rank, the barrier's first message travels behind them.
#[inline]
fn meet(epochs: &Epochs, kind: Kind) -> Result<()> {
    let Epochs { targets, team, number, .. } = epochs;
    let which = if let Kind::LastFence = kind { "the last" } else { "a" };
    let describe = || format!("{which} fence of window {number}");
    let call = Call::new(kind, *number, &describe);
    let next = targets.at(if team.rank + 1 == team.size() { 0 } else { team.rank + 1 });
    if next.control.is_some() || !next.has_batches() {
        targets.complete_all()?;
        return team.barrier(&call);
    }
    epochs.runtime().check()?;
    targets.complete(
        targets.busy_channels().into_iter().filter(|it| it.link().route.group_rank != next.rank),
    )?;
    team.barrier(&call.carried_by(&|arrival| {
        targets.send_behind_all(next, Signal::Arrive(arrival))?;
        targets.complete(next.channels())
    }))
}
