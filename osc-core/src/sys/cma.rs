//! Cross-memory attach (CMA): the kernel copies to or from another process of this node.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::iovec;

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
        for done in (0..len).step_by(CHUNK) {
            let (pid, iov_len) = (self.pid as _, CHUNK.min(len - done));
            let here = iovec { iov_base: local.wrapping_add(done).cast(), iov_len };
            let there = iovec { iov_base: (remote as usize + done) as *mut _, iov_len };
            // SAFETY: the caller vouches for both ranges.
            let copied = unsafe {
                match way {
                    Direction::Write => libc::process_vm_writev(pid, &here, 1, &there, 1, 0),
                    Direction::Read => libc::process_vm_readv(pid, &here, 1, &there, 1, 0),
                }
            };
            // A short copy or `EFAULT` means memory that the kernel cannot reach. Any other error
            // means that the system forbids the copy.
            if copied < 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
                self.allows_copies.store(false, Relaxed);
            }
            if copied != iov_len as isize {
                return false;
            }
            fence::after_read();
        }
        true
    }
}

/// The most that one system call is asked to move, since it stops short of 2 GiB.
const CHUNK: usize = 1 << 30;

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
