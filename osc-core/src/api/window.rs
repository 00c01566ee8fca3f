//! The typed window, and what can be done with it outside an epoch.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::element::describe;
use super::{Element, Group, View};
use crate::error::{ensure, error};
use crate::memory::regions::MemoryOwner;
use crate::runtime::wait;
use crate::sync::epochs::Epochs;
use crate::sync::notify;
use crate::{LockKind, Path, Refused, Result, raw};

/// Memory of each rank of a [`Group`] that all of them can reach, in elements of `T`.
///
/// Operations belong to an [`Epoch`](crate::Epoch), which [`lock_all`](Self::lock_all),
/// [`lock`](Self::lock), [`fence`](Self::fence) or [`start`](Self::start) opens.
///
/// End it with [`free`](Self::free). Dropping it does not communicate, so its memory stays, and
/// peers can go on using it, until finalize.
#[doc(alias = "MPI_Win")]
#[derive(derive_more::Debug)]
#[debug("{raw:?}")]
pub struct Window<T> {
    pub(super) raw: raw::Window,
    group: Group,
    /// The offset of the next region to be attached.
    next_region: AtomicUsize,
    element: PhantomData<T>,
}

impl<T: Element> Window<T> {
    pub(super) fn new(raw: raw::Window, group: Group) -> Self {
        Self { raw, group, next_region: AtomicUsize::new(1), element: PhantomData }
    }

    /// They stay where they are when the window moves.
    #[inline(always)]
    pub(super) fn epochs(&self) -> &Epochs {
        &self.raw.0.epochs
    }

    /// The group that made the window. Ranks in calls on the window are that group's.
    #[doc(alias = "MPI_Win_get_group")]
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The number of elements that `target` has, not counting attached regions.
    pub fn len(&self, target: usize) -> Result<usize> {
        Ok(self.raw.len(target)? / size_of::<T>())
    }

    /// This rank's elements, at any time, whoever else is using them.
    pub fn local(&self) -> View<'_, T> {
        let view = View::of(self.epochs().targets.at(self.raw.rank())).unwrap_or_default();
        if self.epochs().is_read_only.load(Relaxed) { view.read_only() } else { view }
    }

    /// Gives `work` this rank's elements as a slice, under an exclusive lock that keeps all others
    /// out. It is refused while an epoch is open.
    ///
    /// It waits for every other rank's [`lock_all`](Self::lock_all) to end, so it needs a barrier
    /// before the next of those. [`Group::allocate_with`] initialises a window with no such trap.
    pub fn with_local<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let state = self.epochs().settled_state()?;
        state.check_unexposed("with_local").and_then(|()| state.check_closed("with_local"))?;
        drop(state);
        const ADVICE: &str = "; this is with_local, which waits for every rank's lock_all to end";
        let lock = wait::with_advice(ADVICE, || self.lock(self.raw.rank(), LockKind::Exclusive))?;
        let local = self.local();
        // SAFETY: the elements are valid and aligned. Nothing here can reach them, since `self` is
        // borrowed mutably and no other epoch is open. Another rank would need a lock, a post or a
        // fence epoch, and this rank would have to be in either of those too.
        let result = work(unsafe { slice::from_raw_parts_mut(local.as_ptr(), local.len()) });
        lock.unlock().map(|()| result)
    }

    delegate::delegate! {
        to self.raw {
            /// How puts and gets travel to `target`.
            pub fn path(&self, target: usize) -> Result<Path>;

            /// Orders this thread's use of a [`View`] before the call with its use after it.
            #[doc(alias = "MPI_Win_sync")]
            pub fn sync(&self) -> Result<()>;

            /// Waits until `count` notifications have reached this rank's `counter`, and takes them.
            /// The data that each followed is then in [`local`](Self::local). Returns false, having
            /// taken none, if `timeout` passes first.
            pub fn wait_notify(&self, counter: usize, count: u64, timeout: Option<Duration>)
                -> Result<bool>;

            /// [`wait_notify`](Self::wait_notify) without waiting.
            pub fn test_notify(&self, counter: usize, count: u64) -> Result<bool>;
        }
    }

    /// [`wait_notify`](Self::wait_notify), as a future. Dropping that takes no notification.
    pub async fn wait_notify_async(&self, counter: usize, count: u64) -> Result<()> {
        notify::wait_async(self.epochs(), counter, count).await
    }

    /// Waits until any of `counters` has a notification, takes one from the first that has, and
    /// returns that counter. Returns `None` if `timeout` passes first.
    pub fn wait_any_notify(
        &self,
        counters: &[usize],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        notify::wait_any(self.epochs(), counters, timeout)
    }

    /// Waits until `condition` holds for this rank's element at `index`, and returns that value, or
    /// `None` if `timeout` passes first. What was flushed, or [ordered](crate::Epoch::order), before
    /// the value was written is then in [`local`](Self::local).
    ///
    /// The element is one aligned word of up to 8 bytes. A plain store wakes nobody, so after a
    /// millisecond the thread sleeps and looks twice a millisecond. A notification is seen sooner.
    #[doc(alias = "shmem_wait_until")]
    pub fn wait_until(
        &self,
        index: usize,
        timeout: Option<Duration>,
        mut condition: impl FnMut(T) -> bool,
    ) -> Result<Option<T>> {
        let local = self.local();
        local.load(index)?;
        let is_word = [1, 2, 4, 8].contains(&size_of::<T>())
            && local.as_ptr().addr().is_multiple_of(size_of::<T>());
        ensure!(
            is_word,
            Argument,
            "only an aligned word can be waited for, not {}",
            describe::<T>()
        );
        let wait = notify::wait_for_peers(self.epochs(), "a value in its own window", timeout);
        wait.without_doorbell().until_found(|| local.load(index).ok().filter(|&it| condition(it)))
    }

    /// Adds `memory`, a `Vec` or a boxed slice, to this rank's part of a dynamic window, and
    /// returns the offset at which operations find it. No offset is ever given out twice.
    ///
    /// An operation must lie within one region. Only the target can check that, so for a put or an
    /// accumulate it is the next flush, or the end of the epoch, that returns the error. A
    /// notification behind it arrives all the same.
    #[doc(alias = "MPI_Win_attach")]
    pub fn attach(&self, memory: impl Into<Vec<T>>) -> Result<usize, Refused<Vec<T>>> {
        let mut memory = memory.into();
        let elements = std::ptr::slice_from_raw_parts_mut(memory.as_mut_ptr(), memory.len());
        let mut owner: Option<MemoryOwner> = Some(Box::new(memory));
        self.attach_kept(elements, &mut owner)
            .map_err(|error| Refused::new(error, reclaim(owner).unwrap_or_default()))
    }

    /// As [`attach`](Self::attach), for memory that the program keeps. It may not overlap a region.
    ///
    /// # Safety
    ///
    /// Until it is detached, the window freed or the world ended, `memory` stays valid and no
    /// reference to it is used.
    pub unsafe fn attach_lent(&self, memory: *mut [T]) -> Result<usize> {
        self.attach_kept(memory, &mut None)
    }

    /// Removes the region that starts at `offset`, and gives its memory back unless it was lent.
    #[doc(alias = "MPI_Win_detach")]
    pub fn detach(&self, offset: usize) -> Result<Option<Vec<T>>> {
        self.raw.0.regions("detach")?;
        let owner =
            offset.checked_mul(size_of::<T>()).and_then(|bytes| self.raw.0.detach(bytes).ok());
        owner.map(reclaim).ok_or_else(|| error!(Attach, "no region is attached at offset {offset}"))
    }

    /// Frees the window, together with the group's other ranks, and gives back the memory that
    /// [`Group::create`] took. It is refused while a lock, start or post is open.
    #[doc(alias = "MPI_Win_free")]
    pub fn free(self) -> Result<Option<Vec<T>>, Refused<Self>> {
        Refused::unless(self.raw.free(), self).map(|this| reclaim(this.raw.0.take_owner()))
    }

    fn attach_kept(&self, memory: *mut [T], owner: &mut Option<MemoryOwner>) -> Result<usize> {
        let mut regions = self.raw.0.regions_to_attach(memory.cast(), memory.len())?.write();
        let offset = self.next_region.load(Relaxed);
        let bytes = |elements: usize| elements.saturating_mul(size_of::<T>());
        regions.attach(bytes(offset), memory.cast(), bytes(memory.len()), owner)?;
        // The gap makes running off the end of a region an error, not a write to the next.
        self.next_region.store(offset + memory.len() + 1, Relaxed);
        Ok(offset)
    }
}

/// The buffer that `owner` is, if it is a `B`.
pub(super) fn reclaim<B: 'static>(owner: Option<MemoryOwner>) -> Option<B> {
    Some(*owner?.downcast().ok()?)
}
