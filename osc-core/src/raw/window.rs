//! The raw window: what it holds, what it says about itself, and its end.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, mem};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, RwLock};

use super::sole::Sole;
use super::target::{Channels, Gate, Target};
use crate::device::Remote;
use crate::error::{ensure, error};
use crate::path::channel::Channel;
use crate::path::control::Control;
use crate::path::inbox::Inbox;
use crate::path::regions::{Keeper, Regions};
use crate::runtime::message::Token;
use crate::runtime::{Resource, Runtime};
use crate::shim::{BriefGuard, BriefMutex};
use crate::sync::collective::{Call, Kind};
use crate::sync::epochs::{Access, Epochs};
use crate::sync::team::Team;
use crate::sync::turns::Turns;
use crate::sys::fork::Inheritable;
use crate::{Error, Path, Result, ucp};

/// A window of bytes. See [the module](super).
///
/// Dropping it does not free it: until [`free`](Self::free) or finalize, peers can reach its memory.
#[doc(alias = "MPI_Win")]
pub struct Window {
    pub(crate) targets: Box<[Target]>,
    pub(crate) runtime: Arc<Runtime>,
    pub(super) team: Arc<Team>,
    /// The targets that have channels.
    pub(super) used: boxcar::Vec<usize>,
    /// Whether all threads' atomics share one channel, and so keep their order.
    pub(super) ordered: bool,
    pub(super) dynamic: bool,
    /// Counts the group's windows, alike on all its ranks.
    pub(super) number: u64,
    /// A [`Summary`] of `books`, for flushes.
    pub(super) summary: AtomicU8,
    pub(super) books: CachePadded<BriefMutex<Books>>,
    /// Declared before the inbox, which owns the memory.
    pub(super) registration: Mutex<Option<ucp::Registration>>,
    pub(super) inbox: Arc<Inbox>,
    pub(super) token: Token,
    /// The owner of the program's own memory, until it is handed back.
    pub(super) keeper: Mutex<Option<Keeper>>,
    pub(super) this: Weak<Self>,
}

/// What only the slow paths look at. Nobody waits for a peer while holding it.
pub(super) struct Books {
    pub epochs: Epochs,
    pub turns: Turns,
    /// The gates that are open in an epoch on all targets.
    pub opened: Vec<usize>,
    /// Whether nobody is left to wait for the exposure epoch, so that it ends by itself.
    pub exposure_abandoned: bool,
    /// Whether a typed guard of the fence epoch is alive, through which operations may come.
    pub fence_guarded: bool,
    /// While finalize keeps epochs from opening, the access that there was before.
    pub sealed: Option<Access>,
    /// A lock that `epochs` and `turns` do not know of yet.
    pub sole: Option<Sole>,
}

impl Books {
    fn check_idle(&self) -> Result<()> {
        self.epochs.check_only_fence("finalize")?;
        if self.fence_guarded { Err(self.epochs.forbid("finalize")) } else { Ok(()) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Summary {
    Closed,
    AllTargets,
    SomeTargets,
}

/// The lock on the [`Books`], which publishes their summary when dropped.
pub(super) struct BooksGuard<'a>(BriefGuard<'a, Books>, &'a AtomicU8);

impl Deref for BooksGuard<'_> {
    type Target = Books;

    #[inline]
    fn deref(&self) -> &Books {
        &self.0
    }
}

impl DerefMut for BooksGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Books {
        &mut self.0
    }
}

impl Drop for BooksGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let summary = match self.epochs.access {
            Access::LockAll { .. } | Access::Fence { .. } => Summary::AllTargets,
            Access::Locks | Access::Started => Summary::SomeTargets,
            Access::Closed | Access::Changing | Access::Freed => Summary::Closed,
        };
        if self.1.load(Relaxed) != summary as u8 {
            self.1.store(summary as u8, Release);
        }
    }
}

impl Window {
    /// This process's rank in the window's group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.team.rank
    }

    /// The number of ranks in the window's group.
    #[inline]
    pub fn size(&self) -> usize {
        self.targets.len()
    }

    /// The bytes that `target` exposes. A dynamic window has none but its regions.
    pub fn len(&self, target: usize) -> Result<usize> {
        self.target(target).map(|target| if self.dynamic { 0 } else { target.len })
    }

    /// The bytes per unit of displacement at `target`.
    pub fn unit(&self, target: usize) -> Result<usize> {
        Ok(self.target(target)?.unit)
    }

    /// How puts and gets travel to `target`.
    pub fn path(&self, target: usize) -> Result<Path> {
        Ok(self.path_to(self.target(target)?, 0))
    }

    /// Where the memory of `target` is in this process, if it is mapped here. It stays so while
    /// this value lives.
    #[doc(alias = "MPI_Win_shared_query")]
    pub fn memory(&self, target: usize) -> Result<Option<NonNull<u8>>> {
        Ok(NonNull::new(self.target(target)?.memory))
    }

    /// Adds `len` bytes at `memory` to a dynamic window, at byte `offset` of this rank's part.
    ///
    /// An operation must lie within one region, or in several whose offsets are their addresses.
    ///
    /// # Safety
    ///
    /// Until it is detached, the window freed or the world finalized, the memory stays valid and
    /// may be written from any thread.
    #[doc(alias = "MPI_Win_attach")]
    pub unsafe fn attach(&self, offset: usize, memory: *mut u8, len: usize) -> Result<()> {
        self.regions("attach")?.write().attach(offset, memory, len, &mut None)
    }

    /// Removes the region that starts at byte `offset`. On return nothing touches its memory.
    #[doc(alias = "MPI_Win_detach")]
    pub fn detach(&self, offset: usize) -> Result<()> {
        self.regions("detach")?.write().detach(offset).map(drop)
    }

    /// Frees the window, together with the group's other ranks. No epoch may be open, though a
    /// fence that no operation has followed does not count.
    #[doc(alias = "MPI_Win_free")]
    pub fn free(&self) -> Result<()> {
        let mut books = self.settled_books()?;
        books.epochs.check_only_fence("free")?;
        if !books.epochs.is_strict() {
            books.epochs.check_closed("free")?;
        }
        let before = mem::replace(&mut books.epochs.access, Access::Changing);
        self.close_gates(&mut books);
        drop(books);
        let describe = || format!("the free of window {}", self.number);
        self.unmap_devices();
        let agreed = self
            .complete_all()
            .and_then(|()| self.team.barrier(&Call::new(Kind::Free, self.number, &describe)));
        self.books()?.epochs.access = if agreed.is_ok() { Access::Freed } else { before };
        agreed?;
        self.all_channels().for_each(|channel| channel.close());
        self.runtime.pool.receiver().with_port(|port| port.unsubscribe(self.token));
        self.registration.lock().take();
        self.runtime.release(self.token);
        Ok(())
    }

    /// Comes before the barrier after which the other ranks may free their device memory.
    fn unmap_devices(&self) {
        self.targets.iter().filter_map(|it| it.route.device.as_ref()).for_each(Remote::unmap);
    }

    pub(crate) fn regions(&self, call: &str) -> Result<&RwLock<Regions>> {
        let freed = self.books()?.epochs.access == Access::Freed;
        ensure!(!freed, Sync, "{call} is not allowed now: the window has been freed");
        let regions = self.inbox.applier.regions();
        regions.ok_or_else(|| error!(Flavor, "{call} needs a dynamic window"))
    }

    /// Does what a guard does when dropped, unless this is a forked child, whose guards are copies.
    #[inline(always)]
    pub(crate) fn on_drop<R>(&self, end: impl FnOnce(&Self) -> R) {
        if !self.runtime.is_inherited() {
            end(self);
        }
    }

    /// The owner of the program's own memory, once the window is freed.
    pub(crate) fn take_keeper(&self) -> Option<Keeper> {
        self.keeper.lock().take()
    }

    #[inline(always)]
    pub(crate) fn target(&self, rank: usize) -> Result<&Target> {
        self.targets.get(rank).ok_or_else(|| self.no_such_rank(rank))
    }

    #[cold]
    fn no_such_rank(&self, rank: usize) -> Error {
        error!(Rank, "rank {rank} is not in the window's group of {}", self.size())
    }

    #[inline]
    pub(super) fn own_control(&self) -> &Control {
        &self.inbox.applier.control
    }

    /// Locks the books, unless the runtime is ending. Its end closes the gates under this lock, so
    /// none is opened afterwards.
    #[inline]
    pub(super) fn books(&self) -> Result<BooksGuard<'_>> {
        self.runtime.check()?;
        let books = self.open_books();
        if self.runtime.is_decided() {
            drop(books);
            return Err(self.runtime.final_error());
        }
        Ok(books)
    }

    #[inline]
    fn open_books(&self) -> BooksGuard<'_> {
        let mut books = BooksGuard(self.books.lock(), &self.summary);
        books.enter_sole_lock();
        books
    }

    #[inline]
    pub(super) fn is(&self, summary: Summary) -> bool {
        self.summary.load(Acquire) == summary as u8
    }

    /// A worker's channel to `target`.
    #[inline(always)]
    pub(super) fn channel<'a>(&self, target: &'a Target, worker: usize) -> &'a Arc<Channel> {
        target.used_channel(worker).unwrap_or_else(|| self.make_channel(target, worker))
    }

    /// Whoever can see a channel can also find it from `used` and `end`, which are set first.
    #[cold]
    fn make_channel<'a>(&self, target: &'a Target, worker: usize) -> &'a Arc<Channel> {
        let channels = target.channels.get_or_init(|| {
            self.used.push(target.rank());
            let by_worker =
                (0..self.runtime.settings.max_workers).map(|_| OnceLock::new()).collect();
            Channels { by_worker, end: AtomicUsize::new(0) }
        });
        let channel = channels.by_worker[worker].get_or_init(|| {
            channels.end.fetch_max(worker + 1, Relaxed);
            Channel::new(self.runtime.clone(), target.route.clone(), worker)
        });
        target.first_channel.get_or_init(|| (worker, channel.clone()));
        channel
    }

    #[inline]
    pub(super) fn used_targets(&self) -> impl Iterator<Item = &Target> + Clone {
        self.used.iter().map(|(_, &rank)| &self.targets[rank])
    }

    #[inline]
    pub(super) fn all_channels(&self) -> impl Iterator<Item = &Arc<Channel>> + Clone {
        self.used_targets().flat_map(Target::channels)
    }
}

impl Resource for Window {
    fn check_idle(&self) -> Result<()> {
        self.settled_books()?.check_idle()
    }

    fn seal(&self) -> Result<()> {
        let mut books = self.open_books();
        books.check_idle()?;
        books.sealed = Some(mem::replace(&mut books.epochs.access, Access::Changing));
        self.close_gates(&mut books);
        Ok(())
    }

    fn unseal(&self) {
        let mut books = self.open_books();
        books.epochs.access = books.sealed.take().unwrap_or(books.epochs.access);
    }

    fn finish(&self) -> Result<()> {
        self.unmap_devices();
        self.complete_all()
    }

    fn close(&self) {
        let _books = self.books.lock();
        self.targets.iter().for_each(|target| target.set_gate(Gate::CLOSED));
        self.registration.lock().take();
    }
}

/// With the gates closed, a child's operations get the runtime's error before they touch anything.
impl Inheritable for Window {
    fn mark_inherited(&self) {
        let open = self.targets.iter().filter(|target| target.gate() != Gate::CLOSED);
        open.for_each(|target| target.set_gate(Gate::CLOSED));
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut window = f.debug_struct("Window");
        window
            .field("number", &self.number)
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
