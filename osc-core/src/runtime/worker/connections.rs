//! A worker's endpoints, and the messages that it sends through them.
//!
//! A failure to send is the job's, so it is reported to whoever waits and not to the sender.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use rustc_hash::FxHashMap;

use super::handshake::Handshake;
use crate::memory::racy;
use crate::runtime::message::{Address, ENVELOPE, Envelope, HandlerId, Resumed, system};
use crate::runtime::stats::Count;
use crate::runtime::{Cause, Runtime, budget};
use crate::sys::limits::Limit;
use crate::sys::ucp::{self, Alert, Alerts, Borrowed, Endpoint, Status};

/// The most bytes in a worker's spare buffers: the batches that one channel may have in flight.
const SPARE_BYTES: usize = 2 << 20;

/// Its fields are dropped in order: requests before UCX's worker, and the buffers after it.
pub(crate) struct Connections {
    pub own: Address,
    links: RefCell<FxHashMap<Address, Link>>,
    has_new_links: Cell<bool>,
    handshakes: RefCell<FxHashMap<Address, Handshake>>,
    /// The sends that UCX has not finished, each with its message.
    sends: RefCell<Vec<(ucp::Request, Vec<u8>, SendId)>>,
    send_count: Cell<u64>,
    /// Whether there are any of those, or of the handshakes.
    is_busy: Cell<bool>,
    pub ucp: ucp::Worker,
    pub alerts: Alerts,
    alert: Box<Alert>,
    /// Buffers to use again, and their bytes.
    spare: RefCell<(Vec<Vec<u8>>, usize)>,
    pub(super) runtime: Arc<Runtime>,
}

/// A connection to another worker.
#[derive(Clone, Copy)]
pub(super) enum Link {
    /// The handshake is over.
    Open(Endpoint),
    Made(Endpoint),
    Unreachable,
}

impl Link {
    #[inline]
    fn endpoint(self) -> Option<Endpoint> {
        match self {
            Self::Open(endpoint) | Self::Made(endpoint) => Some(endpoint),
            Self::Unreachable => None,
        }
    }
}

/// Names an unfinished send of one worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SendId(u64);

impl Connections {
    /// The id of the alert that a finished send raises. No handler has it.
    pub(super) const ALERT: HandlerId = system::HELLO;

    pub(super) fn new(runtime: Arc<Runtime>, own: Address, ucp: ucp::Worker) -> Self {
        let (links, has_new_links, handshakes, sends, send_count, is_busy, spare) =
            Default::default();
        let alerts = Alerts::default();
        let alert = alerts.alert(Self::ALERT);
        Self {
            own,
            links,
            has_new_links,
            handshakes,
            sends,
            send_count,
            is_busy,
            ucp,
            alerts,
            alert,
            spare,
            runtime,
        }
    }

    /// A buffer for a message, holding only the room for its envelope.
    #[inline]
    pub fn buffer(&self) -> Vec<u8> {
        let (spare, bytes) = &mut *self.spare.borrow_mut();
        let mut buffer = spare.pop().unwrap_or_default();
        *bytes -= buffer.capacity();
        buffer.clear();
        buffer.extend_from_slice(&[0; ENVELOPE]);
        buffer
    }

    #[inline]
    pub fn recycle(&self, buffer: Vec<u8>) {
        let (spare, bytes) = &mut *self.spare.borrow_mut();
        if *bytes < SPARE_BYTES {
            *bytes += buffer.capacity();
            spare.push(buffer);
        }
    }

    /// Sends a message that is made of `parts` and wants no reply.
    pub fn post(&self, to: Address, handler: HandlerId, parts: &[&[u8]]) {
        let mut message = self.buffer();
        parts.iter().for_each(|part| message.extend_from_slice(part));
        self.send(to, Envelope { to: handler, ..Default::default() }, &mut message, None);
        self.recycle(message);
    }

    /// Sends `message` and then `tail` under `envelope`, and leaves `message` as
    /// [`buffer`](Self::buffer) would. Returns an id if UCX still needs the tail.
    #[inline]
    pub fn send(
        &self,
        to: Address,
        envelope: Envelope,
        message: &mut Vec<u8>,
        tail: Option<Borrowed>,
    ) -> Option<SendId> {
        self.address(envelope, message);
        if !matches!(envelope.to, system::PING | system::PONG) {
            self.runtime.stats.count(Count::Messages);
        }
        match self.link(to) {
            Some(Link::Open(endpoint)) => self.transmit(to, endpoint, message, tail),
            _ => self.send_first(to, message, tail),
        }
    }

    /// Writes `envelope`, with this worker for its sender, at the front of `message`.
    #[inline(always)]
    pub(super) fn address(&self, envelope: Envelope, message: &mut [u8]) {
        let envelope = Envelope { from: self.own, ..envelope };
        message[..ENVELOPE].copy_from_slice(bytemuck::bytes_of(&envelope));
    }

    /// Keeps a copy of a message until the handshake is over. A worker needs none with itself.
    #[cold]
    fn send_first(
        &self,
        to: Address,
        message: &mut Vec<u8>,
        tail: Option<Borrowed>,
    ) -> Option<SendId> {
        if to != self.own {
            let mut whole = message.clone();
            if let Some(tail) = tail.map(Borrowed::get) {
                whole.resize(message.len() + tail.len(), 0);
                // SAFETY: borrowed bytes are valid, and there is room for them.
                unsafe { racy::copy(tail.cast(), whole[message.len()..].as_mut_ptr(), tail.len()) };
            }
            self.with_handshake(to, |handshake| handshake.held.push(whole));
        } else if let Some(endpoint) = self.endpoint(to) {
            return self.transmit(to, endpoint, message, tail);
        }
        message.truncate(ENVELOPE);
        None
    }

    /// Hands UCX a message whose envelope is filled in. `endpoint` is that of the link to `to`.
    #[inline(always)]
    pub(super) fn transmit(
        &self,
        to: Address,
        endpoint: Endpoint,
        message: &mut Vec<u8>,
        tail: Option<Borrowed>,
    ) -> Option<SendId> {
        // SAFETY: the worker is locked. If UCX still needs the message, `sends` keeps it.
        let started = unsafe {
            match tail {
                None => endpoint.send(message, &self.alert),
                Some(tail) => endpoint.send_joined(message, tail, &self.alert),
            }
        };
        match started {
            Ok(Some(request)) => return tail.and(Some(self.keep_send(request, message))),
            Err(status) => self.lost(to, status),
            Ok(None) => {}
        }
        message.truncate(ENVELOPE);
        None
    }

    #[inline(never)]
    fn keep_send(&self, request: ucp::Request, message: &mut Vec<u8>) -> SendId {
        let (id, bytes) = (SendId(self.send_count.get()), mem::replace(message, self.buffer()));
        self.send_count.set(id.0 + 1);
        self.runtime.workers.unsent.fetch_add(bytes.capacity(), Relaxed);
        self.sends.borrow_mut().push((request, bytes, id));
        self.is_busy.set(true);
        id
    }

    pub fn has_finished(&self, id: SendId) -> bool {
        self.sends.borrow().binary_search_by_key(&id.0, |send| send.2.0).is_err()
    }

    /// Takes back the buffers of finished sends, and says whether there were any.
    pub(super) fn reap_sends(&self) -> bool {
        let (mut sends, mut reaped) = (self.sends.borrow_mut(), false);
        // A send that failed has also reported its endpoint, which names the peer.
        for (_, bytes, _) in sends.extract_if(.., |(request, ..)| request.outcome().is_some()) {
            self.runtime.workers.unsent.fetch_sub(bytes.capacity(), Relaxed);
            self.recycle(bytes);
            reaped = true;
        }
        reaped
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.get()
    }

    fn with_handshake<R>(&self, peer: Address, work: impl FnOnce(&mut Handshake) -> R) -> R {
        self.is_busy.set(true);
        work(self.handshakes.borrow_mut().entry(peer).or_default())
    }

    /// Files a piece of a peer's handshake, unless it is malformed. The answer has to wait:
    /// connecting back while UCX 1.13 reads a TCP connection crashes it.
    #[cold]
    pub(super) fn hear_hello(&self, envelope: Envelope, piece: &[u8]) -> Option<()> {
        self.with_handshake(envelope.from, |handshake| handshake.hear(envelope, piece))
    }

    /// Takes each handshake as far as it will go, and says whether any advanced.
    pub(super) fn resume_handshakes(&self) -> bool {
        // None is added meanwhile: only a send to this very worker is delivered at once.
        let (mut handshakes, mut advanced) = (self.handshakes.take(), false);
        handshakes.retain(|&peer, handshake| {
            let resumed = handshake.resume(self, peer);
            advanced |= resumed != Resumed::Stuck;
            resumed != Resumed::Done
        });
        self.is_busy.set(!handshakes.is_empty() || !self.sends.borrow().is_empty());
        self.handshakes.replace(handshakes);
        advanced
    }

    #[inline]
    pub(super) fn link(&self, to: Address) -> Option<Link> {
        self.links.borrow().get(&to).copied()
    }

    pub(super) fn open_link(&self, to: Address, endpoint: Endpoint) {
        self.links.borrow_mut().insert(to, Link::Open(endpoint));
        self.note_new_link();
    }

    /// Has children kept from the worker's new sockets soon.
    pub fn note_new_link(&self) {
        self.has_new_links.set(true);
        self.runtime.workers.has_new_connections.store(true, Relaxed);
    }

    /// Starts a flush of a link's endpoint, for a handshake to keep.
    pub(super) fn flush(&self, to: Address, endpoint: Endpoint) -> Option<ucp::Request> {
        // SAFETY: the worker is locked, and both it and the alert outlive the handshakes.
        unsafe { endpoint.flush(&self.alert) }.inspect_err(|&why| self.lost(to, why)).ok()?
    }

    /// The endpoint to a receive worker, with which there may have been no handshake.
    #[inline]
    pub fn endpoint(&self, to: Address) -> Option<Endpoint> {
        self.link(to).unwrap_or_else(|| self.connect_to_receiver(to)).endpoint()
    }

    pub fn transports(&self, rank: usize) -> Vec<String> {
        let endpoint = self.endpoint(Address::receiver(rank));
        // SAFETY: the worker is locked.
        endpoint.map(|it| unsafe { it.transports() }).unwrap_or_default()
    }

    #[cold]
    pub(super) fn connect_to_receiver(&self, to: Address) -> Link {
        let mut addresses = self.runtime.topology.peer(to.rank as usize).addresses();
        let address = to.receiver_number().and_then(|number| addresses.nth(number));
        address.map_or(Link::Unreachable, |address| self.connect(to, address))
    }

    /// `address` is the one that the worker `to` has sent.
    pub(super) fn connect(&self, to: Address, address: &[u8]) -> Link {
        let Runtime { health, stats, topology, workers, .. } = &*self.runtime;
        // UCX 1.13 aborts unless each worker could make one more connection.
        if to != self.own && !budget::has_descriptors(1 + workers.all().count()) {
            health.fail(topology.rank, Cause::Exhausted(Limit::Descriptors), "");
            return Link::Unreachable;
        }
        stats.count(Count::Connections);
        // SAFETY: a rank of this job got the address from UCX, and ranks trust each other.
        let link = match unsafe { self.ucp.connect(address, false) } {
            Ok(endpoint) if to == self.own => Link::Open(endpoint),
            Ok(endpoint) => Link::Made(endpoint),
            Err(status) => {
                health.suspect(to.rank as usize, Cause::NoRoute, status.to_string());
                Link::Unreachable
            }
        };
        self.links.borrow_mut().insert(to, link);
        link
    }

    /// Keeps the connections that are new from the process's children.
    pub fn guard(&self) {
        if self.has_new_links.take() {
            self.ucp.guard_connections();
        }
    }

    /// Notes that the connection to `peer` does not work.
    #[cold]
    pub fn lost(&self, peer: Address, why: impl fmt::Display) {
        self.runtime.health.suspect(peer.rank as usize, Cause::Unreachable, why.to_string());
    }

    pub(super) fn disconnected(&self, endpoint: Endpoint, status: Status) {
        let links = self.links.borrow();
        if let Some((&peer, _)) = links.iter().find(|link| link.1.endpoint() == Some(endpoint)) {
            self.lost(peer, status);
        }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        // UCX may read these until its worker is destroyed.
        self.spare.get_mut().0.extend(self.sends.get_mut().drain(..).map(|send| send.1));
    }
}
