//! One rank's part of a window, as an origin sees it.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crate::error::error;
use crate::path::batch::Word;
use crate::path::channel::{Channel, Route};
use crate::path::control::Control;
use crate::{Error, Path, Result};

/// What an operation on a target may do without asking the window's epochs. It caches their
/// answer: the first operation of an epoch opens it, and the end of the epoch closes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Gate(u32);

impl Gate {
    pub const CLOSED: Self = Self(0);
    /// Operations may go ahead, out of line.
    pub const OPEN: Self = Self(1);
    /// Gets may use the target's memory inline. Nothing has written it in this epoch, so a flush
    /// has no store to order.
    pub const READ: Self = Self(2);
    /// All operations may.
    pub const WRITE: Self = Self(3);

    /// Only this worker's batches may, behind the request for the lock or post.
    #[inline]
    pub fn behind(worker: usize) -> Self {
        Self(4 + worker as u32)
    }
}

/// The fields of the direct path come first, to share a cache line. The alignment makes the size a
/// power of two, so that finding a rank's is a shift.
#[repr(C, align(128))]
pub(crate) struct Target {
    /// The gate once more, in a form that checks the bounds too: one more than `len` if it lets
    /// gets, or else all operations, go inline, and otherwise 0.
    pub(super) limits: [AtomicUsize; 2],
    pub(super) gate: AtomicU32,
    /// This process's rank in the world, which the target's locks record.
    pub(super) origin: u32,
    /// The bytes per unit of displacement.
    pub(super) unit: usize,
    pub(super) len: usize,
    /// Its memory, if that is mapped here, or null.
    pub(super) memory: *mut u8,
    /// Its control block, if this process works on that itself.
    pub(super) control: Option<Control>,
    /// In the window's group.
    pub(super) rank: usize,
    /// The best that it allows: see [`Window::path_to`](super::Window::path_to).
    pub(super) path: Path,
    /// A word at a displacement below this is in bounds, and goes into a batch as it is.
    pub(super) word_limit: AtomicUsize,
    pub(crate) route: Arc<Route>,
    pub(super) channels: OnceLock<Channels>,
    /// The channel that was used first, and often is the only one, with its worker. The processor
    /// can go ahead with this one while the thread's worker is still being looked up.
    pub(super) first_channel: OnceLock<(usize, Arc<Channel>)>,
}

// SAFETY: `memory` is window memory, which any thread may use.
unsafe impl Send for Target {}
// SAFETY: as above.
unsafe impl Sync for Target {}

pub(super) struct Channels {
    pub by_worker: Box<[OnceLock<Arc<Channel>>]>,
    /// Past the highest worker that has one.
    pub end: AtomicUsize,
}

impl Target {
    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    pub(super) fn gate(&self) -> Gate {
        Gate(self.gate.load(Acquire))
    }

    #[inline]
    pub(super) fn set_gate(&self, gate: Gate) {
        let limit = |open: bool| if open { self.len + 1 } else { 0 };
        self.limits[0].store(limit(gate == Gate::READ || gate == Gate::WRITE), Release);
        self.limits[1].store(limit(gate == Gate::WRITE), Release);
        self.gate.store(gate.0, Release);
    }

    /// Lets short updates go straight into batches, once it is known that they all go that way.
    pub(super) fn take_words(&self) {
        let limit = self.len.checked_sub(Word::LEN).map_or(0, |last| last / self.unit + 1);
        if self.word_limit.load(Relaxed) != limit {
            self.word_limit.store(limit, Relaxed);
        }
    }

    /// Whether the gate lets an operation that `writes`, or does not, reach up to `end` inline.
    #[inline(always)]
    pub(super) fn admits_inline(&self, writes: bool, end: usize) -> bool {
        end < self.limits[usize::from(writes)].load(Acquire)
    }

    /// The offset of `len` bytes at `displacement`, if they are within the target's memory.
    #[inline(always)]
    pub(super) fn offset_of(&self, displacement: usize, len: usize) -> Option<usize> {
        let offset = displacement.checked_mul(self.unit)?;
        (offset <= self.len.checked_sub(len)?).then_some(offset)
    }

    /// The offset of `displacement`, if the bytes `around` it are within the target's memory.
    pub(super) fn locate(&self, displacement: usize, around: Range<i128>) -> Result<usize> {
        let offset = (displacement as i128).saturating_mul(self.unit as i128);
        let within = offset.saturating_add(around.start) >= 0
            && offset.saturating_add(around.end) <= self.len as i128;
        let offset = usize::try_from(offset).ok().filter(|_| within);
        offset.ok_or_else(|| self.out_of_bounds(displacement, around))
    }

    #[cold]
    pub(super) fn out_of_bounds(&self, displacement: usize, around: Range<i128>) -> Error {
        let (rank, unit) = (self.rank(), self.unit as i128);
        let whole_units =
            [around.start, around.end, self.len as i128].iter().all(|bytes| bytes % unit == 0);
        let (scale, units) =
            if whole_units && unit > 1 { (unit, "elements") } else { (1, "bytes") };
        let at = (displacement as i128).saturating_mul(unit / scale);
        let [start, end] = [around.start, around.end].map(|bytes| at.saturating_add(bytes / scale));
        error!(
            Range,
            "{units} {start}..{end} are outside rank {rank}'s window of {}",
            self.len as i128 / scale
        )
    }

    /// The channels that have been used.
    #[inline]
    pub(super) fn channels(&self) -> impl Iterator<Item = &Arc<Channel>> + Clone {
        let slots =
            self.channels.get().map_or(&[][..], |all| &all.by_worker[..all.end.load(Relaxed)]);
        slots.iter().filter_map(OnceLock::get)
    }

    /// A worker's channel, if it has been used.
    #[inline(always)]
    pub(super) fn used_channel(&self, worker: usize) -> Option<&Arc<Channel>> {
        match self.first_channel.get() {
            Some((first, channel)) if *first == worker => Some(channel),
            _ => self.channels.get()?.by_worker.get(worker)?.get(),
        }
    }
}
