//! Copies to and from memory that other threads and processes may be writing.
//!
//! An aligned 4 or 8 bytes, such as a flag, move as one relaxed atomic. For anything else Rust's
//! memory model has no racing copy, so this leans on the hardware, where a race yields some mixture
//! of the bytes written and nothing worse. The compiler sees only volatile accesses, or a call that
//! it cannot look into.

#![allow(unsafe_code)]

mod word;

use std::hint::black_box;
use std::mem::transmute_copy;

use crate::sys::fence;

/// [`copy`] from window memory, in which the program may be looking for a flag.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn load(window: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy(window, to, len) };
    fence::after_read();
}

/// [`copy`] to window memory, after all that this thread has written.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn store(from: *const u8, window: *mut u8, len: usize) {
    fence::before_write();
    // SAFETY: the caller's promise.
    unsafe { copy(from, window, len) };
}

/// Copies `len` bytes. The ranges may overlap. An aligned 4 or 8 bytes move as one.
///
/// # Safety
///
/// `from` is valid for reading `len` bytes and `to` for writing them.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        if len == 8 {
            return write(to.cast(), read::<u64>(from.cast()));
        }
        rarely();
        match len {
            4 => write(to.cast(), read::<u32>(from.cast())),
            16 => write(to.cast(), read::<u128>(from.cast())),
            _ => copy_opaque(from, to, len),
        }
    }
}

/// Lays the branch that calls it out of line, in favour of one where a jump would be noticed.
#[cold]
#[inline(always)]
pub(crate) fn rarely() {}

/// [`copy`] of `count` blocks, each a stride after the one before.
///
/// # Safety
///
/// As for [`copy`], for every block.
#[inline]
pub(crate) unsafe fn copy_strided(
    (mut from, from_stride): (*const u8, isize),
    (mut to, to_stride): (*mut u8, isize),
    block: usize,
    count: usize,
) {
    // Each arm is a loop of its own, with no choice left inside it.
    macro_rules! each_block {
        ($copy:expr) => {
            for _ in 0..count {
                // SAFETY: the caller vouches for each block.
                unsafe { $copy };
                from = from.wrapping_offset(from_stride);
                to = to.wrapping_offset(to_stride);
            }
        };
    }
    match block {
        4 => each_block!(copy(from, to, 4)),
        8 => each_block!(copy(from, to, 8)),
        16 => each_block!(copy(from, to, 16)),
        1..=PIECE => {
            let memmove = black_box(libc::memmove as Memmove);
            each_block!(memmove(to.cast(), from.cast(), block));
        }
        _ => each_block!(copy_opaque(from, to, block)),
    }
}

type Memmove =
    unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;

#[inline(never)]
unsafe fn copy_opaque(from: *const u8, to: *mut u8, len: usize) {
    if (PIECE + 1..HUGE).contains(&len) && from.addr().abs_diff(to.addr()) >= len {
        // SAFETY: the caller vouches for both ranges.
        unsafe { copy_in_pieces(from, to, len) };
    } else if len != 0 {
        // SAFETY: the caller vouches for both ranges.
        unsafe { black_box(libc::memmove as Memmove)(to.cast(), from.cast(), len) };
    }
}

/// For a copy that exceeds the second-level cache, glibc gives up the processor's own string copy
/// for a loop that is up to a quarter slower. It does not for pieces of this length.
const PIECE: usize = 256 << 10;
/// A copy this long is left whole, since the C library may then do better by bypassing the cache.
const HUGE: usize = 8 << 20;

#[inline(never)]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for done in (0..len).step_by(PIECE) {
        // SAFETY: the caller vouches for both ranges, which do not overlap.
        unsafe { copy_opaque(from.add(done), to.add(done), PIECE.min(len - done)) };
    }
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
///
/// `from` is valid for reading, though it need not be aligned, and any bits are a `T`.
#[inline(always)]
pub(crate) unsafe fn read<T: Copy>(from: *const T) -> T {
    // SAFETY: the caller's promise, and a `T` is as long as the word that it is made from.
    unsafe {
        match size_of::<T>() {
            8 if word::fits(from) => transmute_copy(&word::read_8(from.cast())),
            4 if word::fits(from) => transmute_copy(&word::read_4(from.cast())),
            _ => from.cast::<Unaligned<T>>().read_volatile().0,
        }
    }
}

/// # Safety
///
/// `to` is valid for writing, though it need not be aligned.
#[inline(always)]
pub(crate) unsafe fn write<T: Copy>(to: *mut T, value: T) {
    // SAFETY: the caller's promise, and a `T` is as long as the word that is made from it.
    unsafe {
        match size_of::<T>() {
            8 if word::fits(to) => word::write_8(to.cast(), transmute_copy(&value)),
            4 if word::fits(to) => word::write_4(to.cast(), transmute_copy(&value)),
            _ => to.cast::<Unaligned<T>>().write_volatile(Unaligned(value)),
        }
    }
}

/// Starts fetching the cache lines of `bytes`, in order to read them.
#[inline(always)]
pub(crate) fn prefetch_all(bytes: &[u8]) {
    bytes.rchunks(64).for_each(|line| prefetch_to_read(line.as_ptr().wrapping_add(line.len() - 1)));
}

/// Starts fetching the cache line of `address`, which need not be valid, in order to read it.
#[inline(always)]
pub(crate) fn prefetch_to_read(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, which never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts fetching the cache line of `address`, which need not be valid, in order to write it.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_is_right_whether_or_not_its_ranges_overlap() {
        let len = 2 * PIECE + 5;
        for (from, to) in [(0, 1), (1, 0), (0, len - 1), (0, len), (len, 0)] {
            let mut bytes = Vec::from_iter((0..2 * len).map(|at| (at % 251) as u8));
            let (mut expected, start) = (bytes.clone(), bytes.as_mut_ptr());
            expected.copy_within(from..from + len, to);
            // SAFETY: both ranges are within the bytes.
            unsafe { copy(start.add(from), start.add(to), len) };
            assert!(bytes == expected, "from {from} to {to}");
        }
    }
}
