//! The origin's side of aggregation: it fills a channel's open batch, sends it, and takes the reply.
//!
//! Any thread may flush a channel, so a lock guards the open batch. Whoever takes it first moves
//! the words in the channel's ring there, so that they keep their place among its operations.

mod append;
mod credit;
mod flush;
mod idle;
mod signals;
mod transmit;
mod words;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::backlog::Backlog;
use super::open_batch::OpenBatch;
use super::reply::Fetch;
use super::sizes::Sizes;
use crate::Error;
use crate::completion::tracker::{self, Tracker};
use crate::protocol::channel::Link;
use crate::protocol::pools::Rings;
use crate::runtime::topology::Medium;

const NO_RING: usize = usize::MAX;

pub(crate) struct Sender {
    rings: Arc<Rings>,
    /// Which of those it has. Only the worker's own thread changes that, under the lock.
    ring: AtomicUsize,
    tracker: Tracker<State, Fetch>,
    /// The newest batch that fetches anything.
    last_fetch: AtomicU64,
    /// The newest batch that has a [`Signal::Order`].
    last_order: AtomicU64,
    pub backlog: Backlog,
    pub(super) sizes: Sizes,
    pub link: Link,
    /// The first error that the target has answered with and no call has returned.
    refusal: Mutex<Option<Error>>,
    has_refusal: AtomicBool,
}

/// What the lock guards.
#[derive(Default)]
pub(crate) struct State {
    pub(super) batch: OpenBatch,
    sequence: u32,
    /// The newest batch that has gone as a message.
    last_message: u64,
    /// Whether the next message has a signal that must not overtake the channel's RDMA.
    follows_rdma: bool,
    /// The batch that was newest at the progress thread's last tick, or `None` if it is not on its list.
    last_ticked: Option<u64>,
    ring: RingState,
    words_without_ring: u32,
}

/// Whether the ring's writer may add words without taking the lock afterwards.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RingState {
    #[default]
    Closed,
    Open,
    /// It may not, but only the heavy fence before the next tick makes sure that it knows.
    Closing,
}

pub(crate) type Open<'a> = tracker::Open<'a, State, Fetch>;

impl Sender {
    pub fn new(link: Link, medium: Medium) -> Self {
        let (last_fetch, last_order, backlog, refusal, has_refusal) = Default::default();
        let (rings, ring) = (link.pools.rings(link.worker), NO_RING.into());
        let (tracker, sizes) = (Tracker::new(State::default()), Sizes::of(medium));
        Self {
            rings,
            ring,
            tracker,
            last_fetch,
            last_order,
            backlog,
            sizes,
            link,
            refusal,
            has_refusal,
        }
    }

    /// Locks the open batch, which then holds or follows all that has been issued.
    #[inline(always)]
    fn lock(&self) -> Open<'_> {
        self.with_ring(self.tracker.lock())
    }

    #[inline(always)]
    fn with_ring<'a>(&self, mut open: Open<'a>) -> Open<'a> {
        if let Some(ring) = self.ring() {
            let word = |number| bytemuck::cast(ring.get(number));
            ring.drain(|numbers| self.record_words(&mut open, numbers.map(word)));
        }
        open
    }
}
