//! The operations and flushes of an epoch.

use std::marker::PhantomData;
use std::{fmt, slice};

use super::buffer::{bytes, check_same_len, get_into, layouts, put_from};
use super::{Destination, Element, Number, Source, View};
use crate::error::error;
use crate::raw::target::Target;
use crate::raw::{self, Completion, Kernel, Operation, Shape};
use crate::{Error, Layout, Op, Result};

/// The right to reach some ranks' memory in a window. Every guard of an epoch dereferences to one,
/// and any number of threads may share it.
///
/// Offsets count in elements from the start of the target's memory. Each call returns once it is
/// done with its buffers: a source may be reused and a result is there. An update has reached the
/// target only after a [`flush`](Self::flush) or the end of the epoch. To overlap calls that fetch,
/// use a [`scope`](Self::scope) or a [`Request`](crate::Request).
///
/// A call that is refused, for its rank, range or operation, changes nothing.
pub struct Epoch<'w, T> {
    pub(super) raw: &'w raw::Window,
    /// The targets that this epoch's guard covers, and the rank of the first.
    targets: &'w [Target],
    first: usize,
    element: PhantomData<T>,
}

impl<'w, T: Element> Epoch<'w, T> {
    pub(super) fn on_all(raw: &'w raw::Window) -> Self {
        Self { raw, targets: &raw.targets, first: 0, element: PhantomData }
    }

    pub(super) fn on_one(raw: &'w raw::Window, target: &'w Target) -> Self {
        Self { raw, targets: slice::from_ref(target), first: target.rank(), element: PhantomData }
    }

    /// A copy for as long as this one is borrowed, which saves its holder an indirection.
    #[inline(always)]
    pub(super) fn reborrow(&self) -> Epoch<'_, T> {
        Epoch { ..*self }
    }

    /// Copies `data` to `target`, starting at `offset`.
    #[doc(alias = "MPI_Put")]
    #[inline(always)]
    pub fn put(
        &self,
        data: &(impl Source<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed until the operation is done with it.
        unsafe { self.transfer(put_from(data), target, offset, Completion::Now) }
    }

    /// Fills `into` from `target`, starting at `offset`.
    #[doc(alias = "MPI_Get")]
    #[inline(always)]
    pub fn get(
        &self,
        into: &mut (impl Destination<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed until the operation is done with it.
        unsafe { self.transfer(get_into(into), target, offset, Completion::Now) }
    }

    /// Copies the elements of `data` that `origin` covers to those of `target` that `layout` does,
    /// counting from `offset`.
    pub fn put_layout(
        &self,
        data: &(impl Source<T> + ?Sized),
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        let (put, data) = put_from(data);
        let shape = Shape::Layouts(&layouts(data, origin, layout)?);
        // SAFETY: the layout lies in the buffer, which is borrowed until the operation is done.
        unsafe { self.perform(put, shape, target, offset, Completion::Now) }
    }

    /// The reverse of [`put_layout`](Self::put_layout).
    pub fn get_layout(
        &self,
        into: &mut (impl Destination<T> + ?Sized),
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        let (get, into) = get_into(into);
        let shape = Shape::Layouts(&layouts(into, origin, layout)?);
        // SAFETY: the layout lies in the buffer, which is borrowed until the operation is done.
        unsafe { self.perform(get, shape, target, offset, Completion::Now) }
    }

    /// [`put`](Self::put) and then [`notify`](Self::notify).
    #[inline]
    pub fn put_notify(
        &self,
        data: &(impl Source<T> + ?Sized),
        target: usize,
        offset: usize,
        counter: usize,
    ) -> Result<()> {
        raw::check_counter(counter)?;
        self.put(data, target, offset)?;
        self.notify(target, counter)
    }

    /// Adds one to a counter at `target`, below [`COUNTERS`](crate::COUNTERS), once the calling
    /// thread's earlier operations on that rank have taken effect. No flush is needed: the target
    /// learns of it through [`Window::wait_notify`](crate::Window::wait_notify).
    #[inline]
    pub fn notify(&self, target: usize, counter: usize) -> Result<()> {
        self.raw.notify_target(self.target(target)?, counter)
    }

    /// Completes, at `target`, every operation on it that happened before this call on any thread
    /// of the process, threads that have ended included.
    #[doc(alias = "MPI_Win_flush")]
    #[inline(always)]
    pub fn flush(&self, target: usize) -> Result<()> {
        self.raw.flush_target(self.target(target)?, false)
    }

    /// As [`flush`](Self::flush), but only for the calling thread's operations, so that it waits
    /// for no other thread's.
    #[inline(always)]
    pub fn flush_thread(&self, target: usize) -> Result<()> {
        self.raw.flush_target(self.target(target)?, true)
    }

    /// [`flush`](Self::flush) of all this epoch's targets at once.
    #[doc(alias = "MPI_Win_flush_all")]
    pub fn flush_all(&self) -> Result<()> {
        match self.targets {
            // To wait, under one lock, for those that other threads want could deadlock.
            [only] if self.raw.size() > 1 => self.raw.flush_target(only, false),
            _ => self.raw.flush_all(),
        }
    }

    /// Waits until all threads' requests on `target` are done with their buffers.
    #[doc(alias = "MPI_Win_flush_local")]
    pub fn flush_local(&self, target: usize) -> Result<()> {
        self.raw.flush_local(self.target(target)?.rank())
    }

    /// [`flush_local`](Self::flush_local) of all this epoch's targets at once.
    #[doc(alias = "MPI_Win_flush_local_all")]
    pub fn flush_local_all(&self) -> Result<()> {
        match self.targets {
            [only] if self.raw.size() > 1 => self.raw.flush_local(only.rank()),
            _ => self.raw.flush_local_all(),
        }
    }

    /// The elements of `target`, if it is on this node and the library allocated them.
    #[doc(alias = "MPI_Win_shared_query")]
    pub fn view(&self, target: usize) -> Result<View<'_, T>> {
        let (view, target) = (View::of(self.raw, target)?, self.target(target)?);
        self.raw.admit(target, raw::Need::Write).map(|()| view)
    }

    /// Carries out a put or a get of all its buffer's `elements`.
    ///
    /// # Safety
    ///
    /// They are valid, and a get's untouched by others, for as long as `completion` says.
    #[inline(always)]
    pub(super) unsafe fn transfer(
        &self,
        (operation, elements): (Operation, *const [T]),
        target: usize,
        offset: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let shape = Shape::Contiguous(bytes(elements));
        // SAFETY: the caller's promise.
        unsafe { self.perform(operation, shape, target, offset, completion) }
    }

    /// # Safety
    ///
    /// The operation's buffers are valid for `shape`, for as long as `completion` says.
    #[inline(always)]
    pub(super) unsafe fn perform(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        offset: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.raw.perform(
                operation,
                shape,
                self.target(target)?,
                (offset, size_of::<T>()),
                completion,
            )
        }
    }

    /// Another thread's lock is not this guard's to use, since it may end at any moment.
    #[inline(always)]
    pub(super) fn target(&self, rank: usize) -> Result<&'w Target> {
        #[cold]
        fn not_covered(raw: &raw::Window, rank: usize, locked: usize) -> Error {
            raw.target(rank).err().unwrap_or_else(|| {
                error!(Sync, "a lock on rank {locked} gives no access to rank {rank}")
            })
        }
        self.targets
            .get(rank.wrapping_sub(self.first))
            .ok_or_else(|| not_covered(self.raw, rank, self.first))
    }
}

/// Atomic operations. Each element's update is atomic against every other of these, from any rank,
/// thread and path, and one thread's updates of one element apply in the order issued.
impl<'w, T: Number> Epoch<'w, T> {
    /// Combines `data` into the elements of `target` at `offset`.
    #[doc(alias = "MPI_Accumulate")]
    #[inline(always)]
    pub fn accumulate(&self, op: Op, data: &[T], target: usize, offset: usize) -> Result<()> {
        let operation = Operation::accumulate(T::kernel(op)?, data.as_ptr().cast());
        // SAFETY: the buffer is borrowed until the operation is done with it.
        unsafe {
            self.perform(
                operation,
                Shape::Contiguous(size_of_val(data)),
                target,
                offset,
                Completion::Now,
            )
        }
    }

    /// [`accumulate`](Self::accumulate), with layouts as for [`put_layout`](Self::put_layout).
    pub fn accumulate_layout(
        &self,
        op: Op,
        data: &[T],
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        let operation = Operation::accumulate(T::kernel(op)?, data.as_ptr().cast());
        let shape = Shape::Layouts(&layouts(data, origin, layout)?);
        // SAFETY: the layout lies in the buffer, which is borrowed until the operation is done.
        unsafe { self.perform(operation, shape, target, offset, Completion::Now) }
    }

    /// [`accumulate`](Self::accumulate), which also fills `old` with the values that it replaces.
    /// For [`Op::NoOp`], `data` may be empty.
    #[doc(alias = "MPI_Get_accumulate")]
    #[inline]
    pub fn get_accumulate(
        &self,
        op: Op,
        data: &[T],
        old: &mut [T],
        target: usize,
        offset: usize,
    ) -> Result<()> {
        let operation = fetching(op, data, old)?;
        // SAFETY: the buffers are borrowed until the operation is done with them.
        unsafe {
            self.perform(operation, Shape::Contiguous(bytes(old)), target, offset, Completion::Now)
        }
    }

    /// [`get_accumulate`](Self::get_accumulate) of the target's elements that `layout` covers,
    /// counting from `offset`. Both buffers hold them in a row.
    pub fn get_accumulate_layout(
        &self,
        op: Op,
        data: &[T],
        old: &mut [T],
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        fetching_layout(op, data, old, layout, |operation, shape| {
            // SAFETY: the shape is the buffers', which are borrowed until the operation is done.
            unsafe { self.perform(operation, shape, target, offset, Completion::Now) }
        })
    }

    /// Combines `value` into one element, and returns what that was before.
    #[doc(alias = "MPI_Fetch_and_op")]
    #[inline(always)]
    pub fn fetch_op(&self, op: Op, value: T, target: usize, offset: usize) -> Result<T> {
        let mut old = T::zeroed();
        // SAFETY: `old` outlives the operation.
        unsafe {
            self.fetch_one(T::kernel(op)?, &[value], &mut old, target, offset, Completion::Now)
        }?;
        Ok(old)
    }

    /// Sets one element to `new` if it has the bits of `expected`, and returns what it was before.
    #[doc(alias = "MPI_Compare_and_swap")]
    #[inline(always)]
    pub fn compare_swap(&self, expected: T, new: T, target: usize, offset: usize) -> Result<T> {
        let mut old = T::zeroed();
        // SAFETY: `old` outlives the operation.
        unsafe {
            self.fetch_one(
                T::compare_swap_kernel(),
                &[expected, new],
                &mut old,
                target,
                offset,
                Completion::Now,
            )
        }?;
        Ok(old)
    }

    /// # Safety
    ///
    /// `operands` are as many as the kernel takes. `old` is valid for as long as `completion` says.
    #[inline(always)]
    pub(super) unsafe fn fetch_one(
        &self,
        kernel: &'static Kernel,
        operands: &[T],
        old: *mut T,
        target: usize,
        offset: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let operation = Operation::get_accumulate(kernel, operands.as_ptr().cast(), old.cast());
        // SAFETY: the caller vouches for `old`, and an atomic's operands are read before it returns.
        unsafe {
            self.perform(operation, Shape::Contiguous(size_of::<T>()), target, offset, completion)
        }
    }
}

/// The operation of a get-accumulate, if `data` has an operand for each element of `old`.
#[inline]
pub(super) fn fetching<T: Number>(op: Op, data: &[T], old: *mut [T]) -> Result<Operation> {
    if op != Op::NoOp {
        check_same_len(data, old)?;
    }
    Ok(Operation::get_accumulate(T::kernel(op)?, data.as_ptr().cast(), old.cast()))
}

/// Has `issue` carry out a get-accumulate whose buffers hold in a row what `layout` covers.
pub(super) fn fetching_layout<T: Number, R>(
    op: Op,
    data: &[T],
    old: *mut [T],
    layout: &Layout,
    issue: impl FnOnce(Operation, Shape<'_>) -> Result<R>,
) -> Result<R> {
    let row = Layout::contiguous(old.len());
    issue(fetching(op, data, old)?, Shape::Layouts(&layouts(old, &row, layout)?))
}

impl<T> fmt::Debug for Epoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = self.first..self.first + self.targets.len();
        f.debug_struct("Epoch").field("window", self.raw).field("targets", &targets).finish()
    }
}

/// Makes a guard with a field `epoch` dereference to it.
macro_rules! deref_to_epoch {
    ($guard:ident) => {
        impl<'w, T: Element> std::ops::Deref for $guard<'w, T> {
            type Target = Epoch<'w, T>;

            #[inline(always)]
            fn deref(&self) -> &Epoch<'w, T> {
                &self.epoch
            }
        }
    };
}

pub(super) use deref_to_epoch;
