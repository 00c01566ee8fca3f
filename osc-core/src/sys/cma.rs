//! Cross-memory attach (CMA): the kernel copies to or from another process of this node.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::iovec;
use rustix::io::Errno;

use crate::sys::fence;

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// A process of this node.
pub(crate) struct Process {
    pub pid: u32,
    /// Cleared once the kernel has refused any copy to or from it.
    allows_copies: AtomicBool,
}

impl Process {
    pub fn new(pid: u32) -> Self {
        Self { pid, allows_copies: true.into() }
    }

    #[inline]
    pub fn allows_copies(&self) -> bool {
        self.allows_copies.load(Relaxed)
    }

    /// Copies `len` bytes between `local` here and `remote` there, and says whether the kernel did.
    ///
    /// # Safety
    ///
    /// `local` is valid for the direction, and `remote` is memory that the process has exposed.
    pub unsafe fn copy(&self, way: Direction, local: *mut u8, remote: u64, len: usize) -> bool {
        if !self.allows_copies() {
            return false;
        }
        // SAFETY: the caller's promise.
        let outcome = unsafe { copy(self.pid, way, local, remote, len) };
        if outcome.is_err_and(|why| why != Errno::FAULT) {
            self.allows_copies.store(false, Relaxed);
        }
        outcome.is_ok()
    }
}

/// The most that one system call is asked to move, since it stops short of 2 GiB.
const CHUNK: usize = 1 << 30;

/// Fails with [`Errno::FAULT`] on memory that the kernel cannot reach, and otherwise if the system
/// forbids the copy.
unsafe fn copy(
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_the_kernel_cannot_reach_fails_only_its_own_copy() {
        let (own, from, mut to) = (Process::new(std::process::id()), 7u8, 0u8);
        // SAFETY: both bytes are this test's, and the kernel checks the other address.
        let mut read = |at: usize| unsafe { own.copy(Direction::Read, &mut to, at as u64, 1) };
        assert!(!read(0));
        assert!(read((&raw const from).expose_provenance()));
        assert_eq!(to, 7);
    }
}
