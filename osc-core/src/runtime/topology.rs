//! Where the ranks are, and what connects this one to each.

use std::fs;
use std::sync::OnceLock;

use crate::ucp::{self, Reach};
use crate::wire::digest;

pub(crate) struct Topology {
    pub rank: usize,
    pub peers: Box<[Peer]>,
    /// What UCX opened here, each as `transport/device`.
    pub transports: Vec<String>,
    pub has_verbs: bool,
}

pub(crate) struct Peer {
    /// The address of its receive worker, offering only what this rank should use.
    pub address: Vec<u8>,
    /// Equal for ranks of one node.
    pub node: u64,
    /// The best that both ranks have opened. UCX may choose another.
    pub best_medium: Medium,
    /// What it did choose, once [that has been asked](super::Runtime::medium).
    pub medium: OnceLock<Medium>,
    /// Whether the ranks of its node use more than one RDMA device between them.
    pub has_several_rails: bool,
}

/// What connects two ranks, as far as it decides how to send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    Rdma,
    /// Verbs on which UCX can only emulate puts and gets.
    Datagrams,
    Sockets,
}

/// The kinds of transport that one rank's UCX has opened, as bits.
#[derive(Clone, Copy)]
pub(super) struct Abilities(pub u32);

impl Abilities {
    const MEMORY: u32 = 1;
    const RDMA: u32 = 2;
    const NETWORK: u32 = 4;
    const DATAGRAMS: u32 = 8;

    pub fn of(transports: &[String]) -> Self {
        let bit = |transport: &String| match transport.split(['/', '_']).next() {
            Some("posix" | "sysv" | "xpmem") => Self::MEMORY,
            Some("rc" | "dc" | "ugni" | "srd") => Self::RDMA | Self::NETWORK,
            _ if ucp::is_verbs(transport) => Self::DATAGRAMS | Self::NETWORK,
            // These only copy, within a process or a node.
            Some("self" | "cma" | "knem" | "cuda" | "gdr" | "rocm" | "ze") => 0,
            _ => Self::NETWORK,
        };
        Self(transports.iter().fold(0, |bits, transport| bits | bit(transport)))
    }

    /// Whether some transport carries messages to another rank.
    pub fn reach(self, same_node: bool) -> bool {
        self.0 & Self::NETWORK != 0 || (same_node && self.0 & Self::MEMORY != 0)
    }

    pub fn medium_to(self, other: Self, same_node: bool) -> Medium {
        match self.0 & other.0 {
            both if same_node && both & Self::MEMORY != 0 => Medium::Memory,
            both if both & Self::RDMA != 0 => Medium::Rdma,
            both if both & Self::DATAGRAMS != 0 => Medium::Datagrams,
            _ => Medium::Sockets,
        }
    }
}

impl Medium {
    /// The medium of an endpoint that uses `transports`, the first of them for messages.
    pub(super) fn of_endpoint(transports: &[String]) -> Option<Self> {
        let of = |transports| Abilities::of(transports).medium_to(Abilities(u32::MAX), true);
        Some(match of(transports.get(..1)?) {
            Self::Memory => Self::Memory,
            _ => Abilities::of(transports).medium_to(Abilities(u32::MAX), false),
        })
    }
}

impl Topology {
    /// The ranks a power of two away on either side, some of them twice. They include all that the
    /// world's collectives and the ring of pings connect this rank to.
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        let (rank, size) = (self.rank, self.peers.len());
        let distances = (0..).map(|bit| 1 << bit).take_while(move |&distance| distance < size);
        distances.flat_map(move |d| [(rank + d) % size, (rank + size - d) % size])
    }

    pub fn reach(&self, rank: usize) -> Reach {
        let same_node = self.peers[rank].node == self.peers[self.rank].node;
        if same_node { Reach::Node } else { Reach::Network }
    }
}

/// Identifies this process's node: the running kernel, and the namespaces that UCX's shared-memory
/// transports need in common. `pretend` divides a node further.
pub(super) fn node_id(pretend: Option<usize>) -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
    let host = boot.is_none().then(|| rustix::system::uname().nodename().to_owned());
    digest((boot, host, namespace("ipc"), namespace("net"), pretend))
}

/// Equal for processes of one node that know each other by the same process ids.
pub(super) fn pid_space() -> u64 {
    digest(namespace("pid"))
}

fn namespace(kind: &str) -> Option<std::path::PathBuf> {
    fs::read_link(format!("/proc/self/ns/{kind}")).ok()
}
