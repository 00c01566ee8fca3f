//! The first contact of two workers, which keeps one's death from crashing the other.
//!
//! UCX pairs two endpoints when one has a message that is long or cannot go at once. If the sender
//! has died by the time that request is read, and the receiver has no working endpoint to it, UCX
//! crashes the receiver: 1.13 over TCP, and 1.22 over shared memory. So each side makes its
//! endpoint, waits until it works and greets the other in short messages, and all else is held back
//! until both have.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::Port;
use crate::memory::racy;
use crate::runtime::Cause;
use crate::runtime::message::{Address, ENVELOPE, Envelope, Resumed, system};
use crate::settings::WORKER_LIMIT;
use crate::sys::limits::Limit;
use crate::ucp::{self, Endpoint};

/// With its envelope, this much of an address is a short message on every transport.
const PIECE: usize = 56;
/// No worker's address comes near this length.
const LONGEST_ADDRESS: usize = 1 << 20;

/// A port's connection to another worker.
#[derive(Clone, Copy)]
pub(super) enum Link {
    /// Both sides have greeted.
    Open(Endpoint),
    Made(Endpoint),
    Unreachable,
}

impl Link {
    #[inline]
    pub fn endpoint(self) -> Option<Endpoint> {
        match self {
            Self::Open(endpoint) | Self::Made(endpoint) => Some(endpoint),
            Self::Unreachable => None,
        }
    }
}

/// A first contact that is under way.
#[derive(Default)]
pub(super) struct Greeting {
    /// A flush of the new endpoint, which ends when that works.
    connecting: Option<ucp::Request>,
    sent: bool,
    /// The peer's address, which is empty for a receive worker, and the bytes of it yet to come.
    heard: Option<(Vec<u8>, usize)>,
    /// Whole messages, in the order sent.
    held: Vec<Vec<u8>>,
}

impl Port {
    /// Keeps a copy of `message` and `lent` until the link to `to` is open.
    ///
    /// # Safety
    ///
    /// `lent` is valid for reading.
    #[cold]
    pub(super) unsafe fn hold(&self, to: Address, message: &[u8], lent: Option<*const [u8]>) {
        let mut whole = message.to_vec();
        if let Some(lent) = lent {
            whole.resize(message.len() + lent.len(), 0);
            // SAFETY: the caller vouches for the source, and there is room for it.
            unsafe { racy::copy(lent.cast(), whole[message.len()..].as_mut_ptr(), lent.len()) };
        }
        self.greetings.borrow_mut().entry(to).or_default().held.push(whole);
        self.watch(system::HELLO);
    }

    /// Files a piece of a greeting, unless it is malformed. The answer has to wait: connecting back
    /// while UCX 1.13 reads a TCP connection crashes it.
    #[cold]
    pub(super) fn hear_greeting(&self, envelope: Envelope, piece: &[u8]) -> Option<()> {
        let (offset, len) = (envelope.sequence as usize, envelope.ticket as usize);
        (len <= LONGEST_ADDRESS && (envelope.from.worker as usize) < WORKER_LIMIT).then_some(())?;
        self.watch(system::HELLO);
        let mut greetings = self.greetings.borrow_mut();
        let heard = &mut greetings.entry(envelope.from).or_default().heard;
        let (address, missing) = heard.get_or_insert_with(|| (vec![0; len], len));
        address.get_mut(offset..)?.get_mut(..piece.len())?.copy_from_slice(piece);
        *missing = missing.checked_sub(piece.len())?;
        Some(())
    }

    /// Takes each greeting as far as it will go.
    #[cold]
    pub(super) fn resume_greetings(&self) -> Resumed {
        // None is added meanwhile: only a send to this very worker is delivered at once.
        let (mut greetings, mut advanced) = (self.greetings.take(), false);
        greetings.retain(|&to, greeting| {
            let resumed = self.resume_greeting(to, greeting);
            advanced |= resumed != Resumed::Stuck;
            resumed != Resumed::Done
        });
        let done = greetings.is_empty();
        self.greetings.replace(greetings);
        Resumed::new(done, advanced)
    }

    fn resume_greeting(&self, to: Address, greeting: &mut Greeting) -> Resumed {
        let heard = greeting.heard.as_ref().filter(|(_, missing)| *missing == 0);
        let known = self.links.borrow().get(&to).copied();
        let link = match (known, heard) {
            (Some(link), _) => link,
            (None, _) if to.worker == 0 => self.connect_to_receiver(to.rank as usize),
            (None, Some((address, _))) => self.connect(to, address),
            (None, None) => return Resumed::Stuck,
        };
        let Link::Made(endpoint) = link else { return Resumed::Done };
        let advanced = !greeting.sent && self.works(to, endpoint, &mut greeting.connecting);
        if advanced {
            self.greet(to, endpoint);
            greeting.sent = true;
        }
        if !greeting.sent || heard.is_none() {
            return Resumed::new(false, advanced);
        }
        self.links.borrow_mut().insert(to, Link::Open(endpoint));
        self.has_new_links.set(true);
        self.runtime.progress.has_new_links.store(true, Relaxed);
        for mut message in mem::take(&mut greeting.held) {
            // SAFETY: nothing is lent.
            unsafe { self.transmit(to, endpoint, &mut message, None) };
        }
        Resumed::Done
    }

    /// Whether a new endpoint can send at once, or never will.
    fn works(&self, to: Address, endpoint: Endpoint, flush: &mut Option<ucp::Request>) -> bool {
        if flush.is_none() {
            // SAFETY: this port's worker is locked, and the port drops the request before it.
            *flush =
                unsafe { endpoint.flush() }.inspect_err(|&why| self.lost(to, why)).ok().flatten();
        }
        flush.take_if(|flush| flush.outcome().is_some());
        flush.is_none()
    }

    fn greet(&self, to: Address, endpoint: Endpoint) {
        let address = match self.own.worker {
            0 => Vec::new(),
            _ => match self.ucp.address(self.runtime.topology.reach(to.rank as usize)) {
                Ok(address) => address,
                Err(error) => return self.lost(to, error),
            },
        };
        let mut message = self.buffer();
        for offset in (0..address.len().max(1)).step_by(PIECE) {
            let (from, sequence, ticket) = (self.own, offset as u32, address.len() as u32);
            let envelope = Envelope { from, to: system::HELLO, reply_to: 0, sequence, ticket };
            message[..ENVELOPE].copy_from_slice(bytemuck::bytes_of(&envelope));
            message.extend_from_slice(&address[offset..address.len().min(offset + PIECE)]);
            // SAFETY: nothing is lent.
            unsafe { self.transmit(to, endpoint, &mut message, None) };
        }
        self.recycle(message);
    }

    #[cold]
    pub(super) fn connect_to_receiver(&self, rank: usize) -> Link {
        self.connect(Address::receiver(rank), &self.runtime.topology.peers[rank].address)
    }

    fn connect(&self, to: Address, address: &[u8]) -> Link {
        if to != self.own && !self.runtime.has_room_for_connection() {
            self.runtime.fail(self.runtime.topology.rank, Cause::Exhausted(Limit::Descriptors), "");
            return Link::Unreachable;
        }
        // SAFETY: the address is one that a rank of this job got from UCX; see `OwnedPort::new`.
        let link = match unsafe { self.ucp.connect(address, self.into()) } {
            Ok(endpoint) if to == self.own => Link::Open(endpoint),
            Ok(endpoint) => Link::Made(endpoint),
            Err(status) => {
                self.runtime.suspect(to.rank as usize, Cause::NoRoute, status.to_string());
                Link::Unreachable
            }
        };
        self.links.borrow_mut().insert(to, link);
        link
    }
}
