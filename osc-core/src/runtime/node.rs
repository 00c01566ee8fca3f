//! What the ranks of one node see of each other through shared memory.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::hazard::Registry;
use super::shared::Shared;
use super::slots::WORLD;
use crate::Result;
use crate::error::ensure;
use crate::memory::segment::{FileId, KnownProcess, Mapped, SharedFile};
use crate::sys::cma::Process;
use crate::sys::fence;

/// A rank of this node whose memory this process can map. It may be this rank.
pub(crate) struct LocalPeer {
    pub process: Process,
    /// Whether it is under the same limit on memory as this rank.
    pub shares_cgroup: bool,
    shared: Mapped<Shared>,
}

impl LocalPeer {
    fn map(file: &SharedFile, pid: u32, shares_cgroup: bool) -> Result<Self> {
        Ok(Self { process: Process::new(pid), shares_cgroup, shared: Mapped::new(file)? })
    }

    #[inline]
    pub fn shared(&self) -> &Shared {
        self.shared.get()
    }
}

pub(crate) struct Node {
    own: LocalPeer,
    /// Held for as long as this rank takes part in the job.
    _file: SharedFile,
    rank: usize,
    /// The other ranks of the node, or none unless they can all map each other.
    peers: FxHashMap<usize, LocalPeer>,
    /// Those on either side in a ring, whose end this rank is to notice. With two watchers each,
    /// a rank that a debugger has stopped hides nobody's end.
    watched: Vec<(usize, SharedFile)>,
    pub(super) hazards: Registry,
    /// The rank that made the file of the latest window.
    pub creator: Mutex<Option<KnownProcess>>,
}

impl Node {
    /// Also returns what the other ranks need to [`meet`](Self::meet) this one.
    pub(super) fn new(rank: usize) -> Result<(Self, FileId)> {
        let (file, id) = SharedFile::create()?;
        let own = LocalPeer::map(&file, id.pid, true)?;
        file.hold()?;
        own.shared().slots[0].claim(WORLD, 0);
        own.shared().has_heavy_fence.store(fence::has_heavy_on_node(), Relaxed);
        let (peers, watched, hazards, creator) = Default::default();
        Ok((Self { own, _file: file, rank, peers, watched, hazards, creator }, id))
    }

    /// Maps the shared state of `rank`. Call it in ring order, starting after this rank.
    pub(super) fn meet(&mut self, rank: usize, id: FileId, shares_cgroup: bool) -> Result<()> {
        // Closing a second descriptor of a file would release this process's hold on it.
        ensure!(id.pid != self.own.process.pid, Resource, "rank {rank} is in this process");
        let file = SharedFile::open(id, &mut None)?;
        let peer = LocalPeer::map(&file, id.pid, shares_cgroup)?;
        self.peers.insert(rank, peer);
        self.watched.truncate(1);
        self.watched.push((rank, file));
        Ok(())
    }

    /// Treats the rest of the node as if it were elsewhere.
    pub(super) fn forget_peers(&mut self) {
        self.peers.clear();
        self.watched.clear();
    }

    #[inline]
    pub fn own(&self) -> &Shared {
        self.own.shared()
    }

    #[inline]
    pub fn local_peer(&self, rank: usize) -> Option<&LocalPeer> {
        if rank == self.rank { Some(&self.own) } else { self.peers.get(&rank) }
    }

    /// The shared state of the node's other ranks.
    pub fn others(&self) -> impl Iterator<Item = &Shared> {
        self.peers.values().map(LocalPeer::shared)
    }

    /// Wakes the sleeping threads of every rank here, after a write that any may be waiting for.
    pub fn ring_all(&self) {
        fence::full();
        self.others().chain([self.own()]).for_each(|it| it.doorbell.ring_after_fence());
    }

    /// A watched rank whose process has ended.
    pub(super) fn departed(&self) -> Option<usize> {
        self.watched.iter().find(|(_, file)| file.is_abandoned()).map(|&(rank, _)| rank)
    }

    /// A rank with a thread whose hazard has `mode`.
    pub fn rank_with_hazard(&self, mode: u32) -> Option<usize> {
        let mut all = self.peers.iter().chain([(&self.rank, &self.own)]);
        all.find(|(_, peer)| peer.shared().hazards.has(mode)).map(|(&rank, _)| rank)
    }
}
