//! Cross-memory attach: the kernel copies between the origin and a program's own memory on the same
//! node, without the target.
//!
//! Each function says whether it has done all that it was given. If the system forbids such copies
//! it has not, and messages do the work.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use super::aggregated::codec::{Pull, Signal};
use super::aggregated::open_batch::{OpenBatch, plain_copies};
use super::aggregated::reply::{self, Fetch};
use super::aggregated::sender::Sender;
use super::channel::Link;
use super::select::SHARED_CMA_FROM;
use crate::Result;
use crate::memory::transfer::{PlainCopy, Position, Span, Transfer};
use crate::runtime::stats::Count;
use crate::sys::cma::Direction;
use crate::sys::fence;

/// A batch of more records than this is worth waking the target for.
const FEW: usize = 8;

/// Carries out a contiguous put or get.
pub(super) fn copy(link: &Link, transfer: &Transfer) -> bool {
    // SAFETY: both sides of a transfer are valid.
    unsafe { copy_block(link, transfer.as_copy()) }
}

/// Carries out a contiguous put with the target's help, for as long as that polls. The kernel's
/// copy is slower than a program's, so each side has it copy one half at the same time.
pub(super) fn share_put(sender: &Sender, put: &Transfer) -> Result<bool> {
    let (link, len) = (&sender.link, put.target.block);
    let part = |within: usize, len: usize| put.part(Position { index: 0, within }, len, 1);
    if !link.runtime.node.local_peer(link.route.rank).is_some_and(|it| it.process.allows_copies()) {
        return Ok(false);
    }
    let mut at = 0;
    while len - at >= SHARED_CMA_FROM && link.is_peer_polling() {
        let half = Pull::LONGEST.min((len - at) / 2);
        let (first, mut written) = (part(at, half), false);
        let pull =
            Pull { from: first.source.addr() as u64, offset: first.target.offset, len: half };
        let pulled = reply::ask(sender, Signal::Pull(pull), || {
            written = copy(link, &part(at + half, half))
        })? != 0;
        if !(written && (pulled || copy(link, &first))) {
            return Ok(false);
        }
        at += 2 * half;
    }
    Ok(at == len || copy(link, &part(at, len - at)))
}

/// Carries out a contiguous put or get on a dynamic window, if all of it is attached.
///
/// Only the target can keep a region attached meanwhile, so it has the kernel make a put. A get
/// harms nobody, and counts if nothing has been detached by its end.
pub(super) fn copy_attached(sender: &Sender, transfer: &Transfer) -> Result<bool> {
    let (link, Span { offset, block: len, .. }) = (&sender.link, transfer.target);
    let peer =
        link.runtime.node.local_peer(link.route.rank).filter(|it| it.process.allows_copies());
    let (Some(peer), Some(control)) = (peer, &link.route.control) else { return Ok(false) };
    let ask = |signal| reply::ask(sender, signal, || ());
    let detached = control.detached.load(SeqCst);
    if transfer.action.fetches() {
        let address = ask(Signal::Locate([offset, len]))?;
        // SAFETY: a transfer's result is valid, and the kernel checks the other side.
        let copied = address != 0
            && unsafe { peer.process.copy(Direction::Read, transfer.result, address, len) };
        fence::full();
        return Ok(count(link, copied && control.detached.load(SeqCst) == detached));
    }
    let mut copied = len <= Pull::LONGEST || ask(Signal::Locate([offset, len]))? != 0;
    for at in (0..len).step_by(Pull::LONGEST) {
        let from = (transfer.source.addr() + at) as u64;
        let pull = Pull { from, offset: offset + at, len: Pull::LONGEST.min(len - at) };
        copied = copied && count(link, ask(Signal::Pull(pull))? != 0);
    }
    Ok(copied)
}

fn count(link: &Link, copied: bool) -> bool {
    if copied {
        link.runtime.stats.count(Count::CmaCopies);
    }
    copied
}

/// Carries out a batch, if it is a few contiguous puts and gets. `fetches` are its results.
#[inline]
pub(super) fn copy_batch(link: &Link, batch: &OpenBatch, fetches: &[Fetch]) -> bool {
    // SAFETY: an open batch holds only checked transfers, and a fetch's result is valid.
    let copy = |copy| unsafe { copy_block(link, copy) };
    plain_copies(batch.records(), fetches, link.runtime.kernels, FEW)
        .is_some_and(|it| it.into_iter().all(copy))
}

/// # Safety
///
/// `local` is valid for the first block of `span`, which is in the target's window.
unsafe fn copy_block(link: &Link, (way, local, span): PlainCopy) -> bool {
    let (peer, remote) =
        (link.runtime.node.local_peer(link.route.rank), link.route.base + span.offset as u64);
    // SAFETY: the caller's promise.
    let copied = peer.is_some_and(|it| unsafe { it.process.copy(way, local, remote, span.block) });
    count(link, copied)
}
