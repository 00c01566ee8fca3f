//! The format of a batch's acknowledgement: the fetched bytes in the order asked for, and then a
//! [`Miss`] for each record that lay outside a dynamic window's regions.

use std::ptr::NonNull;
use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};

use super::transfer::Transfer;
use crate::Error;
use crate::error::error;
use crate::memory::racy;

/// Where the error of a fetch that missed is left for whoever waits for it.
pub(crate) type Outcome = OnceLock<Error>;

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
pub(super) struct Fetch {
    result: *mut u8,
    stride: isize,
    block: usize,
    count: usize,
    /// `None` if it is a flush that waits.
    outcome: Option<NonNull<Outcome>>,
}

// SAFETY: whoever made it keeps both pointers valid, from any thread, until its batch is complete.
unsafe impl Send for Fetch {}

impl Fetch {
    #[inline]
    pub fn of(transfer: &Transfer, outcome: Option<&Outcome>) -> Self {
        let (result, stride, span) = (transfer.result, transfer.result_stride, transfer.target);
        Self {
            result,
            stride,
            block: span.block,
            count: span.count,
            outcome: outcome.map(NonNull::from),
        }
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

    pub fn answer(result: *mut u8) -> Self {
        Self { result, stride: 0, block: 1, count: 1, outcome: None }
    }
}

/// Hands the bytes of a reply from the group's rank `rank`, which ends in `misses` misses, to
/// `fetches`. A miss that nobody waits for goes to `unclaimed`. Does nothing and returns `None` if
/// the reply is not as long as was asked for.
///
/// # Safety
///
/// The pointers in `fetches` are valid.
#[inline]
pub(super) unsafe fn scatter(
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
            // SAFETY: the caller vouches for the pointer.
            (Some(miss), Some(outcome)) => _ = unsafe { outcome.as_ref() }.set(miss.error(rank)),
            (Some(miss), None) => unclaimed(miss.error(rank)),
            // SAFETY: `data` holds this fetch's blocks, packed, and the caller vouches for `result`.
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
