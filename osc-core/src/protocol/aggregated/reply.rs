//! The format of a batch's acknowledgement: the fetched bytes in the order asked for, and then a
//! [`Miss`] for each record that lay outside a dynamic window's regions.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};

use super::codec::Signal;
use super::sender::Sender;
use crate::completion::Outcome;
use crate::error::error;
use crate::memory::list::List;
use crate::memory::racy;
use crate::memory::transfer::Transfer;
use crate::{Error, Result};

/// The operation that a transfer on a dynamic window is part of. Only the target can check it.
pub(crate) struct Whole {
    /// What must be attached for any of it to apply.
    pub range: Range<usize>,
    /// `None` if it is a flush that waits.
    outcome: Option<NonNull<Outcome>>,
}

impl Whole {
    /// # Safety
    ///
    /// `outcome` stays valid for as long as the buffers of the operation's transfers must.
    pub unsafe fn new(range: Range<usize>, outcome: Option<&Outcome>) -> Self {
        Self { range, outcome: outcome.map(NonNull::from) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Miss {
    /// Where in the reply the record's bytes would be, or [`Miss::NO_FETCH`].
    pub position: u64,
    pub start: u64,
    pub end: u64,
}

impl Miss {
    pub const NO_FETCH: u64 = u64::MAX;

    fn error(&self, rank: usize) -> Error {
        let Self { start, end, .. } = self;
        error!(
            Range,
            "bytes {start}..{end} are not within one region that rank {rank} has attached"
        )
    }
}

/// Where one record's fetched bytes go.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    result: *mut u8,
    stride: isize,
    block: usize,
    count: usize,
    outcome: Option<NonNull<Outcome>>,
}

// SAFETY: both pointers are valid, from any thread, until its batch is complete.
unsafe impl Send for Fetch {}

impl Fetch {
    #[inline]
    pub fn of(transfer: &Transfer, whole: Option<&Whole>) -> Self {
        let (result, stride, span) = (transfer.result, transfer.result_stride, transfer.target);
        let outcome = whole.and_then(|whole| whole.outcome);
        Self { result, stride, block: span.block, count: span.count, outcome }
    }

    /// # Safety
    ///
    /// `result` is valid for `block` bytes whenever it is given to [`scatter`].
    #[inline]
    pub unsafe fn contiguous(result: *mut u8, block: usize) -> Self {
        Self { result, stride: 0, block, count: 1, outcome: None }
    }

    pub fn of_list(list: &List<'_, usize>) -> Self {
        // SAFETY: a list's result is valid until its batch is complete.
        unsafe { Self::contiguous(list.result, list.indices.len() * list.size) }
    }

    /// Takes in a contiguous transfer of the same record, if its result follows this one's.
    #[inline]
    pub fn try_extend(&mut self, transfer: &Transfer) -> bool {
        let follows = self.result.wrapping_add(self.block) == transfer.result;
        self.block += usize::from(follows) * transfer.target.block;
        follows
    }

    /// The result, if it is one block of `len` bytes.
    pub fn result_of(&self, len: usize) -> Option<*mut u8> {
        (self.block == len && self.count == 1).then_some(self.result)
    }
}

/// Sends a signal that is answered, does something `meanwhile`, and waits for the answer.
pub(crate) fn ask(sender: &Sender, signal: Signal, meanwhile: impl FnOnce()) -> Result<u64> {
    let mut answer = [0; size_of::<u64>()];
    // SAFETY: the wait below keeps `answer` valid until the batch is complete or the runtime has ended.
    let fetch = unsafe { Fetch::contiguous(answer.as_mut_ptr(), signal.answer_len()) };
    let batch = sender.send_question(signal, fetch);
    meanwhile();
    sender.wait(batch).map(|()| u64::from_le_bytes(answer))
}

/// Hands the bytes of a reply from the group's rank `rank`, which ends in `misses` misses, to
/// `fetches`. A miss that nobody waits for goes to `unclaimed`. Does nothing and returns `None` if
/// the reply is not as long as was asked for.
#[inline]
pub(crate) fn scatter(
    reply: &[u8],
    misses: usize,
    fetches: &[Fetch],
    rank: usize,
    mut unclaimed: impl FnMut(Error),
) -> Option<()> {
    let expected: usize = fetches.iter().map(|fetch| fetch.block * fetch.count).sum();
    let (data, trailer) = reply.split_at_checked(expected)?;
    (trailer.len() == misses * size_of::<Miss>()).then_some(())?;
    let misses = trailer.chunks_exact(size_of::<Miss>()).map(bytemuck::pod_read_unaligned::<Miss>);
    let mut fetch_misses = misses.clone().filter(|miss| miss.position != Miss::NO_FETCH).peekable();
    misses
        .filter(|miss| miss.position == Miss::NO_FETCH)
        .for_each(|miss| unclaimed(miss.error(rank)));
    let mut position = 0;
    for &Fetch { result, stride, block, count, outcome } in fetches {
        match (fetch_misses.next_if(|miss| miss.position == position as u64), outcome) {
            // SAFETY: a fetch is valid until its batch is complete, which is after this.
            (Some(miss), Some(outcome)) => _ = unsafe { outcome.as_ref() }.set(miss.error(rank)),
            (Some(miss), None) => unclaimed(miss.error(rank)),
            // SAFETY: `data` holds this fetch's blocks, packed, and `result` is valid as above.
            (None, _) => unsafe {
                racy::copy_strided(
                    (data[position..].as_ptr(), block as isize),
                    (result, stride),
                    block,
                    count,
                )
            },
        }
        position += block * count;
    }
    Some(())
}
