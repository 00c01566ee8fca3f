//! Making a window: the ranks say what they expose, map their node's segment, and say where their
//! memory is. Whatever fails on one rank before an exchange is every rank's error after it.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::Window;
use super::target::Target;
use super::window::Books;
use crate::device::{Owner, Remote};
use crate::error::{ensure, error};
use crate::memory::segment::{FileId, Segment, SharedFile};
use crate::path::applier::{Applier, Memory};
use crate::path::channel::Route;
use crate::path::control::Control;
use crate::path::inbox::Inbox;
use crate::path::regions::Keeper;
use crate::runtime::budget::Room;
use crate::runtime::message::Token;
use crate::runtime::topology::Medium;
use crate::shim::BriefMutex;
use crate::sync::collective::{Call, Kind};
use crate::sync::epochs::Epochs;
use crate::sync::team::Team;
use crate::sys::fork;
use crate::{Path, Result, ucp, wire};

/// Where a rank's part of a window comes from. All ranks choose the same variant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Flavor {
    /// This many zeroed bytes of the library's.
    #[doc(alias = "MPI_Win_allocate")]
    Allocate(usize),
    /// The same, laid out with the node's other ranks' parts.
    #[doc(alias = "MPI_Win_allocate_shared")]
    Shared(usize),
    /// This many bytes of the program's. With the `device` feature they may be a GPU's, on any of
    /// the ranks, and [`Window::memory`] then has no address for them.
    #[doc(alias = "MPI_Win_create")]
    Lend(*mut u8, usize),
    /// The regions that are [attached](Window::attach) later.
    #[doc(alias = "MPI_Win_create_dynamic")]
    Dynamic,
}

/// All that a rank asks for.
pub(crate) struct Plan<'a> {
    pub flavor: Flavor,
    /// What was wrong with the rank's arguments, which the others must hear of.
    pub refusal: Option<crate::Error>,
    pub unit: usize,
    /// The element type of a typed window, which also keeps stricter rules for fences.
    pub element: Option<&'a str>,
    pub ordered: bool,
    pub contiguous: bool,
}

/// What a rank says in the first exchange.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    len: u64,
    unit: u64,
    /// The node's file, if this rank is the first of several there.
    file: FileId,
    contiguous: u64,
}

/// What it says in the second, before its remote key or what maps its device memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Place {
    base: u64,
    inbox: Token,
    on_device: u32,
}

/// A rank's control block and memory, where they are mapped here.
type Mapped = (Control, *mut u8);

/// This rank's side of a window. Dropping it withdraws the inbox.
struct Exposure<'a> {
    team: &'a Team,
    mapped: Vec<Option<Mapped>>,
    registration: Option<ucp::Registration>,
    inbox: Arc<Inbox>,
    token: Option<Token>,
}

impl Drop for Exposure<'_> {
    fn drop(&mut self) {
        if let Some(token) = self.token {
            self.team.runtime.pool.receiver().with_port(|port| port.unsubscribe(token));
        }
    }
}

impl Flavor {
    fn name(self) -> &'static str {
        match self {
            Self::Allocate(_) => "allocate",
            Self::Shared(_) => "allocate_shared",
            Self::Lend(..) => "create",
            Self::Dynamic => "dynamic",
        }
    }

    fn len(self) -> usize {
        match self {
            Self::Allocate(len) | Self::Shared(len) | Self::Lend(_, len) => len,
            Self::Dynamic => isize::MAX as usize,
        }
    }

    fn is_in_segment(self) -> bool {
        matches!(self, Self::Allocate(_) | Self::Shared(_))
    }
}

impl Window {
    /// Makes a window on `team`. On success it takes `keeper`, the owner of any memory lent.
    ///
    /// # Safety
    ///
    /// Memory that the plan lends stays valid, for peers to write, until the window is freed.
    pub(crate) unsafe fn new(
        team: &Arc<Team>,
        plan: Plan<'_>,
        keeper: &mut Option<Keeper>,
    ) -> Result<Arc<Self>> {
        let (runtime, flavor) = (&team.runtime, plan.flavor);
        let describe = || format!("{}::<{}>", flavor.name(), plan.element.unwrap_or("bytes"));
        let call = Call::new(Kind::Create, wire::digest((flavor.name(), plan.element)), &describe);
        let mates: Vec<usize> = (0..team.size())
            .filter(|&rank| runtime.node.mate(team.members[rank]).is_some())
            .collect();

        let own_len = if flavor.is_in_segment() { flavor.len() } else { 0 };
        let room = runtime.room_for_window(own_len.saturating_mul(mates.len()));
        let mut steps = team.begin(&call)?;
        let offered = offer(team, &plan, &mates);
        let (file, said) =
            steps.exchange(offered.and_then(|it| room.check(own_len, own_len).map(|()| it)))?;
        let offers = said.iter().enumerate().map(|(rank, bytes)| Ok(wire::split(bytes, rank)?.0));
        let offers: Vec<Offer> = offers.collect::<Result<_>>()?;
        let exposed = map_node(team, flavor, &offers, &mates, file.as_ref(), room)
            // SAFETY: the caller vouches for lent memory.
            .and_then(|mapped| unsafe { expose(team, flavor, mates.len() > 1, mapped) });
        let (mut exposure, places) = steps.exchange(exposed)?;
        drop(file);

        let target = |rank| make_target(&exposure, rank, flavor, offers[rank], &places[rank]);
        let targets = (0..team.size()).map(target).collect::<Result<_>>()?;
        let token = exposure.token.take().ok_or_else(|| runtime.final_error())?;
        let epochs = Epochs::new(team.size(), plan.element.is_some());
        let books = Books {
            epochs,
            turns: Default::default(),
            opened: Vec::new(),
            exposure_abandoned: false,
            fence_guarded: false,
            sealed: None,
            sole: None,
        };
        let window = Arc::new_cyclic(|this| Self {
            targets,
            runtime: runtime.clone(),
            team: team.clone(),
            used: boxcar::Vec::new(),
            ordered: plan.ordered,
            dynamic: matches!(flavor, Flavor::Dynamic),
            number: steps.count_window(),
            summary: Default::default(),
            books: BriefMutex::new(books).into(),
            registration: Mutex::new(exposure.registration.take()),
            inbox: exposure.inbox.clone(),
            token,
            keeper: Mutex::new(keeper.take()),
            this: this.clone(),
        });
        fork::tell_in_children(Arc::<Self>::downgrade(&window));
        runtime.keep(token, window.clone());
        Ok(window)
    }
}

fn offer(team: &Team, plan: &Plan<'_>, mates: &[usize]) -> Result<(Option<SharedFile>, Vec<u8>)> {
    plan.refusal.clone().map_or(Ok(()), Err)?;
    let (len, unit) = (plan.flavor.len(), plan.unit);
    ensure!(unit != 0, Argument, "a unit of displacement, or an element, cannot have 0 bytes");
    ensure!(len <= isize::MAX as usize, Resource, "no window can have {len} bytes");
    if let Flavor::Lend(memory, 1..) = plan.flavor {
        ensure!(!memory.is_null(), Argument, "a null pointer cannot lend {len} bytes");
    }
    let is_first = mates.len() > 1 && mates[0] == team.rank;
    let (file, id) = is_first.then(SharedFile::create).transpose()?.unzip();
    let offer = Offer {
        len: len as u64,
        unit: unit as u64,
        file: id.unwrap_or_default(),
        contiguous: (plan.contiguous && matches!(plan.flavor, Flavor::Shared(_))).into(),
    };
    Ok((file, wire::join(&offer, &[])))
}

/// Maps the node's segment: each mate's control block, and then each one's memory.
fn map_node(
    team: &Team,
    flavor: Flavor,
    offers: &[Offer],
    mates: &[usize],
    file: Option<&SharedFile>,
    room: Room,
) -> Result<(Segment, Vec<Option<Mapped>>)> {
    let page = rustix::param::page_size();
    let control_size = Control::size(team.size()).next_multiple_of(page);
    let alignment = if offers.iter().any(|offer| offer.contiguous != 0) { 1 } else { page };
    let (mut end, mut starts, mut in_cgroup) = (control_size * mates.len(), Vec::new(), 0);
    for &mate in mates {
        starts.push(end);
        let len = if flavor.is_in_segment() { offers[mate].len as usize } else { 0 };
        let next = end.checked_add(len).and_then(|end| end.checked_next_multiple_of(alignment));
        end = next
            .ok_or_else(|| error!(Resource, "the parts of this node's ranks exceed all memory"))?;
        if team.runtime.node.mate(team.members[mate]).is_some_and(|it| it.shares_cgroup) {
            in_cgroup += len;
        }
    }
    room.check(end, in_cgroup)?;
    let segment = match file {
        Some(file) => file.map(end),
        None if mates.len() > 1 => SharedFile::open(offers[mates[0]].file)?.map(end),
        None => Segment::private(end),
    }?;
    let mut mapped = vec![None; team.size()];
    for (index, (&mate, start)) in mates.iter().zip(starts).enumerate() {
        let memory = match flavor {
            _ if flavor.is_in_segment() => segment.base().as_ptr().wrapping_add(start),
            Flavor::Lend(memory, _) if mate == team.rank => {
                NonNull::new(memory).unwrap_or(NonNull::dangling()).as_ptr()
            }
            _ => ptr::null_mut(),
        };
        // SAFETY: these zeroed pages of the segment are this block's, and the inbox, which every
        // holder of the block holds too, owns the segment.
        let control =
            unsafe { Control::new(segment.base().add(index * control_size), team.size()) };
        mapped[mate] = Some((control, memory));
    }
    Ok((segment, mapped))
}

/// Makes this rank's memory reachable on every path.
unsafe fn expose<'a>(
    team: &'a Team,
    flavor: Flavor,
    has_local_peers: bool,
    (segment, mapped): (Segment, Vec<Option<Mapped>>),
) -> Result<(Exposure<'a>, Vec<u8>)> {
    let (runtime, len) = (&team.runtime, flavor.len());
    let (control, base) =
        mapped[team.rank].ok_or_else(|| error!(Protocol, "this rank is not on its node"))?;
    let memory = match flavor {
        Flavor::Dynamic => Memory::Dynamic(Default::default()),
        // SAFETY: the caller vouches for lent memory, and the inbox closes the owner as it leaves.
        Flavor::Lend(..) => match unsafe { Owner::of(runtime, base, len) }? {
            Some(owner) => Memory::Device { owner, len },
            None => Memory::Fixed { base, len },
        },
        _ => Memory::Fixed { base, len },
    };
    // SAFETY: the inbox owns the segment, and the caller vouches for lent memory.
    let applier =
        unsafe { Applier::new(memory, control, runtime.kernels, runtime.topology.rank as u32) };
    let inbox = Arc::new(Inbox::new(applier, Box::new(segment)));

    let device = inbox.applier.device();
    let on_host = !base.is_null() && len != 0 && device.is_none();
    let wanted = on_host && team.members.iter().any(|&rank| prefers_native(team, rank));
    let registration = runtime.pool.context().filter(|_| wanted).and_then(|context| {
        // SAFETY: it is dropped before the inbox, and before lent memory is handed back.
        let register = |()| unsafe { ucp::Registration::new(context, base, len) };
        let unregistered = |why: &_| tracing::warn!("a window takes the batched path: {why}");
        runtime.check_room_to_register(len).and_then(register).inspect_err(unregistered).ok()
    });
    let key = registration.as_ref().map(ucp::Registration::packed_key).transpose()?;
    let key = key.or_else(|| device.map(|owner| owner.advert(has_local_peers)));

    let token = runtime.pool.receiver().with_port(|port| port.subscribe(inbox.clone()));
    let place = Place {
        base: base.expose_provenance() as u64,
        inbox: token.unwrap_or(0),
        on_device: device.is_some().into(),
    };
    Ok((
        Exposure { team, mapped, registration, inbox, token },
        wire::join(&place, &key.unwrap_or_default()),
    ))
}

/// Whether this rank and the world's `rank` may use UCX's puts and gets where memory is not mapped.
fn prefers_native(team: &Team, rank: usize) -> bool {
    let runtime = &team.runtime;
    let has_rdma = runtime.topology.peers[rank].best_medium == Medium::Rdma;
    runtime.settings.path.map_or(has_rdma, |path| path == Path::Native)
}

fn make_target(
    exposure: &Exposure<'_>,
    rank: usize,
    flavor: Flavor,
    offer: Offer,
    place: &[u8],
) -> Result<Target> {
    let (team, mapped) = (exposure.team, exposure.mapped[rank]);
    let (runtime, world_rank) = (&team.runtime, team.members[rank]);
    let (Place { base, inbox, on_device }, key) = wire::split(place, rank)?;
    let (direct, on_device) = (runtime.is_direct(world_rank), on_device != 0);
    let memory = mapped.filter(|_| !on_device).map_or(ptr::null_mut(), |mapped| mapped.1);
    let path = match flavor {
        Flavor::Dynamic => Path::Batched,
        _ if on_device => Path::Batched,
        _ if direct && !memory.is_null() => Path::Direct,
        _ if prefers_native(team, world_rank) && (!key.is_empty() || offer.len == 0) => {
            Path::Native
        }
        _ => Path::Batched,
    };
    let has_shortcut = direct && !on_device && matches!(flavor, Flavor::Lend(..));
    let own = exposure.inbox.applier.device();
    let route = Route {
        rank: world_rank,
        group_rank: rank,
        inbox,
        base,
        key: key.into(),
        has_shortcut,
        device: on_device.then(|| Remote::of(runtime, world_rank, key, own)).flatten(),
    };
    let (len, unit) = (offer.len as usize, offer.unit as usize);
    let target = Target {
        limits: Default::default(),
        gate: Default::default(),
        origin: runtime.topology.rank as u32,
        unit,
        len,
        memory,
        control: mapped.map(|mapped| mapped.0).filter(|_| direct || rank == team.rank),
        rank,
        path,
        word_limit: Default::default(),
        route: Arc::new(route),
        channels: Default::default(),
        first_channel: Default::default(),
    };
    if path == Path::Batched && !matches!(flavor, Flavor::Dynamic) {
        target.take_words();
    }
    Ok(target)
}
