//! What the ranks of one node see of each other through shared memory.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::bell::Bell;
use super::board::{Board, WORLD};
use super::hatch::Hatch;
use crate::Result;
use crate::error::ensure;
use crate::memory::process::{self, Direction};
use crate::memory::segment::{FileId, Segment, SharedFile};
use crate::sys::fence;

/// How many groups of a rank can have a [`Board`] at once.
const BOARDS: usize = 1024;
/// How many workers of other ranks can have a [`Hatch`] at one. Each of its polls looks at them all.
const HATCHES: usize = 32;

/// One rank's corner of shared memory. All zeros is its first state.
#[repr(C)]
pub(crate) struct Presence {
    /// A failure that a mate has reported, or 0.
    pub(super) failure: AtomicU64,
    /// The threads that are waiting in the library, asleep or not.
    pub(super) waiting: CachePadded<AtomicU32>,
    pub bell: Bell,
    /// The bell's sleepers that wait for a message, by its worker. Workers share the counts.
    sleeping_on: [AtomicU32; 32],
    /// Whether the receive worker is left to a sleeping thread, which only UCX's messages wake.
    pub(super) dormant: CachePadded<AtomicBool>,
    /// The hatches that have been asked for. Each is its worker's for good.
    hatches_wanted: CachePadded<AtomicU32>,
    hatches: [Hatch; HATCHES],
    pub boards: [Board; BOARDS],
}

impl Presence {
    /// Rings the bell after a write that only those waiting on `worker` can be waiting for.
    #[inline]
    pub(super) fn ring_for(&self, worker: usize) {
        fence::full();
        if self.sleeping_on(worker).load(SeqCst) != 0 {
            self.bell.ring_after_fence();
        }
    }

    #[inline]
    pub(super) fn sleeping_on(&self, worker: usize) -> &AtomicU32 {
        &self.sleeping_on[worker % self.sleeping_on.len()]
    }

    /// Whether a thread of this rank is waiting in the library, and so answers messages promptly.
    #[inline]
    pub fn is_attentive(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn is_dormant(&self) -> bool {
        self.dormant.load(Relaxed)
    }

    /// Reserves a hatch, if any is left.
    pub(super) fn take_hatch(&self) -> Option<usize> {
        Some(self.hatches_wanted.fetch_add(1, SeqCst) as usize).filter(|&index| index < HATCHES)
    }

    #[inline]
    pub(super) fn hatch(&self, index: usize) -> &Hatch {
        &self.hatches[index]
    }

    #[inline]
    pub(super) fn hatches_taken(&self) -> &[Hatch] {
        &self.hatches[..HATCHES.min(self.hatches_wanted.load(Relaxed) as usize)]
    }
}

/// A rank of this node whose memory this process can map. It may be this rank.
pub(crate) struct Mate {
    pid: u32,
    /// Whether it is under the same limit on memory as this rank.
    pub shares_cgroup: bool,
    segment: Segment,
    /// Cleared once the kernel has refused any copy to or from this process.
    allows_copies: AtomicBool,
}

impl Mate {
    fn map(file: &SharedFile, pid: u32, shares_cgroup: bool) -> Result<Self> {
        let segment = file.map(size_of::<Presence>())?;
        Ok(Self { pid, shares_cgroup, segment, allows_copies: true.into() })
    }

    #[inline]
    pub fn presence(&self) -> &Presence {
        // SAFETY: the segment is aligned and large enough, and all in it is `Sync` and valid when zero.
        unsafe { self.segment.base().cast().as_ref() }
    }

    #[inline]
    pub fn allows_copies(&self) -> bool {
        self.allows_copies.load(Relaxed)
    }

    /// Has the kernel copy between this process and the mate's, and says whether it did.
    ///
    /// # Safety
    ///
    /// As for [`process::copy`].
    pub unsafe fn copy(&self, way: Direction, local: *mut u8, remote: u64, len: usize) -> bool {
        if !self.allows_copies() {
            return false;
        }
        // SAFETY: the caller's promise.
        let outcome = unsafe { process::copy(self.pid, way, local, remote, len) };
        if outcome.is_err_and(|why| why != Errno::FAULT) {
            self.allows_copies.store(false, Relaxed);
        }
        outcome.is_ok()
    }
}

pub(crate) struct Node {
    own: Mate,
    /// Held for as long as this rank takes part in the job.
    _file: SharedFile,
    rank: usize,
    /// The other ranks of the node, or none unless they can all map each other.
    mates: FxHashMap<usize, Mate>,
    /// Those on either side in a ring, whose end this rank is to notice. With two watchers each,
    /// a rank that a debugger has stopped hides nobody's end.
    watched: Vec<(usize, SharedFile)>,
    free_boards: Mutex<Vec<u32>>,
}

impl Node {
    /// Also returns what the other ranks need to [`meet`](Self::meet) this one.
    pub(super) fn new(rank: usize) -> Result<(Self, FileId)> {
        let (file, id) = SharedFile::create()?;
        let own = Mate::map(&file, id.pid, true)?;
        file.hold()?;
        own.presence().boards[0].claim(WORLD, 0);
        let free_boards = Mutex::new((1..BOARDS as u32).rev().collect());
        let (mates, watched) = Default::default();
        Ok((Self { own, _file: file, rank, mates, watched, free_boards }, id))
    }

    /// Maps the presence of `rank`. Call it in ring order, starting after this rank.
    pub(super) fn meet(&mut self, rank: usize, id: FileId, shares_cgroup: bool) -> Result<()> {
        // Closing a second descriptor of a file would release this process's hold on it.
        ensure!(id.pid != self.own.pid, Resource, "rank {rank} is in this process");
        let file = SharedFile::open(id)?;
        let mate = Mate::map(&file, id.pid, shares_cgroup)?;
        self.mates.insert(rank, mate);
        self.watched.truncate(1);
        self.watched.push((rank, file));
        Ok(())
    }

    /// Treats the rest of the node as if it were elsewhere.
    pub(super) fn forget_mates(&mut self) {
        self.mates.clear();
        self.watched.clear();
    }

    #[inline]
    pub fn own(&self) -> &Presence {
        self.own.presence()
    }

    #[inline]
    pub fn mate(&self, rank: usize) -> Option<&Mate> {
        if rank == self.rank { Some(&self.own) } else { self.mates.get(&rank) }
    }

    /// The presences of the node's other ranks.
    pub fn others(&self) -> impl Iterator<Item = &Presence> {
        self.mates.values().map(Mate::presence)
    }

    /// Wakes the sleeping threads of every rank here, after a write that any may be waiting for.
    pub fn ring_all(&self) {
        fence::full();
        self.others().chain([self.own()]).for_each(|it| it.bell.ring_after_fence());
    }

    /// A watched rank whose process has ended.
    pub(super) fn departed(&self) -> Option<usize> {
        self.watched.iter().find(|(_, file)| file.is_abandoned()).map(|&(rank, _)| rank)
    }

    /// Reserves one of this rank's boards, if any is left.
    pub fn take_board(&self) -> Option<u32> {
        self.free_boards.lock().pop()
    }

    pub fn return_board(&self, board: u32) {
        self.free_boards.lock().push(board);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_the_kernel_cannot_reach_fails_only_its_own_copy() {
        let (node, from, mut to) = (Node::new(0).unwrap().0, 7u8, 0u8);
        // SAFETY: both bytes are this test's, and the kernel checks the other address.
        let mut read = |at: usize| unsafe { node.own.copy(Direction::Read, &mut to, at as u64, 1) };
        assert!(!read(0));
        assert!(read((&raw const from).expose_provenance()));
        assert_eq!(to, 7);
    }
}
