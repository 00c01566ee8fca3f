//! What this process's own TCP sockets have received.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

/// The bytes by socket, since UCX closes one of two connections that cross.
pub struct Received(HashMap<PathBuf, u64>);

impl Received {
    pub fn now() -> Result<Self> {
        let count = |entry: fs::DirEntry| {
            let descriptor = entry.file_name().to_str()?.parse().ok()?;
            // Linux's `tcp_info`, whose 17th word is `tcpi_bytes_received`.
            let (mut info, mut len) = ([0u64; 17], 8 * 17);
            let (level, place) = (libc::IPPROTO_TCP, info.as_mut_ptr().cast());
            // SAFETY: `info` has `len` bytes. On anything but a TCP socket the call only fails.
            unsafe { libc::getsockopt(descriptor, level, libc::TCP_INFO, place, &mut len) };
            Some((fs::read_link(entry.path()).ok()?, info[16]))
        };
        Ok(Self(fs::read_dir("/proc/self/fd")?.flatten().filter_map(count).collect()))
    }

    /// The bytes that the sockets which are open now have received since.
    pub fn growth(&self) -> Result<u64> {
        let before = |socket| self.0.get(socket).copied().unwrap_or(0);
        let now = Self::now()?;
        Ok(now.0.iter().map(|(socket, bytes)| bytes.saturating_sub(before(socket))).sum())
    }
}
