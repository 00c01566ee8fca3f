//! Lines over a socket, for both ends.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, send};

use super::line::Line;

/// The longest line that is accepted. Launchers allow 1,024 bytes for a value.
const MAX_LINE: usize = 4096;

pub(crate) struct Channel<S> {
    socket: BufReader<S>,
    /// What has come of the next line.
    pending: Vec<u8>,
}

impl<S: AsFd + Read> Channel<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket: BufReader::new(socket), pending: Vec::new() }
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }

    pub(crate) fn send(&self, line: &Line) -> io::Result<()> {
        let text = format!("{line}\n");
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // The program need not ignore SIGPIPE, and a closed peer must not kill it.
            rest = &rest[retry_on_intr(|| send(self.socket(), rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    /// Reads a line. After `WouldBlock` it can be called again, and nothing is lost.
    pub(crate) fn receive(&mut self) -> io::Result<Line> {
        let room = MAX_LINE + 1 - self.pending.len();
        (&mut self.socket).take(room as u64).read_until(b'\n', &mut self.pending)?;
        let line = match std::mem::take(&mut self.pending) {
            bytes if bytes.ends_with(b"\n") => Line::parse(&bytes),
            bytes if bytes.len() > MAX_LINE => Err(format!("a line is over {MAX_LINE} bytes long")),
            _ => Err("the connection was closed".into()),
        };
        line.map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_line_may_come_in_pieces_and_a_bad_one_is_refused() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut channel = Channel::new(ours);
        let mut after = |bytes: &[u8]| theirs.write_all(bytes).and_then(|()| channel.receive());
        assert_eq!(after(b"cmd=get k").unwrap_err().kind(), io::ErrorKind::WouldBlock);
        assert_eq!(after(b"ey=a=b\ncmd=").unwrap(), Line::new("get").with("key", "a=b"));
        assert_eq!(after(b"put\n").unwrap(), Line::new("put"));
        let mut refusal = |bytes: &[u8]| after(bytes).unwrap_err().to_string();
        assert!(refusal(b"\xff\n").contains("UTF-8") && refusal(b"rc=0\n").contains("cmd="));
        assert!(!refusal(&[0; MAX_LINE]).contains("4096") && refusal(b"x\n").contains("4096"));
    }
}
