//! Removing the files that UCX left in shared memory when a process was killed.
//!
//! UCX gives each segment a name, and removes that a moment later or, where ranks open each other's
//! segments by name, when it is done.

use std::env;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The `fcntl` command that chooses the signal for a file's events.
const F_SETSIG: libc::c_int = 10;

/// Where UCX keeps those files.
pub(crate) fn folder() -> PathBuf {
    env::var_os("UCX_POSIX_DIR").map_or("/dev/shm".into(), PathBuf::from)
}

/// Removes those of this user's that no process has open or mapped.
pub(crate) fn remove() {
    for entry in fs::read_dir(folder()).into_iter().flatten().flatten() {
        let is_segment = entry.file_name().as_encoded_bytes().starts_with(b"ucx_shm_posix_");
        if is_segment && is_abandoned(&entry.path()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The kernel grants a write lease only to a file's owner, and only if nothing else refers to it.
fn is_abandoned(path: &Path) -> bool {
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let Ok(file) = File::options().read(true).custom_flags(flags).open(path) else { return false };
    // An empty file may be so new that its maker's `open` has not returned.
    let is_old = |it: &fs::Metadata| {
        it.modified()
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(10)))
    };
    // Whoever opens the file during the lease has a signal sent here. SIGURG ends no process.
    // SAFETY: the descriptor is open, and both commands take an integer.
    file.metadata().is_ok_and(|it| it.len() != 0 || is_old(&it))
        && unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
                && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
        }
}
