//! Counts of what a rank has done, kept only when asked for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use enum_iterator::Sequence;

use crate::settings::Path;
use crate::sys::launcher;

/// What is counted. [`Stats`] explains each.
#[derive(Clone, Copy, Sequence)]
pub(crate) enum Count {
    Direct,
    Batched,
    Native,
    Batches,
    CmaCopies,
    Lookups,
    FastboxBatches,
    Messages,
    Connections,
    FlushVisits,
    SendWaits,
    PollVisits,
}

pub(crate) struct Counters(Option<Box<[CachePadded<AtomicU64>; Count::CARDINALITY]>>);

impl Counters {
    pub(super) fn new(enabled: bool) -> Self {
        Self(enabled.then(Box::default))
    }

    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn count(&self, count: Count) {
        if let Some(counts) = &self.0 {
            counts[count as usize].fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub fn count_operation(&self, path: Path) {
        self.count(match path {
            Path::Direct => Count::Direct,
            Path::Batched => Count::Batched,
            Path::Native => Count::Native,
        });
    }

    /// Notes that an operation which was put in a batch goes by RDMA after all.
    pub fn recount_as_native(&self) {
        if let Some(counts) = &self.0 {
            let _ = counts[Count::Batched as usize]
                .fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
            self.count(Count::Native);
        }
    }

    pub(super) fn read(&self, workers: usize) -> Option<Stats> {
        let counts = self.0.as_deref()?;
        let of = |count: Count| counts[count as usize].load(Relaxed);
        Some(Stats {
            workers,
            direct: of(Count::Direct),
            batched: of(Count::Batched),
            native: of(Count::Native),
            batches: of(Count::Batches),
            kernel_copies: of(Count::CmaCopies),
            thread_lookups: of(Count::Lookups),
            hatch_batches: of(Count::FastboxBatches),
            messages: of(Count::Messages),
            connections: of(Count::Connections),
            flush_visits: of(Count::FlushVisits),
            poll_visits: of(Count::PollVisits),
            send_waits: of(Count::SendWaits),
            launcher_requests: launcher::requests(),
        })
    }
}

/// What a rank has done since it started, from [`World::stats`](crate::World::stats).
///
/// It displays the fields up to `hatch_batches`, as `key=value` pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
#[display(
    "workers={workers} direct={direct} batched={batched} native={native} batches={batches} \
     kernel_copies={kernel_copies} thread_lookups={thread_lookups} hatch_batches={hatch_batches}"
)]
pub struct Stats {
    /// The UCX workers made, the receive workers included.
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
    /// The `batches` that went to a rank of this node through a fastbox in shared memory.
    pub hatch_batches: u64,
    /// The active messages that UCX was given, of any kind. Handshakes and pings are left out.
    pub messages: u64,
    /// The UCX endpoints made, by all workers.
    pub connections: u64,
    /// How often a flush of all targets looked at one thread's work on one target.
    pub flush_visits: u64,
    /// How often a poll looked at a channel's unfinished requests, or retried a parked batch.
    pub poll_visits: u64,
    /// How often a long operation waited for UCX to be done with its source.
    pub send_waits: u64,
    /// The puts, gets and fences that this process has asked of its launcher, for any world.
    pub launcher_requests: u64,
}
