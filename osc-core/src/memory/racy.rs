//! Copies to and from memory that other threads and processes may be writing.
//!
//! Rust's memory model has no racing copy, so this leans on the hardware, where a race yields some
//! mixture of the bytes written and nothing worse. The compiler sees only relaxed atomics, volatile
//! accesses, or a call that it cannot look into.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Copies `len` bytes. The ranges may overlap. An aligned 4 or 8 bytes move as one.
///
/// # Safety
///
/// `from` is valid for reading `len` bytes and `to` for writing them.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let misalignment = from.addr() | to.addr();
    // SAFETY: the caller vouches for both ranges, and the atomics are aligned. A relaxed load of
    // this width is sound on read-only memory too.
    unsafe {
        if len == 8 && misalignment.is_multiple_of(8) {
            (*to.cast::<AtomicU64>()).store((*from.cast::<AtomicU64>()).load(Relaxed), Relaxed);
        } else if len == 4 && misalignment.is_multiple_of(4) {
            (*to.cast::<AtomicU32>()).store((*from.cast::<AtomicU32>()).load(Relaxed), Relaxed);
        } else {
            copy_opaque(from, to, len);
        }
    }
}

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
    for _ in 0..count {
        // SAFETY: the caller vouches for each block.
        unsafe { copy(from, to, block) };
        from = from.wrapping_offset(from_stride);
        to = to.wrapping_offset(to_stride);
    }
}

#[inline(never)]
unsafe fn copy_opaque(from: *const u8, to: *mut u8, len: usize) {
    type Memmove =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    if len != 0 {
        // SAFETY: the caller vouches for both ranges.
        unsafe { black_box(libc::memmove as Memmove)(to.cast(), from.cast(), len) };
    }
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
///
/// `from` is valid for reading, though it need not be aligned, and any bits are a `T`.
#[inline(always)]
pub(crate) unsafe fn read<T: Copy>(from: *const T) -> T {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<Unaligned<T>>().read_volatile().0 }
}

/// # Safety
///
/// `to` is valid for writing, though it need not be aligned.
#[inline(always)]
pub(crate) unsafe fn write<T: Copy>(to: *mut T, value: T) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<Unaligned<T>>().write_volatile(Unaligned(value)) }
}
