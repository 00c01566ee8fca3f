//! The batched path's shortcut within one node: the kernel copies between the two processes.
//!
//! It costs a system call, which is more than a message to a target that is polling but far less
//! than waking one that is not. The kernel's copy is slower than a program's, so a long put to a
//! polling target is shared: the origin writes one half while the target reads the other.

use super::batch::{self, Pull, Record, Signal};
use super::channel::Channel;
use super::reply::Fetch;
use super::transfer::{Action, Transfer};
use crate::Result;
use crate::memory::process::Direction;
use crate::runtime::node::Mate;

/// From this many bytes on, a put or get takes the shortcut by itself, without being batched.
const BULK: usize = 16 << 10;

/// From this many bytes on, sharing a put with its target saves more than the round trip costs.
const SHARED: usize = 128 << 10;

/// A batch of more records than this is worth waking the target for.
const FEW: usize = 8;

impl Channel {
    /// Carries out `transfer` now, if it is a bulk put or get that can take the shortcut.
    ///
    /// # Safety
    ///
    /// The transfer has been checked, and its buffer is valid.
    #[inline]
    pub unsafe fn try_shortcut(&self, transfer: &Transfer) -> Result<bool> {
        let Transfer { action, target, source, result, .. } = *transfer;
        let (way, local) = match action {
            _ if target.block < BULK || target.count != 1 => return Ok(false),
            Action::Put => (Direction::Write, source.cast_mut()),
            Action::Get => (Direction::Read, result),
            Action::Update(_) | Action::Fetch(_) => return Ok(false),
        };
        if let Some(remote) = &self.route.device {
            // SAFETY: the caller's promise.
            return Ok(unsafe { remote.try_copy(&self.runtime, transfer) });
        }
        let Some(mate) = self.mate() else { return Ok(false) };
        if !mate.presence().is_attentive() {
            // SAFETY: the caller's promise.
            return Ok(unsafe { self.copy(mate, way, local, target.offset, target.block) });
        }
        // A get is never shared: after a failure, nothing could stop the target writing to its buffer.
        if way == Direction::Read || target.block < SHARED {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        unsafe { self.share_put(mate, local, target.offset, target.block) }
    }

    /// The target, if the kernel may copy for it.
    #[inline]
    fn mate(&self) -> Option<&Mate> {
        let mate = self.route.has_shortcut.then(|| self.runtime.node.mate(self.route.rank))??;
        mate.allows_copies().then_some(mate)
    }

    /// Puts `len` bytes with the target's help for as long as it polls, and says whether all are there.
    #[inline(never)]
    unsafe fn share_put(
        &self,
        mate: &Mate,
        source: *mut u8,
        offset: usize,
        len: usize,
    ) -> Result<bool> {
        // SAFETY: every part is within the put, for which the caller vouches.
        let write = |at: usize, len: usize| unsafe {
            self.copy(mate, Direction::Write, source.add(at), offset + at, len)
        };
        let mut at = 0;
        while len - at >= SHARED && mate.presence().is_attentive() {
            let (half, mut pulled) = (Pull::LONGEST.min((len - at) / 2), 0);
            let pull = Pull { from: (source.addr() + at) as u64, offset: offset + at, len: half };
            // SAFETY: the wait below ends only with the answer or with the runtime.
            let answered = unsafe { self.ask(Signal::Pull(pull), &raw mut pulled) };
            let written = write(at + half, half);
            self.wait(answered)?;
            if !(written && (pulled != 0 || write(at, half))) {
                return Ok(false);
            }
            at += 2 * half;
        }
        Ok(at == len || write(at, len - at))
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
        let copied = unsafe { mate.copy(way, local, self.route.base + offset as u64, len) };
        if copied {
            self.runtime.stats.count_kernel_copy();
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
    let Some(mate) = channel.mate().filter(|mate| !mate.presence().is_attentive()) else {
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
