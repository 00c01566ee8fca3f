//! A group of ranks, and how the messages of its collectives get from one to another.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::barrier::Barriers;
use super::dissemination::{self, Message, Transport};
use super::gather::split_each;
use super::stream::Inbox;
use super::turn::{Call, Kind, Turn};
use crate::error::ensure;
use crate::runtime::Runtime;
use crate::runtime::matching::{self, Arrival, Received, Tag};
use crate::runtime::shared::Shared;
use crate::runtime::shutdown;
use crate::runtime::slots::{self, LONG_SLOT_BYTES, SLOT_BYTES, Slot, Slots};
use crate::runtime::wait::Wait;
use crate::runtime::worker::Worker;
use crate::{Result, shim};

/// The most bytes that a rank should send in the messages of a pass, within a node and between nodes.
/// Beyond that, their copies cost more than the latency of a stream does.
const SHORT_ON_NODE: usize = 6 << 10;
const SHORT: usize = 64 << 10;
/// A block of up to this many bytes is short in a group of any size.
const ALWAYS_SHORT: usize = 256;

pub(crate) struct Team {
    pub runtime: Arc<Runtime>,
    /// The same on all members, and different from every other group's.
    pub id: u64,
    pub rank: usize,
    /// Each member's rank in the world.
    pub members: Arc<[usize]>,
    /// For each member that this rank shares memory with, itself included, the index of its slots.
    slots: Box<[Option<u32>]>,
    /// Held throughout a collective, all its passes included, so that threads take turns.
    pub(super) counts: Mutex<Counts>,
    /// Whether all members are direct peers. They all say the same.
    is_on_node: bool,
    /// Added to the main receive worker before the first pass that streams may follow.
    pub(super) streams: OnceLock<Arc<Inbox>>,
    pub(super) barriers: Barriers,
    /// Counts this rank's splits, to make their groups' ids differ.
    pub splits: AtomicU64,
    /// How often each choice of members has been picked, for the same purpose.
    pub picks: Mutex<FxHashMap<u64, u64>>,
}

/// What a team has made so far, alike on all its members.
#[derive(Default)]
pub(super) struct Counts {
    pub passes: u64,
    pub windows: u64,
}

impl Team {
    /// The team of all ranks, whose first collective ends start-up.
    pub fn world(runtime: Arc<Runtime>) -> Result<Self> {
        let (rank, size) = (runtime.topology.rank, runtime.topology.size);
        let mut team = Self::new(runtime, slots::WORLD, rank, (0..size).collect());
        team.slots = (0..size).map(|peer| team.runtime.is_direct(peer).then_some(0)).collect();
        let call = Call::new(Kind::Form, 0, &|| "start-up".into());
        let completed =
            team.runtime.topology.complete(|mine| Turn::take(&team, &call)?.all_gather(mine));
        completed.inspect_err(|_| shutdown::leave(&team.runtime)).map(|()| team)
    }

    /// Makes the group `id`, in which this is `rank`, together with its other members.
    pub fn form(
        runtime: Arc<Runtime>,
        id: u64,
        rank: usize,
        members: Arc<[usize]>,
    ) -> Result<Self> {
        runtime.check()?;
        let mut team = Self::new(runtime.clone(), id, rank, members);
        let claim = |slots: &Slots| slots.claim(id, dissemination::rounds(team.size()));
        let free = || Some(runtime.node.own().slots.iter().position(claim)? as u32);
        let own = runtime.is_direct(runtime.topology.rank).then(free).flatten();
        let call = Call::new(Kind::Form, 0, &|| "the making of a group".into());
        let indices = Turn::take(&team, &call)
            .and_then(|mut it| it.all_gather(&own.unwrap_or(u32::MAX).to_ne_bytes()));
        team.slots[rank] = own;
        for (member, (index, _)) in split_each::<u32>(&indices?)?.into_iter().enumerate() {
            let usable = index != u32::MAX && runtime.is_direct(team.members[member]);
            team.slots[member] = usable.then_some(index);
        }
        Ok(team)
    }

    fn new(runtime: Arc<Runtime>, id: u64, rank: usize, members: Arc<[usize]>) -> Self {
        let (counts, streams, barriers, splits, picks) = Default::default();
        Self {
            is_on_node: members.iter().all(|&member| runtime.is_direct(member)),
            streams,
            barriers,
            runtime,
            id,
            rank,
            slots: vec![None; members.len()].into(),
            members,
            counts,
            splits,
            picks,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The rank `distance` after this one, round the team.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size()
    }

    pub(super) fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance)
    }

    /// The worker that carries its messages.
    pub(super) fn receiver(&self) -> &Worker {
        self.runtime.workers.receiver()
    }

    /// A wait for one of those.
    pub(super) fn wait<'a>(&'a self, what: &'a str, peers: &'a dyn Fn() -> Vec<usize>) -> Wait<'a> {
        Wait::new(&self.runtime, what, peers).on(self.receiver())
    }

    /// The most bytes in a buffer that a pass carries whole.
    #[inline]
    pub(super) fn short(&self) -> usize {
        if self.is_on_node { SHORT_ON_NODE } else { SHORT }
    }

    /// The same for a block, of which a rank may have to carry one for each of the others.
    #[inline]
    pub(super) fn short_block(&self) -> usize {
        (self.short() / (self.size() - 1).max(1)).max(ALWAYS_SHORT)
    }

    #[inline(always)]
    pub fn barrier(&self, call: &Call<'_>) -> Result<()> {
        Turn::take(self, call)?.barrier()
    }

    /// Checks that `rank` is a member's, and returns it as a rank of the world.
    pub fn world_rank(&self, rank: usize) -> Result<usize> {
        let size = self.size();
        ensure!(rank < size, Rank, "rank {rank} is not in a group of {size}");
        Ok(self.members[rank])
    }

    /// Checks that `ranks` are members', each named once.
    pub fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
        ranks.iter().try_for_each(|&rank| self.world_rank(rank).map(drop))?;
        if !ranks.is_sorted_by(|a, b| a < b) {
            let mut seen = rustc_hash::FxHashSet::default();
            for rank in ranks {
                ensure!(seen.insert(rank), Rank, "rank {rank} is listed twice");
            }
        }
        Ok(())
    }

    /// The slots in which `from` leaves its message of `round` for `to`, if it has any to use.
    #[inline(always)]
    fn slots(&self, round: usize, from: usize, to: usize) -> Option<(&Slots, &Shared)> {
        let index = self.slots[to].filter(|_| round < slots::ROUNDS)?;
        (self.is_on_node || from == self.rank || self.runtime.is_direct(self.members[from]))
            .then_some(())?;
        let shared = self.runtime.node.local_peer(self.members[to])?.shared();
        Some((shared.slots.get(index as usize)?, shared))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.runtime.health.is_inherited() {
            return;
        }
        if self.streams.get().is_some() {
            self.receiver().with_state(|it| it.handlers.remove_keyed(self.id));
        }
        // After a failure the slots stay claimed. A member that has yet to hear of it would otherwise
        // take their release for the cause.
        if let Some(index) = self.slots[self.rank].filter(|_| self.runtime.check().is_ok()) {
            self.runtime.node.own().slots[index as usize].release();
        }
    }
}

/// One pass of a team. A message goes in the receiver's slot if it has one, and else by UCX. One
/// that is too long for a slot leaves only its head there, and goes in a long slot or by UCX.
pub(super) struct Pass<'a> {
    pub team: &'a Team,
    pub number: u64,
    pub kind: Kind,
    pub carrier: Option<Carrier<'a>>,
}

/// Sends a barrier's first message to the next rank behind the operations that are on their way
/// there, and waits for those. The barrier then costs no trip of its own.
pub(crate) type Carrier<'a> = &'a dyn Fn(Arrival) -> Result<()>;

impl Pass<'_> {
    fn tag(&self, round: usize) -> Tag {
        Tag { group: self.team.id, collective: self.number, round: round as u64 }
    }

    /// Where in the memory of `to` a message of `len` bytes goes, if its slot is too short for it.
    #[inline]
    fn long_slot<'s>(
        &self,
        (round, to): (usize, usize),
        shared: &'s Shared,
        len: usize,
    ) -> Option<&'s [shim::AtomicU64]> {
        let index =
            self.team.slots[to].filter(|_| (SLOT_BYTES + 1..=LONG_SLOT_BYTES).contains(&len))?;
        Some(shared.long_slots.get(index as usize)?.words(round, self.number))
    }

    /// The message of `round`, if it has come.
    pub fn try_receive(&self, round: usize, from: usize) -> Option<Message<Vec<u8>>> {
        let Some((slots, shared)) = self.team.slots(round, from, self.team.rank) else {
            return self.take_matched(round);
        };
        let slot = slots.slot(round, self.number);
        self.read(round, slot, slot.head(self.number)?, shared).or_else(|| self.take_matched(round))
    }

    /// The message whose `head` is in `slot`, unless UCX carries its bytes.
    #[inline(always)]
    fn read(
        &self,
        round: usize,
        slot: &Slot,
        head: [u64; 2],
        shared: &Shared,
    ) -> Option<Message<Vec<u8>>> {
        let bytes = match (head[1] >> 1) as usize {
            0 => Vec::new(),
            len @ ..=SLOT_BYTES => slot.bytes(len),
            len => slots::load(self.long_slot((round, self.team.rank), shared, len)?, len),
        };
        Some(message(head, bytes))
    }

    fn take_matched(&self, round: usize) -> Option<Message<Vec<u8>>> {
        let Received { head, bytes } = self.team.runtime.matching.take(&self.tag(round))?;
        Some(message(head, bytes))
    }
}

fn message([signature, flags]: [u64; 2], bytes: Vec<u8>) -> Message<Vec<u8>> {
    Message { signature, mismatch: flags & 1 != 0, bytes }
}

impl Transport for Pass<'_> {
    #[inline(always)]
    fn send(&self, round: usize, to: usize, message: Message<&[u8]>) -> Result<()> {
        let (team, Message { signature, mismatch, bytes }) = (self.team, message);
        let head = [signature, (bytes.len() as u64) << 1 | u64::from(mismatch)];
        if let Some(carrier) = self.carrier.filter(|_| round == 0) {
            return carrier(Arrival { group: team.id, collective: self.number, head });
        }
        let slots = team.slots(round, team.rank, to);
        let fits = bytes.len() <= SLOT_BYTES;
        let long = slots.and_then(|(_, shared)| self.long_slot((round, to), shared, bytes.len()));
        if let Some((slots, shared)) = slots {
            ensure!(slots.belongs_to(team.id), Mismatch, "rank {to} has dropped this group");
            long.inspect(|words| slots::store(words, bytes));
            slots.slot(round, self.number).write(self.number, head, if fits { bytes } else { &[] });
            shared.doorbell.ring();
        }
        if slots.is_none() || !(fits || long.is_some()) {
            matching::send(&team.runtime, team.members[to], self.tag(round), head, bytes);
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&self, round: usize, from: usize) -> Result<Message<Vec<u8>>> {
        let (team, runtime) = (self.team, &self.team.runtime);
        let peers = || vec![team.members[from]];
        let wait = Wait::new(runtime, self.kind.awaited(), &peers);
        if let Some((slots, shared)) = team.slots(round, from, team.rank) {
            let slot = slots.slot(round, self.number);
            let head = wait.until_some(|| slot.head(self.number))?;
            if let Some(message) = self.read(round, slot, head, shared) {
                return Ok(message);
            }
        }
        wait.on(runtime.workers.receiver()).until_some(|| self.take_matched(round))
    }
}
