//! Start-up: two exchanges through the bootstrap, the first before UCX starts and the second with
//! its addresses. Whatever fails on one rank before an exchange is every rank's error after it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::mailbox::Label;
use super::node::Node;
use super::pool::Pool;
use super::port::OwnedPort;
use super::progress::Progress;
use super::stats::Counters;
use super::topology::{self, Abilities, Medium, Peer, Topology};
use super::wait::{Hook, Wait, Waits};
use super::{Runtime, failure};
use crate::error::{ensure, error};
use crate::memory::kernel::Kernel;
use crate::settings::Settings;
use crate::ucp::{self, Reach};
use crate::{Bootstrap, Result, wire};

pub(crate) struct Options {
    pub settings: Result<Settings>,
    pub bootstrap: Box<dyn Bootstrap>,
    pub hook: Option<Hook>,
    pub kernels: &'static [Kernel],
}

/// The front of both exchanges, in every version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preamble {
    magic: u32,
    version: u32,
}

/// Also tells byte orders and pointer widths apart.
const MAGIC: u32 = u32::from_be_bytes([b'o', b's', b'c', usize::BITS as u8]);

/// What a rank says in the first exchange.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    node: u64,
    pid_space: u64,
    nonce: u64,
    pid: u32,
    descriptor: i32,
    /// The forced path, counting from 1.
    path: u64,
}

/// What it says in the second, before its addresses for its own node and for others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Contact {
    abilities: u32,
    maps_its_node: u32,
    node_address_len: u32,
}

/// This rank's UCX, before the others are known.
struct Transport {
    context: Arc<ucp::Context>,
    receiver: ucp::Worker,
    names: Vec<String>,
}

impl Runtime {
    pub fn start(options: Options) -> Result<Arc<Self>> {
        let Options { settings, mut bootstrap, hook, kernels } = options;
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        ensure!(rank < size, Launcher, "the bootstrap says that this is rank {rank} of {size}");
        ensure!(size <= failure::MOST_RANKS, Launcher, "{size} ranks are more than a job can have");

        let located = settings.and_then(|settings| locate(settings, rank));
        let ((settings, mut node, progress), said) = exchange(&mut *bootstrap, located)?;
        let places = said.iter().enumerate().map(|(rank, bytes)| Ok(wire::split(bytes, rank)?.0));
        let places: Vec<Whereabouts> = places.collect::<Result<_>>()?;
        if let Some(other) = places.iter().position(|place| place.path != places[0].path) {
            return Err(error!(Setting, "ranks 0 and {other} have different values of OSC_PATH"));
        }

        let maps_its_node = meet_mates(&mut node, rank, &places);
        let opened = open_transport(&places, maps_its_node);
        let (transport, contacts) = exchange(&mut *bootstrap, opened)?;
        let (peers, node_is_mapped) = read_contacts(rank, &places, &contacts, &transport)?;
        if !node_is_mapped {
            node.forget_mates();
        }

        let runtime = Arc::new(Self {
            topology: Topology { rank, peers, transports: transport.names },
            node,
            pool: Pool::new(transport.context, settings.max_workers),
            mailbox: Default::default(),
            stats: Counters::new(settings.stats),
            kernels,
            launcher: bootstrap.name().to_owned(),
            bootstrap: Mutex::new(bootstrap),
            waits: Waits::new(hook),
            progress,
            liveness: Default::default(),
            fate: Default::default(),
            shutdown: Default::default(),
            #[cfg(feature = "device")]
            staging: Default::default(),
            settings,
        });
        // Messages that peers have sent already wait until the first progress, which comes later.
        let port = OwnedPort::new(runtime.clone(), 0, transport.receiver)?;
        runtime.pool.receiver().replace_port(Some(port));
        runtime.start_progress().inspect_err(|_| runtime.pool.close())?;
        runtime.end_at_exit();
        runtime.greet_neighbours().inspect_err(|_| runtime.leave())?;
        Ok(runtime)
    }

    /// Makes the connections of the world's collectives now. A network that does not work is then
    /// an error of init, and a rank that runs out of descriptors later can still say so.
    fn greet_neighbours(&self) -> Result<()> {
        // No group has the id 0.
        let from = |rank: usize| Label { group: 0, collective: 0, round: rank as u64 };
        let neighbours: BTreeSet<usize> = self.topology.neighbours().collect();
        for &rank in &neighbours {
            self.send_letter(rank, from(self.topology.rank), [0; 2], &[]);
        }
        neighbours.into_iter().try_for_each(|rank| {
            let peers = || vec![rank];
            let wait = Wait::new("a first message", &peers).on(self.pool.receiver());
            self.wait_for(wait, || self.mailbox.take(&from(rank))).map(drop)
        })
    }
}

/// Tells all ranks this one's bytes, or its error, and returns its value with everyone's bytes.
fn exchange<T>(
    bootstrap: &mut dyn Bootstrap,
    step: Result<(T, Vec<u8>)>,
) -> Result<(T, Vec<Vec<u8>>)> {
    let outcome = wire::pack_outcome(step.as_ref().map(|(_, bytes)| &bytes[..]));
    let said = bootstrap
        .all_gather(&wire::join(&Preamble { magic: MAGIC, version: wire::VERSION }, &outcome))?;
    let (answers, size) = (said.len(), bootstrap.size());
    ensure!(answers == size, Launcher, "the bootstrap gathered {answers} values from {size} ranks");
    let outcomes = said.iter().enumerate().map(|(rank, bytes)| {
        let (Preamble { magic, version }, outcome) = wire::split(bytes, rank)?;
        ensure!(magic == MAGIC, Protocol, "rank {rank} has another byte order or pointer width");
        ensure!(
            version == wire::VERSION,
            Protocol,
            "rank {rank} speaks wire version {version} and this rank version {}: build all ranks \
             with the same release of osc",
            wire::VERSION
        );
        Ok(outcome.to_vec())
    });
    let all = wire::unpack_outcomes(outcomes.collect::<Result<_>>()?, "start-up")?;
    Ok((step?.0, all))
}

fn locate(settings: Settings, rank: usize) -> Result<((Settings, Node, Progress), Vec<u8>)> {
    let nonce = RandomState::new().hash_one(rank);
    let node = Node::new(rank, nonce)?;
    let place = Whereabouts {
        node: topology::node_id(settings.ranks_per_node.map(|ranks| rank / ranks)),
        pid_space: topology::pid_space(),
        nonce,
        pid: std::process::id(),
        descriptor: node.descriptor(),
        path: settings.path.map_or(0, |path| path as u64 + 1),
    };
    Ok(((settings, node, Progress::new()?), wire::join(&place, &[])))
}

/// Maps the other ranks of this node, and says whether it could. Containers may not allow it.
fn meet_mates(node: &mut Node, rank: usize, places: &[Whereabouts]) -> bool {
    let here = places[rank];
    let ring = (rank + 1..places.len()).chain(0..rank);
    ring.filter(|&mate| places[mate].node == here.node).all(|mate| {
        let Whereabouts { pid_space, pid, descriptor, nonce, .. } = places[mate];
        let unmapped = |error: &_| tracing::info!("rank {mate} is reached by messages: {error}");
        pid_space == here.pid_space
            && node.meet(mate, pid, descriptor, nonce).inspect_err(unmapped).is_ok()
    })
}

fn open_transport(places: &[Whereabouts], maps_its_node: bool) -> Result<(Transport, Vec<u8>)> {
    let one_node = places.iter().all(|place| place.node == places[0].node);
    let context = Arc::new(ucp::Context::new(places.len(), &ucx_defaults(one_node))?);
    let names = context.transports();
    ensure!(
        places.len() == 1 || Abilities::of(&names).reach(one_node),
        Transport,
        "UCX opened only {}, which cannot reach {}",
        names.join(", "),
        match one_node {
            true => "the other ranks: check UCX_TLS and /dev/shm",
            false => "other nodes: check UCX_TLS and UCX_NET_DEVICES",
        }
    );
    let receiver = ucp::Worker::new(context.clone())?;
    let mut addresses = receiver.address(Reach::Node)?;
    let contact = Contact {
        abilities: Abilities::of(&names).0,
        maps_its_node: maps_its_node.into(),
        node_address_len: addresses.len() as u32,
    };
    if !one_node {
        addresses.extend(receiver.address(Reach::Network)?);
    }
    Ok((Transport { context, receiver, names }, wire::join(&contact, &addresses)))
}

/// The settings of UCX that the user's own override.
fn ucx_defaults(one_node: bool) -> Vec<(&'static str, &'static CStr)> {
    // TCP listens for anyone, so one node does without it. System V segments are open to the group.
    let mut defaults = vec![("TLS", if one_node { c"posix,cma,self" } else { c"^sysv" })];
    // A whole batch in one fragment, and no thread held up by connecting to a silent host.
    defaults.extend([
        ("TCP_TX_SEG_SIZE", c"256K"),
        ("TCP_RX_SEG_SIZE", c"256K"),
        ("TCP_CONN_NB", c"y"),
    ]);
    // With UCX's 2 s, the kernel would end a silent connection after 28 s, whatever our own timeout.
    defaults.push(("TCP_KEEPINTVL", c"120s"));
    // Twice the fragment halves the cost of bulk data, and fewer buffers make a worker cheaper.
    defaults.extend([("MM_SEG_SIZE", c"16640"), ("MM_RX_BUFS_GROW", c"96")]);
    // The queue that newer UCX has, which many threads take longer to fill.
    defaults.push(("MM_FIFO_SIZE", c"256"));
    // Without shared memory for its queues, newer UCX takes private memory and then crashes.
    defaults.push(("MM_ALLOC", c"md"));
    // The build reads this one. UCX would warn of it, on standard output, as a misspelt setting.
    if std::env::var_os("UCX_DIR").is_some() {
        defaults.push(("WARN_UNUSED_ENV_VARS", c"n"));
    }
    defaults
}

/// The peers, and whether all ranks of this node could map each other.
fn read_contacts(
    rank: usize,
    places: &[Whereabouts],
    contacts: &[Vec<u8>],
    transport: &Transport,
) -> Result<(Box<[Peer]>, bool)> {
    let (own, mut node_is_mapped) = (Abilities::of(&transport.names), true);
    let peers = places.iter().zip(contacts).enumerate().map(|(peer, (place, bytes))| {
        let (contact, addresses) = wire::split::<Contact>(bytes, peer)?;
        let (near, far) = addresses
            .split_at_checked(contact.node_address_len as usize)
            .ok_or_else(|| error!(Protocol, "rank {peer} sent part of an address"))?;
        let same_node = place.node == places[rank].node;
        node_is_mapped &= !same_node || contact.maps_its_node != 0;
        let medium = match peer == rank {
            true => Medium::Memory,
            false => own.medium_to(Abilities(contact.abilities), same_node),
        };
        Ok(Peer { address: if same_node { near } else { far }.to_vec(), node: place.node, medium })
    });
    Ok((peers.collect::<Result<_>>()?, node_is_mapped))
}
