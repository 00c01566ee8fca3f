//! Copies to and from another process of this node, made by the kernel without that process.

use std::io;

use libc::iovec;
use rustix::io::Errno;

use crate::sys::fence;

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// The most that one system call is asked to move, since it stops short of 2 GiB.
const CHUNK: usize = 1 << 30;

/// Copies `len` bytes between `local` here and `remote` in process `pid`. It fails with
/// [`Errno::FAULT`] on memory that the kernel cannot reach, and otherwise if the system forbids it.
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
) -> Result<(), Errno> {
    (0..len).step_by(CHUNK).try_for_each(|done| {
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
        match usize::try_from(copied) {
            Ok(copied) if copied == iov_len => {
                fence::after_read();
                Ok(())
            }
            Ok(_) => Err(Errno::FAULT),
            Err(_) => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::PERM)),
        }
    })
}
