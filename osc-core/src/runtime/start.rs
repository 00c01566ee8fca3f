//! Start-up: two exchanges through the bootstrap, the first before UCX starts and the second with
//! its addresses. Whatever fails on one rank before an exchange is every rank's error after it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{fs, thread};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::exchange::{Step, exchange};
use super::mailbox::Label;
use super::node::Node;
use super::pool::Pool;
use super::port::OwnedPort;
use super::progress::Progress;
use super::stats::Counters;
use super::topology::{self, Abilities, Medium, Peer, Topology};
use super::transport::{Needs, Segments, Transport};
use super::wait::{Hook, Wait, Waits};
use super::{Runtime, budget, failure};
use crate::error::{ensure, error};
use crate::memory::kernel::Kernel;
use crate::memory::segment::FileId;
use crate::settings::Settings;
use crate::sys::room::Cgroups;
use crate::sys::{fork, limits};
use crate::ucp::{self, Reach};
use crate::{Bootstrap, Result, wire};

pub(crate) struct Options {
    pub settings: Result<Settings>,
    pub bootstrap: Box<dyn Bootstrap>,
    pub hook: Option<Hook>,
    pub kernels: &'static [Kernel],
}

/// What a rank says in the first exchange.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    node: u64,
    pid_space: u64,
    cgroup: u64,
    /// The file system in which UCX could open other ranks' segments by name, or 0.
    named_segments: u64,
    /// Makes the exchange differ from any other job's.
    nonce: u64,
    presence: FileId,
    /// The forced path, counting from 1.
    path: u16,
    max_workers: u16,
    /// The cores that it may run on, and those of its whole machine.
    own_cores: u16,
    cores: u16,
}

/// What it says in the second, before its addresses for its own node and for others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Contact {
    /// A digest of its one RDMA device, 0 for none, or [`SEVERAL`].
    rail: u64,
    abilities: u32,
    maps_its_node: u32,
    free_descriptors: u32,
    node_address_len: u32,
}

const SEVERAL: u64 = u64::MAX;

/// Each rank's [`Contact`], and its addresses.
type Contacts = Vec<(Contact, Vec<u8>)>;

impl Runtime {
    pub fn start(options: Options) -> Result<Arc<Self>> {
        let Options { settings, mut bootstrap, hook, kernels } = options;
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        ensure!(rank < size, Launcher, "the bootstrap says that this is rank {rank} of {size}");
        ensure!(size <= failure::MOST_RANKS, Launcher, "{size} ranks are more than a job can have");

        let cgroups = Cgroups::of_process();
        let located = settings.and_then(|settings| locate(settings, rank, &cgroups));
        let ((mut settings, mut node, progress), said) =
            exchange(&mut *bootstrap, Step::Whereabouts, located)?;
        let places = said.iter().enumerate().map(|(rank, bytes)| Ok(wire::split(bytes, rank)?.0));
        let places: Vec<Whereabouts> = places.collect::<Result<_>>()?;
        if let Some(other) = places.iter().position(|place| place.path != places[0].path) {
            return Err(error!(Setting, "ranks 0 and {other} have different values of OSC_PATH"));
        }

        let (transport, contacts) = connect(&mut *bootstrap, &settings, &mut node, &places)?;
        let topology = read_contacts(rank, &places, &contacts, &transport)?;
        let descriptors = contacts.iter().map(|it| it.0.free_descriptors).min().unwrap_or(0);
        limit_workers(&mut settings, descriptors as usize, &topology);

        let runtime = Arc::new(Self {
            progress: progress.for_transports(&topology.transports),
            topology,
            node,
            pool: Pool::new(transport.context, settings.max_workers),
            mailbox: Default::default(),
            stats: Counters::new(settings.stats),
            kernels,
            launcher: bootstrap.name().to_owned(),
            bootstrap: Mutex::new(bootstrap),
            job: job_id(&places),
            cgroups,
            waits: Waits::new(hook),
            liveness: Default::default(),
            fate: Default::default(),
            shutdown: Default::default(),
            #[cfg(feature = "device")]
            staging: Default::default(),
            settings,
        });
        fork::tell_in_children(Arc::<Self>::downgrade(&runtime));
        // Messages that peers have sent already wait until the first progress, which comes later.
        let port = OwnedPort::new(runtime.clone(), 0, transport.receiver)?;
        runtime.pool.receiver().replace_port(Some(port));
        runtime.start_progress().inspect_err(|_| runtime.pool.close())?;
        runtime.end_at_exit();
        runtime.greet_neighbours().inspect_err(|_| runtime.leave())?;
        // It is by these connections that a death is noticed, so no child may ever have them.
        runtime.pool.receiver().with_port(|port| port.guard_connections());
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

fn locate(
    settings: Settings,
    rank: usize,
    cgroups: &Cgroups,
) -> Result<((Settings, Node, Progress), Vec<u8>)> {
    let (node, presence) = Node::new(rank)?;
    let folder = fs::metadata(ucp::leftovers::folder()).ok();
    let place = Whereabouts {
        node: topology::node_id(settings.ranks_per_node.map(|ranks| rank / ranks)),
        pid_space: topology::pid_space(),
        cgroup: cgroups.id(),
        named_segments: folder
            .filter(|_| limits::is_initial_namespace("pid"))
            .map_or(0, |it| it.dev()),
        nonce: RandomState::new().hash_one(rank),
        presence,
        path: settings.path.map_or(0, |path| path as u16 + 1),
        max_workers: settings.max_workers as u16,
        own_cores: thread::available_parallelism().map_or(1, usize::from) as u16,
        cores: limits::online_cores() as u16,
    };
    Ok(((settings, node, Progress::new()?), wire::join(&place, &[])))
}

fn job_id(places: &[Whereabouts]) -> u64 {
    wire::digest(bytemuck::cast_slice::<_, u8>(places))
}

/// Opens UCX and makes the second exchange. If that shows a node whose ranks cannot all map each
/// other, neither can UCX there, and it is all done once more.
fn connect(
    bootstrap: &mut dyn Bootstrap,
    settings: &Settings,
    node: &mut Node,
    places: &[Whereabouts],
) -> Result<(Transport, Contacts)> {
    let (rank, here) = (bootstrap.rank(), places[bootstrap.rank()]);
    let local = || (0..places.len()).filter(|&other| places[other].node == here.node);
    if local().next() == Some(rank) {
        ucp::leftovers::remove();
    }
    let maps_its_node = meet_mates(node, rank, places);
    let mut before = job_id(places);
    let mut attempt = |segments| {
        let needs = Needs {
            ranks: places.len(),
            one_node: local().count() == places.len(),
            workers: likely_workers(places),
            most_workers: places.iter().map(|it| it.max_workers.into()).max().unwrap_or(1),
            segments,
            peer_timeout: settings.peer_timeout,
        };
        let opened = Transport::open(needs).and_then(|transport| {
            let said = introduce(&transport, needs, maps_its_node)?;
            Ok((transport, said))
        });
        let (transport, said) = exchange(bootstrap, Step::Contacts(before), opened)?;
        before = before.wrapping_add(1);
        let contacts = said.iter().enumerate().map(|(rank, bytes)| {
            wire::split(bytes, rank).map(|(contact, addresses)| (contact, addresses.to_vec()))
        });
        Ok((transport, contacts.collect::<Result<Contacts>>()?))
    };
    let (transport, contacts) = attempt(Segments::Nameless)?;
    if contacts.iter().all(|(contact, _)| contact.maps_its_node != 0) {
        return Ok((transport, contacts));
    }
    drop(transport);
    if local().all(|other| contacts[other].0.maps_its_node != 0) {
        return attempt(Segments::Nameless);
    }
    node.forget_mates();
    let has_names = |other: usize| places[other].named_segments == here.named_segments.max(1);
    attempt(if local().all(has_names) { Segments::Named } else { Segments::SystemV })
}

/// Maps the other ranks of this node, and says whether it could. Containers may not allow it.
fn meet_mates(node: &mut Node, rank: usize, places: &[Whereabouts]) -> bool {
    let here = places[rank];
    let ring = (rank + 1..places.len()).chain(0..rank);
    ring.filter(|&mate| places[mate].node == here.node).all(|mate| {
        let Whereabouts { pid_space, presence, cgroup, .. } = places[mate];
        let unmapped = |error: &_| tracing::info!("rank {mate} is reached by messages: {error}");
        pid_space == here.pid_space
            && node.meet(mate, presence, cgroup == here.cgroup).inspect_err(unmapped).is_ok()
    })
}

/// A worker for each core that a rank may run on, but no more on a node than that has cores, or
/// ranks. All ranks come to the same number, as they must to choose the same transports.
fn likely_workers(places: &[Whereabouts]) -> usize {
    let mut nodes = FxHashMap::<u64, [usize; 3]>::default();
    for place in places {
        let [ranks, workers, cores] = nodes.entry(place.node).or_default();
        *ranks += 1;
        *workers += usize::from(place.max_workers.min(place.own_cores));
        *cores = place.cores.into();
    }
    nodes.values().map(|&[ranks, workers, cores]| workers.min(cores).max(ranks)).sum()
}

/// This rank's bytes in the second exchange.
fn introduce(transport: &Transport, needs: Needs, maps_its_node: bool) -> Result<Vec<u8>> {
    let names = transport.context.transports();
    let verbs = names.iter().filter(|name| ucp::is_verbs(name));
    let rails = BTreeSet::from_iter(verbs.filter_map(|name| Some(name.split_once('/')?.1)));
    let mut addresses = transport.receiver.address(Reach::Node)?;
    let contact = Contact {
        rail: if rails.len() > 1 { SEVERAL } else { rails.first().map_or(0, wire::digest) },
        abilities: Abilities::of(names).0,
        maps_its_node: maps_its_node.into(),
        free_descriptors: budget::descriptors(needs.most_workers, needs.ranks) as u32,
        node_address_len: addresses.len() as u32,
    };
    if !needs.one_node {
        addresses.extend(transport.receiver.address(Reach::Network)?);
    }
    Ok(wire::join(&contact, &addresses))
}

fn read_contacts(
    rank: usize,
    places: &[Whereabouts],
    contacts: &Contacts,
    transport: &Transport,
) -> Result<Topology> {
    let mut rails = FxHashMap::default();
    for (place, (contact, _)) in places.iter().zip(contacts).filter(|(_, it)| it.0.rail != 0) {
        let rail = rails.entry(place.node).or_insert(contact.rail);
        *rail = if *rail == contact.rail { *rail } else { SEVERAL };
    }
    let transports = transport.context.transports().to_vec();
    let own = Abilities::of(&transports);
    let peers = places.iter().zip(contacts).enumerate().map(|(peer, (place, contact))| {
        let (contact, addresses) = contact;
        let (near, far) = addresses
            .split_at_checked(contact.node_address_len as usize)
            .ok_or_else(|| error!(Protocol, "rank {peer} sent part of an address"))?;
        let same_node = place.node == places[rank].node;
        Ok(Peer {
            address: if same_node { near } else { far }.to_vec(),
            node: place.node,
            best_medium: match peer == rank {
                true => Medium::Memory,
                false => own.medium_to(Abilities(contact.abilities), same_node),
            },
            medium: Default::default(),
            has_several_rails: rails.get(&place.node) == Some(&SEVERAL),
        })
    });
    let (peers, has_verbs) = (peers.collect::<Result<_>>()?, transport.context.has_verbs());
    Ok(Topology { rank, peers, transports, has_verbs })
}

/// Lowers the most workers to what the poorest rank's `descriptors` allow.
fn limit_workers(settings: &mut Settings, descriptors: usize, topology: &Topology) {
    let tcp_peers = topology.peers.iter().filter(|it| it.best_medium == Medium::Sockets).count();
    let affordable = budget::affordable_workers(descriptors, tcp_peers);
    if affordable < settings.max_workers {
        tracing::info!("ulimit -n allows {affordable} workers, so further threads will share them");
        settings.max_workers = affordable;
    }
}
