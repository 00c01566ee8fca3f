//! Updates of one word by UCX's atomics, which a network card carries out if it can.
//!
//! A card's atomics are not atomic against the processor's. So a window that uses them does so on
//! every rank and for every target, and UCX then chooses alike for all.

use bytemuck::{bytes_of, bytes_of_mut};

use super::Entry;
use crate::Result;
use crate::memory::racy;
use crate::memory::reduction::{Instruction, Kernel};
use crate::memory::transfer::{Position, Transfer};
use crate::protocol::channel::{Issuer, Link};
use crate::sys::ucp::Atomic;

/// Starts a transfer whose blocks are each one aligned word. Its operands are free on return.
pub(in crate::protocol) fn issue(link: &Link, kernel: &Kernel, transfer: &Transfer) -> Result<()> {
    let word = |index| transfer.part(Position { index, within: 0 }, kernel.size(), 1);
    (0..transfer.target.count).try_for_each(|index| issue_word(link, kernel, &word(index)))
}

fn issue_word(link: &Link, kernel: &Kernel, transfer: &Transfer) -> Result<()> {
    let (size, mut operands) = (kernel.size(), [0u64; 2]);
    for (index, operand) in operands.iter_mut().enumerate().take(kernel.operands.into()) {
        // SAFETY: a transfer's source holds its operands, and a word fits.
        unsafe {
            racy::copy(transfer.source.add(index * size), std::ptr::from_mut(operand).cast(), size)
        };
    }
    let (word, result) =
        ((transfer.target.offset, size), transfer.action.fetches().then_some(transfer.result));
    let operation = match kernel.instruction {
        Instruction::Add | Instruction::Load => Atomic::Add,
        // Debian 12's UCX is miscompiled: within a node, the forms of these that fetch drop the operand.
        Instruction::And if result.is_none() => Atomic::And,
        Instruction::Or if result.is_none() => Atomic::Or,
        Instruction::Xor if result.is_none() => Atomic::Xor,
        Instruction::Swap => Atomic::Swap,
        Instruction::CompareSwap => Atomic::CompareSwap,
        _ => {
            let old = swap_until_unchanged(link, word, kernel, &operands)?;
            // SAFETY: a transfer's result is valid.
            result.inspect(|&result| unsafe { racy::copy((&raw const old).cast(), result, size) });
            return Ok(());
        }
    };
    // SAFETY: a transfer's result is valid until its request has finished.
    unsafe { start(link, operation, word, operands, result) }
}

/// Has `kernel` change the word, and returns what that was. It takes a round trip for each try.
fn swap_until_unchanged(
    link: &Link,
    word: (usize, usize),
    kernel: &Kernel,
    operands: &[u64; 2],
) -> Result<u64> {
    let mut expected = 0;
    loop {
        let (mut new, mut found) = (expected, 0u64);
        kernel.combine(&mut bytes_of_mut(&mut new)[..kernel.size()], bytes_of(operands));
        let result = Some((&raw mut found).cast());
        // SAFETY: the wait keeps `found` valid until the request has finished or the runtime has ended.
        unsafe { start(link, Atomic::CompareSwap, word, [expected, new], result) }?;
        let request = link.rdma.queued();
        link.wait(|| link.rdma.is_complete(request))?;
        if std::mem::replace(&mut expected, found) == found {
            return Ok(found);
        }
    }
}

/// # Safety
///
/// The word, an offset and a size, is aligned and in the target's window. The result stays valid
/// until the queue's requests so far have finished.
unsafe fn start(
    link: &Link,
    operation: Atomic,
    (offset, size): (usize, usize),
    values: [u64; 2],
    result: Option<*mut u8>,
) -> Result<()> {
    let (queue, address) = (&link.rdma, link.route.base + offset as u64);
    queue.make_room(link, Issuer::Blocking)?;
    let started = link.worker().with_state(|worker| {
        let state = &mut *queue.state.lock();
        link.note_work();
        let mut operands = state.spare_operands.pop().unwrap_or_default();
        *operands = values;
        // It waits in the queue, where it does not move, for as long as UCX uses these.
        let first = operands.as_mut_ptr();
        let second = first.wrapping_add(1).cast::<u8>();
        let is_swap = matches!(operation, Atomic::Swap | Atomic::CompareSwap);
        let buffers = (first.cast_const().cast(), result.or(is_swap.then_some(second)));
        // SAFETY: the worker is locked, and the caller vouches for the word and the result.
        let is_queued = queue.enqueue(link, worker, state, |endpoint, key| unsafe {
            if let (Atomic::CompareSwap, Some(result)) = (operation, result) {
                racy::copy(second, result, size);
            }
            endpoint.atomic((operation, size), buffers, address, key, &queue.alert)
        });
        match is_queued {
            true => queue.push(link, worker, state, Entry::Operands(operands)),
            false => state.spare_operands.push(operands),
        }
        queue.count_fragments(buffers.1.is_none().into());
    });
    started.ok_or_else(|| link.runtime.health.final_error())
}
