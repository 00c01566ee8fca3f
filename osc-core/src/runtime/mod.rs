//! The context, the workers, progress, liveness and shutdown: all that a process has once per
//! [`World`](crate::World). It carries messages for the layers above without knowing what they mean.

pub(crate) mod bell;
pub(crate) mod board;
pub(crate) mod budget;
mod crowding;
mod exchange;
mod failure;
mod hatch;
mod liveness;
pub(crate) mod mailbox;
pub(crate) mod message;
pub(crate) mod node;
mod pace;
pub(crate) mod pool;
pub(crate) mod port;
mod progress;
mod shutdown;
mod start;
pub(crate) mod stats;
pub(crate) mod topology;
mod transport;
pub(crate) mod wait;
pub(crate) mod worker;

use parking_lot::Mutex;

pub(crate) use failure::Cause;
pub(crate) use progress::{Chore, Tended};
pub(crate) use shutdown::Resource;
pub(crate) use start::Options;

use self::topology::Medium;
use crate::memory::kernel::Kernel;
use crate::settings::Settings;
use crate::sys::room::Cgroups;
use crate::{Bootstrap, Result};

pub(crate) struct Runtime {
    pub settings: Settings,
    pub topology: topology::Topology,
    pub node: node::Node,
    pub pool: pool::Pool,
    pub mailbox: mailbox::Mailbox,
    pub stats: stats::Counters,
    pub kernels: &'static [Kernel],
    pub launcher: String,
    #[cfg(feature = "device")]
    pub staging: crate::device::Pool,
    bootstrap: Mutex<Box<dyn Bootstrap>>,
    /// The same on all ranks, and different in every other world.
    job: u64,
    cgroups: Cgroups,
    waits: wait::Waits,
    progress: progress::Progress,
    liveness: liveness::Liveness,
    fate: failure::Fate,
    shutdown: shutdown::Shutdown,
}

impl Runtime {
    /// Whether this rank and `rank` work in each other's memory rather than by messages. Both give
    /// the same answer.
    pub fn is_direct(&self, rank: usize) -> bool {
        self.settings.path.is_none()
            && self.topology.peers[rank].best_medium == Medium::Memory
            && self.node.mate(rank).is_some()
    }

    /// What really connects this rank to `rank`. The first call may make `worker`'s endpoint to it.
    ///
    /// Only verbs leave doubt: UCX gives up `rc` in a large job, and a device may not reach the peer.
    #[inline]
    pub fn medium(&self, rank: usize, worker: usize) -> Medium {
        let peer = &self.topology.peers[rank];
        *peer.medium.get_or_init(|| {
            let is_open = self.topology.has_verbs && rank != self.topology.rank;
            let used =
                is_open.then(|| self.pool.get(worker).with_port(|port| port.transports(rank)));
            used.flatten().and_then(|it| Medium::of_endpoint(&it)).unwrap_or(peer.best_medium)
        })
    }

    /// What carries messages to `rank`: `self`, `shm`, or UCX's name for a network transport.
    pub fn transport(&self, rank: usize) -> Result<String> {
        self.check()?;
        if self.is_direct(rank) {
            return Ok(if rank == self.topology.rank { "self" } else { "shm" }.into());
        }
        let named = self.pool.receiver().with_port(|port| port.transports(rank));
        Ok(match named.iter().flatten().next().map(String::as_str) {
            Some("posix" | "sysv" | "xpmem") => "shm".into(),
            Some(name) => name.into(),
            None => "unknown".into(),
        })
    }
}
