//! How far the process is from its limits on descriptors, address space and locked memory.
//!
//! UCX may abort, or try again without end, when it meets one. So the library looks first.

#![allow(unsafe_code)]

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Something that a process can run out of. Ranks send these, so a change needs a new `wire::VERSION`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, enum_iterator::Sequence, thiserror::Error)]
pub(crate) enum Limit {
    #[error("descriptors for a connection (check ulimit -n)")]
    Descriptors,
    #[error("memory (check ulimit -v and -d)")]
    Memory,
    #[error("locked memory (check ulimit -l)")]
    LockedMemory,
    #[error("shared memory (check the size of /dev/shm)")]
    SharedMemory,
}

/// How many more descriptors the process can open, counting no further than `enough`.
pub(crate) fn free_descriptors(enough: usize) -> usize {
    const AT_ONCE: usize = 64;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let (mut end, mut free) = (limit.min(i32::MAX as u64) as usize, 0);
    // The lowest free number is always used next, so the free ones are mostly at the top.
    while end != 0 && free < enough {
        let start = end.saturating_sub(AT_ONCE);
        let mut numbers: [_; AT_ONCE] = std::array::from_fn(|index| libc::pollfd {
            fd: (start + index) as i32,
            events: 0,
            revents: 0,
        });
        // SAFETY: there are that many entries, and the call takes any numbers.
        let polled = unsafe { libc::poll(numbers.as_mut_ptr(), (end - start) as _, 0) };
        // It fails only if a signal came and none is free.
        if polled > 0 {
            free += numbers.iter().filter(|it| it.revents & libc::POLLNVAL != 0).count();
        }
        end = start;
    }
    free.min(enough)
}

/// Whether `len` more bytes of private memory could be mapped.
pub(crate) fn has_address_space(len: usize) -> bool {
    let limits = [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")];
    limits.into_iter().all(|(limit, used)| left(limit, used).is_none_or(|bytes| bytes >= len))
}

/// What is left of `limit`, if there is one, after what the status field `used` counts.
fn left(limit: Resource, used: &str) -> Option<usize> {
    let limit = getrlimit(limit).current? as usize;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    Some(limit.saturating_sub(super::room::field(&status, used).unwrap_or(0) << 10))
}

/// How many more bytes an RDMA device may pin for this process, if there is a limit.
pub(crate) fn lockable_memory() -> Option<usize> {
    let has_right =
        || capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    left(Resource::Memlock, "VmPin:").filter(|_| !(has_right() && is_initial_namespace("user")))
}

/// The cores of the machine, whether or not this process may run on them.
pub(crate) fn online_cores() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}

/// Whether this process is in the machine's own namespace of `kind`, which is `user` or `pid`.
pub(crate) fn is_initial_namespace(kind: &str) -> bool {
    // The kernel's constants for those two.
    const INODES: [u64; 2] = [0xEFFF_FFFD, 0xEFFF_FFFC];
    fs::metadata(format!("/proc/self/ns/{kind}")).is_ok_and(|it| INODES.contains(&it.ino()))
}
