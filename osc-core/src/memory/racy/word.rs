//! Relaxed atomic loads and stores of 4 and 8 bytes.
//!
//! Each `unsafe fn` requires a pointer that is valid for the access and that `fits`.

#[cfg(any(osc_loom, not(target_arch = "x86_64")))]
pub(super) use self::portable::*;
#[cfg(all(not(osc_loom), target_arch = "x86_64"))]
pub(super) use self::x86_64::*;

/// Under loom, a model's words are loom's atomics.
#[cfg(any(osc_loom, not(target_arch = "x86_64")))]
mod portable {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use crate::shim::AtomicU64;

    #[inline(always)]
    pub fn fits<T>(at: *const T) -> bool {
        at.addr().is_multiple_of(size_of::<T>())
    }

    #[inline(always)]
    pub unsafe fn read_8(from: *const u64) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { &*from.cast::<AtomicU64>() }.load(Relaxed)
    }

    #[inline(always)]
    pub unsafe fn read_4(from: *const u32) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { &*from.cast::<AtomicU32>() }.load(Relaxed)
    }

    #[inline(always)]
    pub unsafe fn write_8(to: *mut u64, word: u64) {
        // SAFETY: the caller's promise.
        unsafe { &*to.cast::<AtomicU64>() }.store(word, Relaxed);
    }

    #[inline(always)]
    pub unsafe fn write_4(to: *mut u32, word: u32) {
        // SAFETY: the caller's promise.
        unsafe { &*to.cast::<AtomicU32>() }.store(word, Relaxed);
    }
}

/// A relaxed atomic is a plain `mov`, which takes any address. Writing it out spares the check.
#[cfg(all(not(osc_loom), target_arch = "x86_64"))]
mod x86_64 {
    use std::arch::asm;

    #[inline(always)]
    pub fn fits<T>(_: *const T) -> bool {
        true
    }

    #[inline(always)]
    pub unsafe fn read_8(from: *const u64) -> u64 {
        let word;
        // SAFETY: the caller's promise.
        unsafe {
            asm!("mov {}, [{}]", lateout(reg) word, in(reg) from, options(nostack, readonly, preserves_flags));
        }
        word
    }

    #[inline(always)]
    pub unsafe fn read_4(from: *const u32) -> u32 {
        let word;
        // SAFETY: the caller's promise.
        unsafe {
            asm!("mov {:e}, [{}]", lateout(reg) word, in(reg) from, options(nostack, readonly, preserves_flags));
        }
        word
    }

    #[inline(always)]
    pub unsafe fn write_8(to: *mut u64, word: u64) {
        // SAFETY: the caller's promise.
        unsafe { asm!("mov [{}], {}", in(reg) to, in(reg) word, options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub unsafe fn write_4(to: *mut u32, word: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("mov [{}], {:e}", in(reg) to, in(reg) word, options(nostack, preserves_flags))
        }
    }
}
