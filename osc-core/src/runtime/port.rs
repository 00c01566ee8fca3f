//! What a worker's lock guards: the UCP worker, its endpoints, its unfinished sends and those who
//! receive its messages.
//!
//! UCX calls back into a port from its progress, and from a send to itself. So all methods take
//! `&self`, and none keeps a cell mutably borrowed across a call into UCX.

#![allow(unsafe_code)]

mod greeting;
mod hatches;

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, mem};

use rustc_hash::FxHashMap;

use self::greeting::{Greeting, Link};
use self::hatches::Hatches;
use super::message::{Address, ENVELOPE, Envelope, Resumed, Subscriber, Token, system};
use super::{Cause, Runtime};
use crate::memory::racy;
use crate::ucp::{self, Endpoint, Status};
use crate::{Result, wire};

pub(crate) struct Port {
    own: Address,
    links: RefCell<FxHashMap<Address, Link>>,
    has_new_links: Cell<bool>,
    /// Counts the messages that have arrived.
    pub(super) arrivals: Cell<u32>,
    greetings: RefCell<FxHashMap<Address, Greeting>>,
    hatches: Hatches,
    sending: RefCell<Vec<(ucp::Request, Vec<u8>, Loan)>>,
    loans: Cell<u64>,
    subscribers: RefCell<FxHashMap<Token, Arc<dyn Subscriber>>>,
    next_token: Cell<Token>,
    watched: RefCell<Vec<Token>>,
    ucp: ucp::Worker,
    /// Declared after `ucp`: at the end it holds buffers that UCX may read until it is destroyed.
    spare: RefCell<Vec<Vec<u8>>>,
    pub runtime: Arc<Runtime>,
}

/// Names an unfinished send of one port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Loan(u64);

/// The one owner of a [`Port`], which keeps it where UCX's callbacks expect it.
pub(super) struct OwnedPort(Rc<Port>);

// SAFETY: the `Rc` is never cloned, and what the port holds may move with its worker.
unsafe impl Send for OwnedPort {}

impl OwnedPort {
    pub fn new(runtime: Arc<Runtime>, index: usize, ucp: ucp::Worker) -> Result<Self> {
        let port = Rc::new(Port {
            own: Address { rank: runtime.topology.rank as u32, worker: index as u32 },
            links: Default::default(),
            has_new_links: Default::default(),
            arrivals: Default::default(),
            greetings: Default::default(),
            hatches: Default::default(),
            sending: Default::default(),
            loans: Default::default(),
            subscribers: Default::default(),
            next_token: Cell::new(system::END),
            watched: Default::default(),
            ucp,
            spare: Default::default(),
            runtime,
        });
        // SAFETY: the port owns the worker and never moves. Destroying a worker makes no callback.
        unsafe { port.ucp.listen(NonNull::from(&*port)) }?;
        Ok(Self(port))
    }

    #[inline]
    pub fn port(&self) -> &Port {
        &self.0
    }

    /// Advances everything once and says whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let port = self.port();
        // A question is older than whatever its asker has sent through UCX since.
        let mut active = port.deliver_questions();
        // SAFETY: a callback has only the `Port`, so it cannot get here.
        active |= unsafe { port.ucp.progress() };
        active |= port.deliver_answers();
        if port.is_busy() { port.follow_up() | active } else { active }
    }

    pub fn arm(&mut self) -> Option<std::os::fd::RawFd> {
        self.port().ucp.arm()
    }
}

impl Port {
    /// Whether there is work that only further progress will finish.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.sending.borrow().is_empty() || !self.watched.borrow().is_empty()
    }

    pub fn subscribe(&self, subscriber: Arc<dyn Subscriber>) -> Token {
        let mut subscribers = self.subscribers.borrow_mut();
        loop {
            let token = self.next_token.get();
            self.next_token.set(token.checked_add(1).unwrap_or(system::END));
            if let std::collections::hash_map::Entry::Vacant(entry) = subscribers.entry(token) {
                entry.insert(subscriber);
                return token;
            }
        }
    }

    pub fn unsubscribe(&self, token: Token) {
        let subscriber = self.subscribers.borrow_mut().remove(&token);
        subscriber.inspect(|subscriber| subscriber.leave());
    }

    /// Has the subscriber's [`resume`](Subscriber::resume) called after each progress.
    pub fn watch(&self, token: Token) {
        let mut watched = self.watched.borrow_mut();
        if !watched.contains(&token) {
            watched.push(token);
        }
    }

    /// A buffer for a message, holding only the room for its envelope.
    #[inline]
    pub fn buffer(&self) -> Vec<u8> {
        let mut buffer = self.spare.borrow_mut().pop().unwrap_or_default();
        buffer.clear();
        buffer.extend_from_slice(&[0; ENVELOPE]);
        buffer
    }

    #[inline]
    pub fn recycle(&self, buffer: Vec<u8>) {
        /// Enough for the batches that one stream may have in flight.
        const KEPT: usize = 64;
        let mut spare = self.spare.borrow_mut();
        if spare.len() < KEPT {
            spare.push(buffer);
        }
    }

    /// Sends `message` under `envelope`, and leaves it as [`buffer`](Self::buffer) would. A failure
    /// is the job's, so it is reported to whoever waits and not here.
    #[inline]
    pub fn send(&self, to: Address, envelope: Envelope, message: &mut Vec<u8>) {
        // SAFETY: nothing is lent.
        unsafe { self.send_lending(to, envelope, message, None) };
    }

    /// As [`send`](Self::send), with `lent` after the message. Returns a loan if UCX still needs it.
    ///
    /// # Safety
    ///
    /// `lent` stays valid until the loan [is over](Self::is_over) or the runtime has ended.
    #[inline]
    pub unsafe fn send_lending(
        &self,
        to: Address,
        envelope: Envelope,
        message: &mut Vec<u8>,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        self.address(envelope, message);
        let link = self.links.borrow().get(&to).copied();
        // SAFETY: the caller's promise.
        unsafe {
            match link {
                Some(Link::Open(endpoint)) => self.transmit(to, endpoint, message, lent),
                _ => self.send_first(to, message, lent),
            }
        }
    }

    /// Writes `envelope`, with this worker for its sender, at the front of `message`.
    #[inline(always)]
    fn address(&self, envelope: Envelope, message: &mut [u8]) {
        let envelope = Envelope { from: self.own, ..envelope };
        message[..ENVELOPE].copy_from_slice(bytemuck::bytes_of(&envelope));
    }

    /// # Safety
    ///
    /// As for [`send_lending`](Self::send_lending).
    #[cold]
    unsafe fn send_first(
        &self,
        to: Address,
        message: &mut Vec<u8>,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        // SAFETY: the caller's promise.
        unsafe {
            if to != self.own {
                self.hold(to, message, lent);
            } else if let Some(endpoint) = self.endpoint(to.rank as usize) {
                return self.transmit(to, endpoint, message, lent);
            }
        }
        message.truncate(ENVELOPE);
        None
    }

    /// Hands UCX a message whose envelope is filled in.
    ///
    /// # Safety
    ///
    /// As for [`send_lending`](Self::send_lending), and `endpoint` is this port's.
    #[inline(always)]
    unsafe fn transmit(
        &self,
        to: Address,
        endpoint: Endpoint,
        message: &mut Vec<u8>,
        lent: Option<*const [u8]>,
    ) -> Option<Loan> {
        // SAFETY: this port's worker is locked. If UCX still needs the message, `sending` keeps it,
        // and the caller vouches for what is lent.
        let started = unsafe {
            match lent {
                None => endpoint.send(message),
                Some(lent) => endpoint.send_joined(message, lent),
            }
        };
        match started {
            Ok(Some(request)) => {
                let (loan, bytes) = (Loan(self.loans.get()), mem::replace(message, self.buffer()));
                self.loans.set(loan.0 + 1);
                self.sending.borrow_mut().push((request, bytes, loan));
                return lent.and(Some(loan));
            }
            Err(status) => self.lost(to, status),
            Ok(None) => {}
        }
        message.truncate(ENVELOPE);
        None
    }

    /// Whether UCX is done with the bytes of a loan.
    pub fn is_over(&self, loan: Loan) -> bool {
        self.sending.borrow().iter().all(|send| send.2 != loan)
    }

    /// Sends one of the runtime's own messages, made of `parts`, to `rank`.
    pub fn post(&self, rank: usize, to: Token, parts: &[&[u8]]) {
        let mut message = self.buffer();
        parts.iter().for_each(|part| message.extend_from_slice(part));
        self.send(Address::receiver(rank), Envelope { to, ..Default::default() }, &mut message);
        self.recycle(message);
    }

    /// The endpoint to the receive worker of `rank`, which may not have been greeted.
    #[inline]
    pub fn endpoint(&self, rank: usize) -> Option<Endpoint> {
        let known = self.links.borrow().get(&Address::receiver(rank)).copied();
        known.unwrap_or_else(|| self.connect_to_receiver(rank)).endpoint()
    }

    pub(super) fn transports(&self, rank: usize) -> Vec<String> {
        // SAFETY: this port's worker is locked.
        self.endpoint(rank).map(|endpoint| unsafe { endpoint.transports() }).unwrap_or_default()
    }

    #[inline]
    pub fn context(&self) -> &ucp::Context {
        &self.ucp.context
    }

    /// Keeps the connections that are new from the process's children.
    pub(super) fn guard_connections(&self) {
        if self.has_new_links.take() {
            self.ucp.guard_connections();
        }
    }

    /// Notes that the connection to `peer` does not work.
    #[cold]
    pub fn lost(&self, peer: Address, why: impl fmt::Display) {
        self.runtime.suspect(peer.rank as usize, Cause::Unreachable, why.to_string());
    }

    /// Reaps finished sends and resumes the watched subscribers.
    fn follow_up(&self) -> bool {
        let mut advanced = false;
        self.sending.borrow_mut().retain_mut(|(request, bytes, _)| {
            // A send that failed has also reported its endpoint, which names the peer.
            let finished = request.outcome().is_some();
            if finished {
                self.recycle(mem::take(bytes));
            }
            advanced |= finished;
            !finished
        });
        let mut at = 0;
        while let Some(token) = self.watched_at(at) {
            let resumed = match self.subscribers.borrow().get(&token) {
                Some(subscriber) => subscriber.resume(self),
                None if token == system::HELLO => self.resume_greetings(),
                None => Resumed::Done,
            };
            match resumed {
                Resumed::Done => {
                    self.watched.borrow_mut().swap_remove(at);
                    advanced = true;
                }
                resumed => {
                    advanced |= resumed == Resumed::Advanced;
                    at += 1;
                }
            }
        }
        advanced
    }

    fn watched_at(&self, at: usize) -> Option<Token> {
        self.watched.borrow().get(at).copied()
    }
}

impl ucp::Listener for Port {
    #[inline]
    fn received(&self, mut message: &[u8]) {
        // From shared memory, its start then arrives while its subscriber is being found.
        racy::prefetch_all(&message[..message.len().min(1024)]);
        self.arrivals.set(self.arrivals.get().wrapping_add(1));
        let runtime = &self.runtime;
        let Some(envelope) = wire::take::<Envelope>(&mut message) else { return };
        let rank = envelope.from.rank as usize;
        if rank >= runtime.topology.peers.len() {
            return;
        }
        match envelope.to {
            system::HELLO => {
                if self.hear_greeting(envelope, message).is_none() {
                    runtime.fail(rank, Cause::Garbled, "a malformed greeting");
                }
            }
            system::LETTER => {
                if runtime.mailbox.accept(message).is_none() {
                    runtime.fail(rank, Cause::Garbled, "a malformed part of a collective");
                }
            }
            system::PING => self.post(rank, system::PONG, &[]),
            system::PONG => runtime.liveness.heard(rank),
            system::FAILURE => runtime.hear_failure(wire::take(&mut message).unwrap_or(0)),
            system::NUDGE => {}
            token => match self.subscribers.borrow().get(&token) {
                Some(subscriber) => subscriber.deliver(self, envelope, message),
                None => runtime.fail(rank, Cause::Garbled, "a message for a window that is gone"),
            },
        }
    }

    fn disconnected(&self, endpoint: Endpoint, status: Status) {
        let links = self.links.borrow();
        if let Some((&peer, _)) = links.iter().find(|link| link.1.endpoint() == Some(endpoint)) {
            self.lost(peer, status);
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // Requests and keys go before the worker, buffers after it. The worker closes its endpoints.
        self.subscribers.get_mut().drain().for_each(|(_, subscriber)| subscriber.leave());
        self.greetings.get_mut().clear();
        self.spare.get_mut().extend(self.sending.get_mut().drain(..).map(|send| send.1));
    }
}
