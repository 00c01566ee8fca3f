//! The Unix sockets of links within a node. One hands over a ring, wakes its reader, and closes when
//! its process dies. Their names are abstract, so nothing outlives an agent.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};

use crate::sys::fork;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// No call on it waits.
pub(super) struct Socket(pub OwnedFd);

fn name(agent: u64) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("osc-agent-{agent:016x}").as_bytes())
}

impl Socket {
    fn new() -> Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Self::guarded)
    }

    fn guarded(socket: OwnedFd) -> Self {
        fork::close_in_children(socket.as_raw_fd());
        Self(socket)
    }

    pub fn listen(agent: u64) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket.0, &name(agent)?)?;
        net::listen(&socket.0, i32::MAX).map(|()| socket)
    }

    pub fn accept(&self) -> Result<Self> {
        net::accept_with(&self.0, FLAGS).map(Self::guarded)
    }

    /// Anyone can take the name of an agent that has ended, so only a process of its `user` will do.
    pub fn connect(agent: u64, user: u32) -> Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket.0, &name(agent)?)?;
        let listener = net::sockopt::socket_peercred(&socket.0)?.uid.as_raw();
        if listener == user { Ok(socket) } else { Err(Errno::CONNREFUSED) }
    }

    pub fn send_file(&self, bytes: &[u8], file: BorrowedFd<'_>) -> Result<()> {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The file, if one came with the message whose start now fills `bytes`.
    pub fn receive_file(&self, bytes: &mut [u8]) -> Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        }))
    }

    /// If this fails, the peer has a wake-up waiting already, or is gone.
    pub fn wake_peer(&self) {
        let _ = net::send(&self.0, &[0], SendFlags::NOSIGNAL);
    }

    /// Takes one wake-up, and says whether the peer is still there.
    pub fn take_wakeup(&self) -> bool {
        matches!(net::recv(&self.0, &mut [0], RecvFlags::empty()), Ok((1.., _)) | Err(Errno::AGAIN))
    }
}
