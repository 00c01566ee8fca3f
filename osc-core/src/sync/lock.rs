//! Locks on single targets.
//!
//! Where the target's control block is mapped, a lock is taken at once. Elsewhere it is only noted,
//! and requested by the batch of the first operation, so lock, put and unlock take one round trip.

use std::cell::Cell;
use std::sync::Weak;

use super::epochs::{Epochs, Need, StateGuard};
use super::state::{Access, Grant};
use super::{fast_lock, flush, lock_all};
use crate::Result;
use crate::memory::control::Control;
use crate::memory::ticket::LockKind;
use crate::protocol::aggregated::codec::Signal;
use crate::protocol::aggregated::{receiver, reply};
use crate::protocol::target::{CachedAccess, Target};
use crate::runtime::wait::Wait;
use crate::sys::fence;

thread_local! {
    /// The lock that this thread took last, if it may not have been granted yet.
    static DEFERRED_LOCK: Cell<Option<(Weak<Epochs>, usize)>> = const { Cell::new(None) };
}

/// What a lock does about others that conflict with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum How {
    Wait,
    Try,
    /// The caller has promised that there are none.
    Assume,
}

/// Locks `target` for the process. Only [`How::Try`] can return false.
#[inline]
pub(crate) fn lock(epochs: &Epochs, target: &Target, kind: LockKind, how: How) -> Result<bool> {
    if how == How::Wait {
        obtain_earlier_lock();
        if fast_lock::try_lock(epochs, None, target, kind) {
            return Ok(true);
        }
    }
    acquire(epochs, epochs.state()?, target, kind, how)
}

#[inline]
pub(crate) fn unlock(epochs: &Epochs, target: &Target) -> Result<()> {
    if fast_lock::try_unlock(epochs, None, target) { Ok(()) } else { release(epochs, target)?.1 }
}

pub(super) fn acquire<'w>(
    epochs: &'w Epochs,
    mut state: StateGuard<'w>,
    target: &Target,
    kind: LockKind,
    how: How,
) -> Result<bool> {
    let rank = target.rank;
    loop {
        let pending =
            |grant| matches!(grant, Grant::Wanted | Grant::Asked { .. } | Grant::Changing);
        if how == How::Try && state.hold(rank).is_some_and(|hold| pending(hold.grant)) {
            return Ok(false);
        }
        let Some(hold) = state.lock_to_share(rank, kind)? else { break };
        if hold.grant != Grant::Changing {
            hold.count += 1;
            // Only `How::Wait` has emptied `DEFERRED_LOCK`, so only it may overwrite that.
            if how == How::Wait {
                defer(epochs, target);
            }
            return Ok(true);
        }
        drop(state);
        wait_while_changing(epochs, target)?;
        state = epochs.state()?;
    }
    let meets_readers = || kind == LockKind::Exclusive && !lock_all::node_bias(epochs).is_off();
    let mut is_taken = false;
    let grant = match (how, &target.control) {
        (How::Assume, _) => Grant::Assumed,
        // Taking the lock only to give it back would turn other try-locks away.
        (How::Try, _) if meets_readers() && lock_all::readers(epochs).next().is_some() => {
            return Ok(false);
        }
        (_, Some(control)) if control.try_lock(kind, target.origin) => {
            is_taken = true;
            if meets_readers() { Grant::Changing } else { Grant::Granted }
        }
        (How::Try, Some(_)) if kind == LockKind::Shared || epochs.bias.is_none() => {
            return Ok(false);
        }
        (How::Wait, None) => Grant::Wanted,
        _ => Grant::Changing,
    };
    state.add_hold(rank, Some(kind), grant);
    if grant == Grant::Changing {
        drop(state);
        let mut granted = match (how, &target.control) {
            _ if is_taken => Ok(true),
            (How::Try, Some(control)) => try_without_bias(epochs, target, control),
            (_, Some(control)) => wait_in_line(epochs, target, control, kind).map(|()| true),
            (_, None) => ask(epochs, target, Signal::TryLock(kind)),
        }?;
        if let Some(control) = target.control.as_ref().filter(|_| granted && meets_readers())
            && !lock_all::revoke_node_bias(epochs, how == How::Wait)?
        {
            release_directly(epochs, target, control, kind);
            granted = false;
        }
        state = epochs.state()?;
        match state.hold(rank).filter(|_| granted) {
            Some(hold) => hold.grant = Grant::Granted,
            None => {
                state.remove_lock(rank);
                return Ok(false);
            }
        }
    }
    match grant {
        Grant::Wanted => defer(epochs, target),
        _ => epochs.open(&mut state, target, Need::Write),
    }
    Ok(true)
}

/// Unlocks, and returns the state still locked, with what a dynamic window's target refused.
pub(super) fn release<'w>(
    epochs: &'w Epochs,
    target: &Target,
) -> Result<(StateGuard<'w>, Result<()>)> {
    // An unlock is also a flush. On x86, locking the state, which comes next, supplies its fence.
    fence::beside_update();
    let (rank, mut state, mut flushed) = (target.rank, epochs.state()?, Ok(()));
    let mut hold = state.lock_to_leave(rank)?;
    if hold.count > 1 {
        drop(state);
        flushed = flush::flush(epochs, target, false);
        forget_deferred(epochs, rank);
        state = epochs.state()?;
        hold = state.lock_to_leave(rank)?;
        if hold.count > 1 {
            hold.count -= 1;
            return Ok((state, flushed));
        }
    }
    let taken = hold.lock.filter(|_| !matches!(hold.grant, Grant::Assumed | Grant::Wanted));
    target.set_access(CachedAccess::CLOSED);
    if target.control.is_none() || target.has_channels() {
        hold.grant = Grant::Changing;
        drop(state);
        forget_deferred(epochs, rank);
        if let (Some(kind), None) = (taken, target.control) {
            epochs.targets.send_behind_all(target, Signal::Unlock(kind))?;
        }
        epochs.targets.complete(target.channels())?;
        flushed = flushed.and(epochs.targets.take_refusals(target.channels()));
        state = epochs.state()?;
    }
    state.remove_lock(rank);
    if let (Some(kind), Some(control)) = (taken, &target.control) {
        release_directly(epochs, target, control, kind);
    }
    Ok((state, flushed))
}

#[cold]
fn wait_while_changing(epochs: &Epochs, target: &Target) -> Result<()> {
    let is_settled =
        || epochs.state.lock().hold(target.rank).is_none_or(|it| it.grant != Grant::Changing);
    let peers = || vec![target.route.rank];
    Wait::new(epochs.runtime(), "a shared lock", &peers)
        .without_doorbell()
        .until(is_settled)
        .map(drop)
}

/// Waits for a lock whose control block is mapped.
#[cold]
pub(super) fn wait_in_line(
    epochs: &Epochs,
    target: &Target,
    control: &Control,
    kind: LockKind,
) -> Result<()> {
    let (runtime, ticket) = (epochs.runtime(), control.lock().request(kind));
    let bias =
        epochs.bias.as_ref().filter(|_| kind == LockKind::Exclusive && control.is_bias_held());
    bias.inspect(|bias| bias.alert(runtime, target.route.rank));
    runtime.progress.send_deferred();
    // Most turns come sooner than the description of a long wait could be made.
    for _ in 0..64 {
        if control.claim(ticket, target.origin) {
            return Ok(());
        }
        std::hint::spin_loop();
    }
    let holder = || control.last_holder().filter(|_| !control.is_bias_held()).into_iter().collect();
    let shared = if bias.is_some() { ", which any rank's lock_all holds up," } else { "" };
    let what = format!("the lock on rank {}'s window{shared}", target.route.rank);
    let (wait, lock) = (Wait::new(runtime, &what, &holder), control.lock());
    while !control.claim(ticket, target.origin) {
        wait.until(|| lock.is_being_released() || lock.is_granted(ticket))?;
        wait.without_doorbell().until(|| !lock.is_being_released() || lock.is_granted(ticket))?;
    }
    Ok(())
}

/// Tries an exclusive lock whose control block is mapped, once the bias is out of the way if it can be.
#[cold]
fn try_without_bias(epochs: &Epochs, target: &Target, control: &Control) -> Result<bool> {
    if let Some(bias) = epochs.bias.as_ref().filter(|_| control.is_bias_held()) {
        let (question, peers) = (control.bias.ask(), || vec![target.route.rank]);
        bias.alert(epochs.runtime(), target.route.rank);
        let wait = Wait::new(epochs.runtime(), "word of whether any rank has a lock_all", &peers);
        wait.until(|| control.bias.is_answered(question))?;
    }
    Ok(control.try_lock(LockKind::Exclusive, target.origin))
}

#[inline]
pub(super) fn release_directly(
    epochs: &Epochs,
    target: &Target,
    control: &Control,
    kind: LockKind,
) {
    if control.lock().release(kind) {
        wake_waiters(epochs, target, control);
    }
}

pub(super) fn wake_waiters(epochs: &Epochs, target: &Target, control: &Control) {
    epochs.runtime().node.ring_all();
    receiver::retry_parked(epochs.runtime(), target.route.rank, control);
}

/// Sends a signal that is answered, and waits for that.
pub(super) fn ask(epochs: &Epochs, target: &Target, signal: Signal) -> Result<bool> {
    reply::ask(&epochs.targets.channel(target, 0).sender, signal, || ()).map(|answer| answer != 0)
}

fn defer(epochs: &Epochs, target: &Target) {
    if target.control.is_none() {
        let _ = DEFERRED_LOCK.try_with(|lock| lock.set(Some((epochs.this.clone(), target.rank))));
    }
}

fn forget_deferred(epochs: &Epochs, rank: usize) {
    let is_other =
        |(window, target): &(Weak<Epochs>, usize)| !window.ptr_eq(&epochs.this) || *target != rank;
    let _ = DEFERRED_LOCK.try_with(|lock| lock.set(lock.take().filter(is_other)));
}

/// Waits for the lock that this thread took last, on any window. Locks are thus granted in the
/// order taken, and a program that orders its locks cannot deadlock.
#[inline(always)]
pub(super) fn obtain_earlier_lock() {
    if let Ok(Some((window, rank))) = DEFERRED_LOCK.try_with(Cell::take) {
        obtain(window, rank);
    }
}

#[inline(never)]
fn obtain(window: Weak<Epochs>, rank: usize) {
    if let Some(epochs) = window.upgrade().filter(|it| it.state.lock().access == Access::Locks) {
        // Its epoch, or its whole world, may have ended since, which is no error of this call's.
        let _ = epochs.admit(epochs.targets.at(rank), Need::Read);
    }
}
