//! A group of ranks, and how the messages of its collectives get from one to another.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::collective::{Call, Kind};
use super::dissemination::{self, Courier, Note};
use crate::error::ensure;
use crate::runtime::Runtime;
use crate::runtime::board::{self, Board, SLOT_BYTES};
use crate::runtime::mailbox::{Arrival, Label, Letter};
use crate::runtime::node::Presence;
use crate::runtime::wait::Wait;
use crate::{Result, wire};

pub(crate) struct Team {
    pub runtime: Arc<Runtime>,
    /// The same on all members, and different from every other group's.
    pub id: u64,
    pub rank: usize,
    /// Each member's rank in the world.
    pub members: Box<[usize]>,
    /// For each member that this rank shares memory with, itself included, the index of its board.
    boards: Box<[Option<u32>]>,
    /// Held throughout a collective, all its passes included, so that threads take turns.
    pub(super) counts: Mutex<Counts>,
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
    pub fn world(runtime: Arc<Runtime>) -> Self {
        let (rank, size) = (runtime.topology.rank, runtime.topology.peers.len());
        let mut team = Self::new(runtime, board::WORLD, rank, (0..size).collect());
        team.boards = (0..size).map(|peer| team.runtime.is_direct(peer).then_some(0)).collect();
        team
    }

    /// Makes the group `id`, in which this is `rank`, together with its other members.
    pub fn form(
        runtime: Arc<Runtime>,
        id: u64,
        rank: usize,
        members: Box<[usize]>,
    ) -> Result<Self> {
        runtime.check()?;
        let mut team = Self::new(runtime.clone(), id, rank, members);
        let own =
            runtime.is_direct(runtime.topology.rank).then(|| runtime.node.take_board()).flatten();
        if let Some(index) = own {
            runtime.node.own().boards[index as usize].claim(id, dissemination::rounds(team.size()));
        }
        let call = Call::new(Kind::Form, 0, &|| "the making of a group".into());
        let indices = team.all_gather(&call, &own.unwrap_or(u32::MAX).to_ne_bytes());
        team.boards[rank] = own;
        for (member, bytes) in indices?.iter().enumerate() {
            let (index, _) = wire::split::<u32>(bytes, member)?;
            let usable = index != u32::MAX && runtime.is_direct(team.members[member]);
            team.boards[member] = usable.then_some(index);
        }
        Ok(team)
    }

    fn new(runtime: Arc<Runtime>, id: u64, rank: usize, members: Box<[usize]>) -> Self {
        let (counts, splits, picks) = Default::default();
        Self {
            runtime,
            id,
            rank,
            boards: vec![None; members.len()].into(),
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

    /// The board on which `from` leaves its message of `round` for `to`, if it has one to use.
    #[inline]
    fn board(&self, round: usize, from: usize, to: usize) -> Option<(&Board, &Presence)> {
        let index = self.boards[to].filter(|_| round < board::ROUNDS)?;
        (from == self.rank || self.runtime.is_direct(self.members[from])).then_some(())?;
        let presence = self.runtime.node.mate(self.members[to])?.presence();
        Some((presence.boards.get(index as usize)?, presence))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Some(index) = self.boards[self.rank].filter(|_| !self.runtime.is_inherited()) {
            self.runtime.node.own().boards[index as usize].release();
            self.runtime.node.return_board(index);
        }
    }
}

/// One pass of a team. A note goes on the receiver's board if there is one, and else by UCX. One
/// that is too long for a board leaves only its head there.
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
    fn label(&self, round: usize) -> Label {
        Label { group: self.team.id, collective: self.number, round: round as u64 }
    }
}

impl Courier for Pass<'_> {
    #[inline]
    fn send(&self, round: usize, to: usize, note: Note<&[u8]>) -> Result<()> {
        let (team, Note { signature, mismatch, bytes }) = (self.team, note);
        let head = [signature, (bytes.len() as u64) << 1 | u64::from(mismatch)];
        if let Some(carrier) = self.carrier.filter(|_| round == 0) {
            return carrier(Arrival { group: team.id, collective: self.number, head });
        }
        let board = team.board(round, team.rank, to);
        let fits = bytes.len() <= SLOT_BYTES;
        if let Some((board, presence)) = board {
            ensure!(board.belongs_to(team.id), Mismatch, "rank {to} has dropped this group");
            board.slot(round, self.number).write(self.number, head, if fits { bytes } else { &[] });
            presence.bell.ring();
        }
        if board.is_none() || !fits {
            team.runtime.send_letter(team.members[to], self.label(round), head, bytes);
        }
        Ok(())
    }

    #[inline]
    fn receive(&self, round: usize, from: usize) -> Result<Note<Vec<u8>>> {
        let (team, runtime) = (self.team, &self.team.runtime);
        let peers = || vec![team.members[from]];
        let wait = Wait::new(self.kind.awaited(), &peers);
        let note =
            |head: [u64; 2], bytes| Note { signature: head[0], mismatch: head[1] & 1 != 0, bytes };
        if let Some((board, _)) = team.board(round, from, team.rank) {
            let slot = board.slot(round, self.number);
            let head = runtime.wait_for(wait, || slot.head(self.number))?;
            let len = (head[1] >> 1) as usize;
            if len <= SLOT_BYTES {
                return Ok(note(head, slot.bytes(len)));
            }
        }
        let (wait, label) = (wait.on(runtime.pool.receiver()), self.label(round));
        let Letter { head, bytes } = runtime.wait_for(wait, || runtime.mailbox.take(&label))?;
        Ok(note(head, bytes))
    }
}
