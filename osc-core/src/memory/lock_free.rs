//! Updates of one aligned word by the processor's atomic instructions, with no lock.
//!
//! A longer update uses plain vector instructions under [stripes](super::stripe), and would lose such
//! a word's. So each rank's part of a window has a [`Mode`], which the first longer update changes
//! for good. Only that update pays for the handshake:
//!
//! 1. A thread publishes the mode that it relies on in its [`Hazard`], makes a light fence, and
//!    updates its word only if the mode is still that.
//! 2. The longer update changes the mode, makes a heavy fence on every thread of the node, and waits
//!    until no hazard has the old mode.
//! 3. Until that is over, a thread that has no hazard takes the word's stripe, and still uses an
//!    atomic instruction.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use super::racy;
use super::reduction::{Instruction, Kernel};
use crate::shim::AtomicU32;
use crate::sys::fence;

/// How a part's updates are made atomic. The low bits are one of the stages below, in that order,
/// and the rest a tag that tells the part from most others.
#[derive(Default)]
pub(crate) struct Mode(AtomicU32);

const UNUSED: u32 = 0;
/// No other stage has this bit, so that one instruction tests for it.
const LOCK_FREE: u32 = 1;
const LEAVING: u32 = 2;
const FENCED: u32 = 4;
const LOCKED: u32 = 6;
const STAGE: u32 = 7;

/// The mode that one thread is relying on, or 0.
pub(crate) type Hazard = CachePadded<AtomicU32>;

/// While it lives, the mode does not become locked.
pub(crate) struct Entered<'h>(&'h Hazard);

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

/// Those of one process. All zeros is its first state.
#[repr(C)]
pub(crate) struct Hazards {
    taken: AtomicU32,
    all: [Hazard; 256],
}

impl Hazards {
    /// The one with this index, if there are that many. No other thread may be using it.
    pub fn take(&self, index: usize) -> Option<&Hazard> {
        self.all.get(index).inspect(|_| _ = self.taken.fetch_max(index as u32 + 1, SeqCst))
    }

    pub fn has(&self, mode: u32) -> bool {
        self.all.iter().take(self.taken.load(SeqCst) as usize).any(|it| it.load(Acquire) == mode)
    }
}

impl Mode {
    /// Whether every update is made under its stripes, so that plain instructions will do.
    #[inline(always)]
    pub fn is_locked(&self) -> bool {
        self.0.load(Acquire) == LOCKED
    }

    pub fn is_lock_free(&self) -> bool {
        self.0.load(Relaxed) & LOCK_FREE != 0
    }

    /// Lets words be updated without a lock, unless there has been a longer update.
    pub fn begin_lock_free(&self) {
        if self.0.load(Relaxed) == UNUSED {
            let tag = (std::ptr::from_ref(self).addr() >> 9) as u32 & !STAGE;
            let _ = self.0.compare_exchange(UNUSED, tag | LOCK_FREE, SeqCst, Relaxed);
        }
    }

    /// Lets the calling thread, whose `hazard` it is, update words without a lock, if it may.
    #[inline(always)]
    pub fn enter<'h>(&self, hazard: &'h Hazard) -> Option<Entered<'h>> {
        let mode = self.0.load(Relaxed);
        (mode & LOCK_FREE != 0).then_some(())?;
        hazard.store(mode, Relaxed);
        fence::light();
        let entered = Entered(hazard);
        if self.0.load(Relaxed) == mode { Some(entered) } else { None }
    }

    /// Makes it [locked](Self::is_locked), unless `holder` finds a rank with a hazard that has the
    /// mode which it is given. That rank is the error, and the call is to be repeated.
    #[cold]
    pub fn lock(&self, holder: impl Fn(u32) -> Option<usize>) -> Result<(), usize> {
        loop {
            let mode = self.0.load(Acquire);
            let tag = mode & !STAGE;
            let next = match mode & STAGE {
                UNUSED => LOCKED,
                LOCK_FREE => tag | LEAVING,
                LEAVING => {
                    fence::heavy_on_node();
                    tag | FENCED
                }
                FENCED => holder(tag | LOCK_FREE).map_or(Ok(LOCKED), Err)?,
                _ => return Ok(()),
            };
            let _ = self.0.compare_exchange(mode, next, SeqCst, Relaxed);
        }
    }
}

/// Whether the element at `at` can be updated by [`update`].
#[inline(always)]
pub(crate) fn is_word(kernel: &Kernel, at: *mut u8) -> bool {
    kernel.instruction != Instruction::None && at.addr() & (kernel.size() - 1) == 0
}

/// Updates one element atomically, and stores its old value in `result`.
///
/// # Safety
///
/// The element [`is_word`] and is valid, as are the kernel's operands at `source` and the result.
#[inline(always)]
pub(crate) unsafe fn update(
    kernel: &Kernel,
    result: Option<*mut u8>,
    at: *mut u8,
    source: *const u8,
) {
    macro_rules! update {
        ($atomic:ident, $word:ty) => {{
            let word = std::sync::atomic::$atomic::from_ptr(at.cast());
            let operand = |index| source.cast::<$word>().add(index).read_unaligned();
            let either = |outcome: Result<$word, $word>| outcome.unwrap_or_else(|old| old);
            let old = match kernel.instruction {
                Instruction::Add => word.fetch_add(operand(0), SeqCst),
                Instruction::Load => word.load(SeqCst),
                Instruction::Swap => word.swap(operand(0), SeqCst),
                Instruction::CompareSwap => {
                    either(word.compare_exchange(operand(0), operand(1), SeqCst, SeqCst))
                }
                _ => {
                    // Otherwise the load would fetch the line once, and the swap a second time.
                    racy::prefetch(at);
                    either(word.fetch_update(SeqCst, SeqCst, |mut value| {
                        (kernel.apply)((&raw mut value).cast(), source, 1);
                        Some(value)
                    }))
                }
            };
            if let Some(result) = result {
                racy::write(result.cast(), old);
                fence::after_read();
            }
        }};
    }
    // SAFETY: the caller's promise.
    unsafe { if kernel.size() == 8 { update!(AtomicU64, u64) } else { update!(AtomicU32, u32) } }
}
