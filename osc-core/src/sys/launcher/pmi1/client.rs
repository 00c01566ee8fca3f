//! A rank's end of PMI-1.

#![allow(unsafe_code)]

use std::fs;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd, ioctl_fionbio};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::line::Line;
use super::{Channel, GONE, LOCAL_STORE, mapping};
use crate::Result;
use crate::error::{ensure, error};
use crate::sys::launcher::environment::required;
use crate::sys::launcher::store::{Identity, Store};

/// Slurm allows 1,024 bytes for a whole line, whatever it says of values.
const MAX_VALUE: usize = 800;

/// How long a process that is exiting waits for its launcher's acknowledgement.
const FAREWELL: Duration = Duration::from_secs(10);

pub(crate) struct Client {
    channel: Channel<&'static UnixStream>,
    store: String,
}

impl Client {
    pub(in crate::sys::launcher) fn connect() -> Result<(Box<dyn Store>, Identity)> {
        let (rank, size) = (required("PMI_RANK")?, required("PMI_SIZE")?);
        let channel = Channel::new(inherited(required("PMI_FD")?)?);
        let mut client = Self { channel, store: String::new() };

        let hello = Line::new("init").with("pmi_version", 1).with("pmi_subversion", 1);
        client.call(&hello, "response_to_init")?;
        let limits = client.call(&Line::new("get_maxes"), "maxes")?;
        // The limit counts a terminating zero, and a byte takes two digits.
        let capacity = limits.field("vallen_max").unwrap_or(0).min(MAX_VALUE).saturating_sub(1) / 2;
        ensure!(capacity >= 2, Launcher, "the launcher has no room for values: `{limits}`");
        let named = client.call(&Line::new("get_my_kvsname"), "my_kvsname")?;
        client.store = named.field("kvsname").ok_or_else(|| incomplete(&named))?;
        let launcher = if client.store == LOCAL_STORE { "local" } else { "pmi1" };
        Ok((Box::new(client), Identity { rank, size, launcher, capacity }))
    }

    /// Sends a request and returns its reply, which must be a successful `expected`.
    fn call(&mut self, request: &Line, expected: &str) -> Result<Line> {
        let command = request.command();
        let reply = self.channel.send(request).and_then(|()| self.channel.receive());
        let reply =
            reply.map_err(|why| error!(Launcher, "lost the launcher in PMI {command}: {why}"))?;
        if let Some(rank) = reply.field(GONE) {
            let error = error!(PeerFailed, "rank {rank} ended while the others waited for it");
            return Err(error.caused_by(rank));
        }
        ensure!(
            reply.command() == expected && reply.field::<String>("rc").is_none_or(|rc| rc == "0"),
            Launcher,
            "the launcher answered PMI {command} with `{reply}`"
        );
        Ok(reply)
    }

    fn about(&self, command: &str, key: &str) -> Line {
        Line::new(command).with("kvsname", &self.store).with("key", key)
    }
}

impl Store for Client {
    fn host_ranks(&mut self, me: Identity) -> Option<Vec<usize>> {
        let reply = self.call(&self.about("get", "PMI_process_mapping"), "get_result").ok()?;
        mapping::host_ranks(&reply.field::<String>("value")?, me.rank, me.size)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.call(&self.about("put", key).with("value", hex::encode(value)), "put_result").map(drop)
    }

    fn fence(&mut self) -> Result<()> {
        self.call(&Line::new("barrier_in"), "barrier_out").map(drop)
    }

    fn get(&mut self, _rank: usize, key: &str) -> Result<Vec<u8>> {
        let reply = self.call(&self.about("get", key), "get_result")?;
        let value = reply.field::<String>("value").and_then(|digits| hex::decode(digits).ok());
        value.ok_or_else(|| incomplete(&reply))
    }

    fn is_lost(&self) -> bool {
        let mut socket = [PollFd::from_borrowed_fd(self.channel.socket(), PollFlags::RDHUP)];
        let _ = poll(&mut socket, Some(&Timespec::default()));
        socket[0].revents().intersects(PollFlags::RDHUP | PollFlags::HUP)
    }

    fn finalize(&mut self) {
        // The process is exiting: there is nobody to tell of a failure.
        let _ = set_socket_timeout(self.channel.socket(), Timeout::Recv, Some(FAREWELL));
        let _ = self.call(&Line::new("finalize"), "finalize_ack");
    }

    fn abort(&mut self) {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        // The launcher may kill this process before `exit` gets to the C library's buffer.
        // SAFETY: the stream stays valid until the exit hooks have run.
        unsafe { libc::fflush(stdout) };
        // If a rank merely exits with 0, MPICH's launcher kills the others yet may report success.
        let _ = self.channel.send(&Line::new("abort").with("exitcode", 1));
    }
}

fn incomplete(reply: &Line) -> crate::Error {
    error!(Launcher, "the launcher's PMI reply `{reply}` lacks a valid value")
}

/// Takes up the socket that the launcher left open at `fd`.
fn inherited(fd: RawFd) -> Result<&'static UnixStream> {
    let file = fs::metadata(format!("/proc/self/fd/{fd}"));
    ensure!(
        file.is_ok_and(|file| file.file_type().is_socket()),
        Launcher,
        "PMI_FD={fd} is not an open socket: a wrapper closed it, or a rank started this process"
    );
    // SAFETY: it is open, the launcher gave it to the process for life, and it is leaked, so we never close it.
    let socket = &*Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(fd) }));
    // A child that kept the socket open would hide this rank's death from the launcher.
    fcntl_setfd(socket, FdFlags::CLOEXEC)
        .and_then(|()| ioctl_fionbio(socket, false))
        .map_err(|why| error!(Launcher, "cannot set up PMI_FD={fd}: {why}"))?;
    Ok(socket)
}
