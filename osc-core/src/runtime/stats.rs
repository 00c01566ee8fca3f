//! Counts of what a rank has done, kept only when asked for.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Runtime;
use crate::Path;

pub(crate) struct Counters(Option<Box<Counts>>);

#[derive(Default)]
struct Counts {
    operations: [CachePadded<AtomicU64>; 3],
    batches: CachePadded<AtomicU64>,
    kernel_copies: CachePadded<AtomicU64>,
    lookups: CachePadded<AtomicU64>,
    hatch_batches: CachePadded<AtomicU64>,
}

impl Counters {
    pub(super) fn new(enabled: bool) -> Self {
        Self(enabled.then(Box::default))
    }

    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn count_operation(&self, path: Path) {
        self.count(|counts| &counts.operations[path as usize]);
    }

    #[inline]
    pub fn count_batch(&self) {
        self.count(|counts| &counts.batches);
    }

    #[inline]
    pub fn count_kernel_copy(&self) {
        self.count(|counts| &counts.kernel_copies);
    }

    #[inline]
    pub(super) fn count_lookup(&self) {
        self.count(|counts| &counts.lookups);
    }

    #[inline]
    pub(super) fn count_hatch_batch(&self) {
        self.count(|counts| &counts.hatch_batches);
    }

    #[inline]
    fn count(&self, counter: impl FnOnce(&Counts) -> &AtomicU64) {
        if let Some(counts) = &self.0 {
            counter(counts).fetch_add(1, Relaxed);
        }
    }
}

/// What a rank has done since it started, from [`World::stats`](crate::World::stats).
///
/// It displays as `key=value` pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The UCX workers made, the receive worker included.
    pub workers: usize,
    /// The operations issued on the direct path.
    pub direct: u64,
    /// The operations issued on the batched path.
    pub batched: u64,
    /// The operations issued on the native path.
    pub native: u64,
    /// The messages that carried the batched operations.
    pub batches: u64,
    /// The copies that the kernel made for this rank's batched puts and gets, within one node.
    pub kernel_copies: u64,
    /// How often a thread looked up its worker.
    pub thread_lookups: u64,
    /// The `batches` that went to a rank of this node through the library's own shared memory.
    pub hatch_batches: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workers, direct, batched, native, batches, kernel_copies, .. } = self;
        let Self { thread_lookups, hatch_batches, .. } = self;
        write!(
            f,
            "workers={workers} direct={direct} batched={batched} native={native} batches={batches} \
             kernel_copies={kernel_copies} thread_lookups={thread_lookups} \
             hatch_batches={hatch_batches}"
        )
    }
}

impl Runtime {
    pub fn stats(&self) -> Option<Stats> {
        let counts = self.stats.0.as_deref()?;
        let operations = |path: Path| counts.operations[path as usize].load(Relaxed);
        Some(Stats {
            workers: self.pool.len(),
            direct: operations(Path::Direct),
            batched: operations(Path::Batched),
            native: operations(Path::Native),
            batches: counts.batches.load(Relaxed),
            kernel_copies: counts.kernel_copies.load(Relaxed),
            thread_lookups: counts.lookups.load(Relaxed),
            hatch_batches: counts.hatch_batches.load(Relaxed),
        })
    }

    /// The line that `OSC_STATS` prints.
    pub(super) fn stats_line(&self) -> Option<String> {
        let (rank, transports) = (self.topology.rank, self.topology.transports.join(","));
        Some(format!("osc: rank={rank} transports={transports} {}\n", self.stats()?))
    }
}
