//! Finding UCX's sockets, which it lets every child process inherit and has no call to list.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::RawFd;

use crate::sys::fork;

/// Makes `call`, and keeps the sockets that it leaves listening from children.
pub(super) fn guard_listeners<R>(call: impl FnOnce() -> R) -> R {
    let before = open_descriptors();
    let result = call();
    for &descriptor in open_descriptors().difference(&before) {
        // Others may be the program's, opened by another thread meanwhile.
        if is_listening(descriptor) && flags(descriptor) == 0 {
            fork::close_in_children(descriptor);
        }
    }
    result
}

/// Keeps from children the sockets in the epoll set `events`, and those in the sets that it holds.
pub(super) fn guard_connections(events: RawFd) {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{events}")).unwrap_or_default();
    let member = |line: &str| line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok();
    for member in info.lines().filter_map(member) {
        if !fork::close_in_children(member) {
            guard_connections(member);
        }
    }
}

/// The listing's own descriptor is left out, since whatever is opened next will have its number.
fn open_descriptors() -> BTreeSet<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    listed.into_iter().filter(|&it| flags(it) != -1).collect()
}

/// -1 if it is not open, and 0 unless it is close-on-exec, as most programs' sockets are.
fn flags(descriptor: RawFd) -> libc::c_int {
    // SAFETY: the call takes any number, and changes nothing.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) }
}

fn is_listening(descriptor: RawFd) -> bool {
    let (mut listens, mut len) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    let value: *mut libc::c_int = &mut listens;
    // SAFETY: the value is as long as is said, and the call takes any number.
    unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, value.cast(), &mut len)
    };
    listens != 0
}
