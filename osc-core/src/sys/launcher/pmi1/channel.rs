//! Lines over a socket, for both ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{read, retry_on_intr};
use rustix::net::{SendFlags, send};

use super::line::{Decoder, Line};

pub(crate) struct Channel<S> {
    socket: S,
    decoder: Decoder,
}

impl<S: AsFd> Channel<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket, decoder: Decoder::default() }
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(crate) fn send(&self, line: &Line) -> io::Result<()> {
        let text = format!("{line}\n");
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // The program need not ignore SIGPIPE, and a closed peer must not kill it.
            rest = &rest[retry_on_intr(|| send(&self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    /// Reads a line. After `WouldBlock` it can be called again, and nothing is lost.
    pub(crate) fn receive(&mut self) -> io::Result<Line> {
        let mut buffer = [0; 2048];
        loop {
            if let Some(line) = self.decoder.next_line().map_err(io::Error::other)? {
                return Ok(line);
            }
            match retry_on_intr(|| read(&self.socket, &mut buffer))? {
                0 => return Err(io::Error::other("the connection was closed")),
                count => self.decoder.feed(&buffer[..count]),
            }
        }
    }
}
