//! Carrying out an index list on memory that is mapped here, for an origin or for the receiver.

#![allow(unsafe_code)]

use super::mapped::{self, Updater};
use super::target::Target;
use crate::Result;
use crate::memory::list::{Index, List, ListDescriptor};
use crate::memory::reduction::{HasKernels, Instruction, Kernel, Op};
use crate::memory::transfer::Action;
use crate::memory::{lock_free, racy};
use crate::runtime::{Runtime, hazard};
use crate::sys::fence;

/// The element this many places on is fetched meanwhile.
const AHEAD: usize = 32;
/// The most words that are updated under one hazard, which a longer update has to wait for.
const WORDS_AT_ONCE: usize = 4096;

/// Carries out a list that was checked against `target`, waiting for whatever is in its way.
pub(crate) fn issue(runtime: &Runtime, target: &Target, list: List<'_, usize>) -> Result<()> {
    let (updater, mut done) = (Updater::of(runtime, target)?, 0);
    loop {
        // SAFETY: the list is in the target's memory, which is mapped.
        done += unsafe { try_at_once(list.skip(done), target.memory.0, updater) };
        let Some(next) = list.transfers(done).next() else { return Ok(()) };
        mapped::issue(runtime, target, next)?;
        done += 1;
    }
}

/// Carries out the elements of `list` for as long as that is quick, and returns how many those were.
///
/// # Safety
///
/// `base` is that of the memory that the list was checked against.
pub(crate) unsafe fn try_at_once<I: Index>(
    list: List<'_, I>,
    base: *mut u8,
    updater: Updater<'_>,
) -> usize {
    // SAFETY: the caller's promise, and each arm has the list's own size.
    unsafe {
        match (list.action.kernel(), list.size) {
            (None, 4) => copy(list, base, 4),
            (None, 8) => copy(list, base, 8),
            (None, size) => copy(list, base, size),
            (Some(kernel), size) => {
                update_words(list, base, kernel, updater).unwrap_or_else(|| {
                    each(list, (base, size), racy::prefetch, |at, source, result| {
                        let place = (at, at.addr() - base.addr(), size);
                        mapped::try_at_once(list.action, (source, result), place, || updater)
                    })
                })
            }
        }
    }
}

#[inline(always)]
unsafe fn copy<I: Index>(list: List<'_, I>, base: *mut u8, size: usize) -> usize {
    if list.action.writes() {
        return each(list, (base, size), racy::prefetch, |at, source, _| {
            // SAFETY: the caller vouches for each element and its buffer.
            unsafe { racy::copy(source, at, size) };
            true
        });
    }
    let done = each(list, (base, size), racy::prefetch_to_read, |at, _, result| {
        // SAFETY: as above.
        unsafe { racy::copy(at, result, size) };
        true
    });
    fence::after_read();
    done
}

/// Updates some elements without a lock, if they are words and the mode allows that.
unsafe fn update_words<I: Index>(
    list: List<'_, I>,
    base: *mut u8,
    kernel: &Kernel,
    updater: Updater<'_>,
) -> Option<usize> {
    let hazard = updater.node.and_then(hazard::get).filter(|_| lock_free::is_word(kernel, base))?;
    let (_entered, list) = (updater.control.mode.enter(hazard)?, list.take(WORDS_AT_ONCE));
    // With a constant for its kernel, the loop is compiled for that one instruction.
    macro_rules! with {
        ($kernel:expr, $fetches:expr) => {
            each(list, (base, $kernel.size()), racy::prefetch, |at, source, result| {
                // SAFETY: each element is a word, and the caller vouches for it and its buffers.
                unsafe { lock_free::update($kernel, $fetches.then_some(result), at, source) };
                true
            })
        };
    }
    Some(match (list.action, kernel.instruction, kernel.size()) {
        (Action::Update(_), Instruction::Add, 8) => {
            with!(u64::kernel(Op::Sum).unwrap_or(kernel), false)
        }
        (Action::Update(_), Instruction::Add, 4) => {
            with!(u32::kernel(Op::Sum).unwrap_or(kernel), false)
        }
        _ => with!(kernel, list.action.fetches()),
    })
}

/// Gives `step` the address, source and result of each element, until it returns false. Returns how
/// often it did not.
#[inline(always)]
fn each<I: Index>(
    list: List<'_, I>,
    (base, size): (*mut u8, usize),
    prefetch: impl Fn(*const u8),
    step: impl Fn(*mut u8, *const u8, *mut u8) -> bool,
) -> usize {
    let ListDescriptor { indices, source, source_stride, result, .. } = *list;
    let address = |index: I| base.wrapping_add(index.get() * size);
    for (done, &index) in indices.iter().enumerate() {
        indices.get(done + AHEAD).inspect(|&&later| prefetch(address(later)));
        let (source, result) =
            (source.wrapping_add(done * source_stride), result.wrapping_add(done * size));
        if !step(address(index), source, result) {
            return done;
        }
    }
    indices.len()
}
