//! Copies to and from another process of this node, made by the kernel without that process.

use libc::iovec;

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// The most that one system call is asked to move, since it stops short of 2 GiB.
const CHUNK: usize = 1 << 30;

/// Copies `len` bytes between `local` here and `remote` in process `pid`, and says whether all were
/// copied. The system may forbid it.
///
/// # Safety
///
/// `local` is valid for the direction, and `remote` is memory that `pid` has exposed.
pub(crate) unsafe fn copy(
    pid: u32,
    way: Direction,
    local: *mut u8,
    remote: u64,
    len: usize,
) -> bool {
    (0..len).step_by(CHUNK).all(|done| {
        let iov_len = CHUNK.min(len - done);
        let here = iovec { iov_base: local.wrapping_add(done).cast(), iov_len };
        let there = iovec { iov_base: (remote as usize + done) as *mut _, iov_len };
        // SAFETY: the caller vouches for both ranges.
        let copied = unsafe {
            match way {
                Direction::Write => libc::process_vm_writev(pid as _, &here, 1, &there, 1, 0),
                Direction::Read => libc::process_vm_readv(pid as _, &here, 1, &there, 1, 0),
            }
        };
        copied == iov_len as isize
    })
}
