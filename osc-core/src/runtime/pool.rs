//! The workers of a process, and which thread uses which.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use thread_local::ThreadLocal;

use super::Runtime;
use super::port::OwnedPort;
use super::worker::Worker;
use crate::{Result, ucp};

/// A thread's place in the pool.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub worker: usize,
    /// True for one thread of each worker. The others share it.
    pub is_owner: bool,
}

impl Seat {
    /// Any thread's place at the receive worker.
    pub const GUEST: Self = Self { worker: 0, is_owner: false };
}

pub(crate) struct Pool {
    receiver: CachePadded<Worker>,
    /// Workers 1 and up, made in order.
    others: Box<[OnceLock<Box<CachePadded<Worker>>>]>,
    /// Each thread's worker. A new thread inherits the slot, and so the worker, of one that ended.
    slots: ThreadLocal<CachePadded<Seat>>,
    /// Counts the threads that had to share a worker, to spread them evenly.
    sharers: AtomicUsize,
    /// `None` once the runtime has ended. Held while a worker is made.
    context: Mutex<Option<Arc<ucp::Context>>>,
    /// Given up at the end: UCX 1.13 needs a descriptor to destroy a worker, and aborts without.
    spare: Mutex<Option<OwnedFd>>,
}

impl Pool {
    /// A pool of up to `most` workers, in which the calling thread has the receive worker.
    pub(super) fn new(context: Arc<ucp::Context>, most: usize) -> Self {
        let pool = Self {
            receiver: CachePadded::new(Worker::new(0, None)),
            others: (1..most).map(|_| OnceLock::new()).collect(),
            slots: ThreadLocal::new(),
            sharers: AtomicUsize::new(0),
            context: Mutex::new(Some(context)),
            spare: Mutex::new(eventfd(0, EventfdFlags::CLOEXEC).ok()),
        };
        if !thread_is_ending() {
            pool.slots.get_or(|| CachePadded::new(Seat { worker: 0, is_owner: true }));
        }
        pool
    }

    #[inline]
    pub fn receiver(&self) -> &Worker {
        &self.receiver
    }

    /// The worker with this index, which a thread has been given.
    #[inline]
    pub fn get(&self, index: usize) -> &Worker {
        let other = index.checked_sub(1).and_then(|at| self.others[at].get());
        other.map_or(&self.receiver, |worker| worker)
    }

    /// All but the receive worker.
    pub(super) fn others(&self) -> impl Iterator<Item = &Worker> {
        self.others.iter().map_while(|worker| Some(&***worker.get()?))
    }

    pub fn len(&self) -> usize {
        1 + self.others().count()
    }

    pub fn context(&self) -> Option<Arc<ucp::Context>> {
        self.context.lock().clone()
    }

    /// Destroys the workers, the receive worker last, and lets go of the context.
    pub(super) fn close(&self) {
        let _context = self.context.lock().take();
        self.spare.lock().take();
        self.others().chain([self.receiver()]).for_each(|worker| worker.replace_port(None));
    }
}

impl Runtime {
    /// The calling thread's seat, if it has one. This is the one thread-local lookup that an
    /// operation on a channel in use may make.
    #[inline(always)]
    pub fn seat(&self) -> Option<Seat> {
        self.stats.count_lookup();
        self.pool.slots.get().map(|seat| **seat)
    }

    /// The index of the worker at the calling thread's [`seat`](Self::seat), which it gets now if
    /// it has none.
    #[inline(always)]
    pub fn thread_worker(self: &Arc<Self>) -> usize {
        self.seat().unwrap_or_else(|| self.assign_seat()).worker
    }

    #[cold]
    fn assign_seat(self: &Arc<Self>) -> Seat {
        if thread_is_ending() {
            return Seat::GUEST;
        }
        **self.pool.slots.get_or(|| {
            let made = self.make_worker().unwrap_or_else(|error| {
                tracing::warn!("a thread shares a worker, since it cannot have its own: {error}");
                None
            });
            let shared = || (self.pool.sharers.fetch_add(1, Relaxed) + 1) % self.pool.len();
            CachePadded::new(Seat { worker: made.unwrap_or_else(shared), is_owner: made.is_some() })
        })
    }

    /// Makes the next worker, if the pool has room, and returns its index.
    fn make_worker(self: &Arc<Self>) -> Result<Option<usize>> {
        self.check()?;
        let context = self.pool.context.lock();
        let index = self.pool.len();
        let (Some(context), Some(place)) = (&*context, self.pool.others.get(index - 1)) else {
            return Ok(None);
        };
        self.check_room_for_worker()?;
        let port = OwnedPort::new(self.clone(), index, ucp::Worker::new(context.clone())?)?;
        place.get_or_init(|| Box::new(CachePadded::new(Worker::new(index, Some(port)))));
        Ok(Some(index))
    }
}

/// Whether this is a thread-local's destructor, running after `thread_local` has taken the thread's
/// slot back. Asking for a slot then would panic.
fn thread_is_ending() -> bool {
    static PROBE: ThreadLocal<()> = ThreadLocal::new();
    thread_local!(static PROBED: Cell<bool> = const { Cell::new(false) });
    if !PROBED.replace(true) {
        PROBE.get_or(|| ());
    }
    PROBE.get().is_none()
}
