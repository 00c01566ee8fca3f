//! One spawned process, which outlives neither its handle nor the spawner.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::sys::launcher::pmi1::Channel;

pub(super) struct Rank {
    pub process: Child,
    /// Does not block. `None` once either side has hung up.
    pub channel: Option<Channel<UnixStream>>,
    pub status: Option<ExitStatus>,
}

impl Rank {
    /// The process is killed when the calling thread ends.
    pub(super) fn start(mut command: Command, rank: usize, size: usize) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        command
            .env("PMI_FD", theirs.as_raw_fd().to_string())
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", size.to_string());
        if rank != 0 {
            command.stdin(Stdio::null());
        }
        let spawner = getpid();
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The signal does not come for a parent that has died already.
            if getppid() != Some(spawner) {
                return Err(Errno::SRCH.into());
            }
            Ok(fcntl_setfd(&theirs, FdFlags::empty())?)
        };
        // SAFETY: `prepare` makes system calls only: it neither allocates nor locks.
        let process = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { process, channel: Some(Channel::new(ours)), status: None })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // Both do nothing to a process that has been waited for.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
