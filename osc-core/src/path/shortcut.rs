//! The batched path's shortcut within one node: the kernel copies between the two processes.
//!
//! It costs a system call, which is more than a message to a target that is polling but far less
//! than waking one that is not.

use std::sync::atomic::Ordering::Relaxed;

use super::batch::{self, Record};
use super::channel::Channel;
use super::reply::Fetch;
use super::transfer::{Action, Transfer};
use crate::memory::process::{self, Direction};
use crate::runtime::node::Mate;

/// From this many bytes on, a put or get takes the shortcut by itself, without being batched.
const BULK: usize = 16 << 10;

/// A batch of more records than this is worth waking the target for.
const FEW: usize = 8;

impl Channel {
    /// Carries out `transfer` now, if it is a bulk put or get that can take the shortcut.
    ///
    /// # Safety
    ///
    /// The transfer has been checked, and its buffer is valid.
    #[inline]
    pub unsafe fn try_shortcut(&self, transfer: &Transfer) -> bool {
        let Transfer { action, target, source, result, .. } = *transfer;
        let (way, local) = match action {
            _ if target.block < BULK || target.count != 1 => return false,
            Action::Put => (Direction::Write, source.cast_mut()),
            Action::Get => (Direction::Read, result),
            Action::Update(_) | Action::Fetch(_) => return false,
        };
        if let Some(remote) = &self.route.device {
            // SAFETY: the caller's promise.
            return unsafe { remote.try_copy(&self.runtime, transfer) };
        }
        // SAFETY: the caller's promise.
        self.absent_mate()
            .is_some_and(|mate| unsafe { self.copy(mate, way, local, target.offset, target.block) })
    }

    /// The target, if the kernel may copy for it and it is not polling.
    #[inline]
    fn absent_mate(&self) -> Option<&Mate> {
        let mate = self.route.has_shortcut.then(|| self.runtime.node.mate(self.route.rank))??;
        (mate.allows_copies.load(Relaxed) && !mate.presence().is_attentive()).then_some(mate)
    }

    unsafe fn copy(
        &self,
        mate: &Mate,
        way: Direction,
        local: *mut u8,
        offset: usize,
        len: usize,
    ) -> bool {
        // SAFETY: the caller vouches for `local`, and that the range is in the target's window.
        let copied =
            unsafe { process::copy(mate.pid, way, local, self.route.base + offset as u64, len) };
        match copied {
            true => self.runtime.stats.count_kernel_copy(),
            false => mate.allows_copies.store(false, Relaxed),
        }
        copied
    }
}

/// Carries out a batch now, if it is a few puts and gets and its target is not polling. If that
/// fails part of the way, sending the batch after all repeats copies and does no harm.
///
/// # Safety
///
/// The records have been checked, and `fetches` are their valid results.
#[inline]
pub(super) unsafe fn try_batch(channel: &Channel, batch: &[u8], fetches: &[Fetch]) -> bool {
    let Some(mate) = channel.absent_mate() else {
        return false;
    };
    let (mut rest, mut fetches) = (batch, fetches.iter());
    let mut next_copy = || match batch::pop(&mut rest, channel.runtime.kernels).ok()? {
        Record::Transfer { action: Action::Put, span, operands, .. } if span.count == 1 => {
            Some((Direction::Write, operands.as_ptr().cast_mut(), span, rest.is_empty()))
        }
        Record::Transfer { action: Action::Get, span, .. } if span.count == 1 => {
            Some((Direction::Read, fetches.next()?.result_of(span.block)?, span, rest.is_empty()))
        }
        _ => None,
    };
    let mut copies = [None; FEW];
    for slot in &mut copies {
        let Some((way, local, span, last)) = next_copy() else { return false };
        *slot = Some((way, local, span));
        if last {
            // SAFETY: the caller's promise.
            let copy = |(way, local, span): (_, _, super::transfer::Span)| unsafe {
                channel.copy(mate, way, local, span.offset, span.block)
            };
            return copies.into_iter().flatten().all(copy);
        }
    }
    false
}
