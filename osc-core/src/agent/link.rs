//! A link: the origin's or the owner's side of the protocol, joined to what carries its messages.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;

use super::frame::{Writer, garbled};
use super::network::{Connection, Head, Network};
use super::origin::Origin;
use super::owner::Owner;
use super::ring::Rings;
use super::socket::Socket;
use super::token::{self, Contact, Secret};
use crate::error::error;
use crate::memory::segment::SharedFile;
use crate::runtime::worker::WorkerState;
use crate::sys::ucp::Reach;
use crate::{Error, Result, wire};

/// The most messages each way in one poll, so that one link cannot hold up its worker's others.
const TURN: usize = 8;

/// What an origin first says. Over a network, its worker's address and a digest follow.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    pub secret: Secret,
    pub sender: u64,
    /// The id of the origin's worker, and how many links that had made before this one.
    pub worker: u64,
    pub generation: u64,
    /// How many endpoints it has made to this agent, with this link's.
    pub endpoints: u64,
}

pub(super) enum Side {
    Origin(Origin),
    Owner(Owner),
}

pub(super) enum Carrier {
    /// A socket whose greeting has yet to come.
    Accepted(Socket),
    Memory(Socket, Rings),
    Network(Connection),
}

pub(super) struct Link {
    pub side: Side,
    pub carrier: Carrier,
    /// The id of the owner's agent, or that of the origin's worker once it has greeted.
    pub peer: u64,
    /// Why it ends, as words that follow the peer's name. What has come is taken first.
    pub failure: Option<Error>,
    /// Whether each poll looks at it.
    pub is_awake: bool,
    /// What the peer had done at the last look, if it was being waited for, and for how long that has been all.
    silence: (Option<u32>, Duration),
}

impl Side {
    fn receive(&mut self, message: &mut &[u8]) -> Result<()> {
        match self {
            Self::Origin(origin) => origin.receive(message),
            Self::Owner(owner) => owner.receive(message),
        }
    }

    fn fill(&mut self, message: &mut Writer<'_>) {
        match self {
            Self::Origin(origin) => origin.fill(message),
            Self::Owner(owner) => owner.fill(message),
        }
    }

    /// Says whether a transfer has ended.
    fn poll_gpu(&mut self) -> bool {
        match self {
            Self::Origin(origin) => return origin.poll_gpu(),
            Self::Owner(owner) => owner.poll_gpu(),
        }
        false
    }

    /// Whether it waits for something that raises no event.
    fn awaits_gpu(&self) -> bool {
        match self {
            Self::Origin(origin) => origin.awaits_gpu(),
            Self::Owner(owner) => owner.awaits_gpu(),
        }
    }

    fn has_output(&self) -> bool {
        match self {
            Self::Origin(origin) => origin.has_output(),
            Self::Owner(owner) => owner.has_output(),
        }
    }
}

impl Carrier {
    /// From `own` to `peer`: within the node if both allow that and it is there, and else by network.
    pub fn connect(
        (worker, network): (&WorkerState, &mut Network),
        (link, greeting): (u64, Greeting),
        (own, peer): (&Contact, &Contact),
    ) -> Result<Self> {
        let by_network = !(own.address.is_empty() || peer.address.is_empty());
        let local = peer.user.filter(|_| own.user.is_some() || !by_network);
        match local.map(|user| Socket::connect(peer.id, user)) {
            Some(Ok(socket)) => {
                let file = SharedFile::sealed()?;
                let rings = Rings::new(&file, false)?;
                let sent = socket.send_file(bytemuck::bytes_of(&greeting), file.descriptor());
                sent.map_err(|why| error!(PeerFailed, "has ended: {why}"))?;
                Ok(Self::Memory(socket, rings))
            }
            None | Some(Err(Errno::CONNREFUSED)) if by_network => {
                let address = worker.connections.ucp.address(Reach::Network)?;
                let endpoints = network.endpoints_to(peer.id) + 1;
                let greeting =
                    token::seal(wire::join(&Greeting { endpoints, ..greeting }, &address));
                Connection::new((worker, network), (link, peer.id), &peer.address, greeting)
                    .map(Self::Network)
            }
            None | Some(Err(Errno::CONNREFUSED)) => Err(error!(
                PeerFailed,
                "has ended, or needs a network, which {} lacks (see OSC_AGENT_NETWORK)",
                if own.address.is_empty() { "this agent" } else { "it" }
            )),
            Some(Err(why)) => Err(error!(Resource, "cannot be reached: {why}")),
        }
    }
}

impl Link {
    pub fn new(side: Side, carrier: Carrier) -> Self {
        Self {
            side,
            carrier,
            failure: None,
            is_awake: false,
            peer: 0,
            silence: (None, Duration::ZERO),
        }
    }

    pub fn socket(&self) -> Option<&Socket> {
        match &self.carrier {
            Carrier::Accepted(socket) | Carrier::Memory(socket, _) => Some(socket),
            Carrier::Network(_) => None,
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Whether it waits for its peer.
    pub fn is_busy(&self) -> bool {
        match (&self.side, &self.carrier) {
            (_, Carrier::Accepted(_)) => true,
            (_, Carrier::Network(connection)) if connection.is_busy() => true,
            (Side::Origin(origin), _) => origin.is_busy(),
            (Side::Owner(owner), _) => owner.is_busy(),
        }
    }

    /// Follows an event on its socket: a wake-up, the end, or a greeting, which must have `secret`.
    pub fn hear_socket(mut self, secret: Secret) -> (Self, Option<Greeting>) {
        let mut greeting = Greeting::default();
        let received = match &self.carrier {
            Carrier::Accepted(socket) => socket.receive_file(bytemuck::bytes_of_mut(&mut greeting)),
            Carrier::Memory(socket, _) if !socket.take_wakeup() => Ok(None),
            _ => return (self, None),
        };
        let file = received.ok().flatten().filter(|_| greeting.secret.matches(secret));
        let rings =
            file.and_then(SharedFile::from_sealed).and_then(|it| Rings::new(&it, true).ok());
        match (rings, self.carrier) {
            (Some(rings), Carrier::Accepted(socket)) => {
                self.carrier = Carrier::Memory(socket, rings);
                (self, Some(greeting))
            }
            (_, carrier) => {
                self.carrier = carrier;
                self.fail(error!(PeerFailed, "has ended, or dropped its connection"));
                (self, None)
            }
        }
    }

    /// Takes a message from the network.
    pub fn arrive(&mut self, head: Head, body: &[u8]) {
        let arrived = match &mut self.carrier {
            _ if self.failure.is_some() => Ok(()),
            Carrier::Network(it) => it.arrive(head, body, |message| self.side.receive(message)),
            _ => Err(garbled("a message by another way than its link's")),
        };
        arrived.unwrap_or_else(|error| self.fail(error));
    }

    /// Moves messages both ways, and says whether anything happened.
    pub fn pump(&mut self, network: &mut Network) -> bool {
        let mut step = || {
            if self.failure.as_ref().is_some_and(|it| it.kind() == crate::ErrorKind::Protocol) {
                return false;
            }
            self.step(network).unwrap_or_else(|error| {
                self.failure = Some(error);
                false
            })
        };
        (0..TURN).take_while(|_| step()).count() != 0
    }

    fn step(&mut self, network: &mut Network) -> Result<bool> {
        let Self { side, carrier, failure, .. } = self;
        let has_ended = side.poll_gpu();
        Ok(has_ended
            | match carrier {
                Carrier::Accepted(_) => false,
                Carrier::Memory(socket, rings) => {
                    rings.receive(socket, |message| side.receive(message))?
                        | (side.has_output() && rings.send(socket, |message| side.fill(message)))
                }
                Carrier::Network(connection) => {
                    let received = connection.receive(|message| side.receive(message))?;
                    let fill =
                        side.has_output().then_some(|message: &mut Writer<'_>| side.fill(message));
                    received | (failure.is_none() && connection.send(network, fill)?)
                }
            })
    }

    /// Has the peer's next move raise an event, and says whether there is nothing to do until then.
    pub fn arm(&self) -> bool {
        self.failure.is_none()
            && !self.side.awaits_gpu()
            && match &self.carrier {
                Carrier::Memory(_, rings) => rings.arm(self.side.has_output()),
                _ => true,
            }
    }

    /// Fails it if, after `elapsed` more, it has waited for longer than `timeout` for any sign of life.
    pub fn check_silence(&mut self, elapsed: Duration, timeout: Option<Duration>) {
        let activity = match &self.carrier {
            Carrier::Accepted(_) => 0,
            Carrier::Memory(_, rings) => rings.activity(),
            Carrier::Network(connection) => connection.heard,
        };
        let activity = (self.is_busy() && !self.side.awaits_gpu()).then_some(activity);
        let is_silent = activity.is_some() && activity == self.silence.0;
        self.silence =
            (activity, if is_silent { self.silence.1 + elapsed } else { Duration::ZERO });
        if let Some(timeout) = timeout.filter(|&timeout| self.silence.1 > timeout) {
            self.fail(error!(PeerFailed, "did not answer within {timeout:?} (OSC_PEER_TIMEOUT)"));
        }
    }
}

/// The error of a transfer whose link to `agent` has met `failure`.
pub(super) fn blame(agent: u64, failure: &Error) -> Error {
    Error::new(failure.kind(), format_args!("agent {agent:016x} {failure}"))
}
