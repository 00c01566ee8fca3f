//! Operations that overlap, on borrowed buffers.

use std::fmt;
use std::marker::PhantomData;

use super::buffer::{bytes, get_into, layouts, put_from};
use super::epoch::{fetching, fetching_layout};
use super::{Destination, Element, Epoch, Number, Source};
use crate::raw::{Completion, Shape, Tracker};
use crate::{Layout, Op, Result};

/// Issues operations that need not be done with their buffers until [`Epoch::scope`] returns.
///
/// Each method is [`Epoch`]'s of the same name. Those that return a value there store it here.
pub struct Scope<'s, T: Element> {
    epoch: Epoch<'s, T>,
    tracker: Tracker<'s>,
    /// Keeps `'s` from being shortened to admit a buffer that ends before the scope does.
    invariant: PhantomData<fn(&'s ()) -> &'s ()>,
}

impl<T: Element> Epoch<'_, T> {
    /// Runs `issue`, whose operations overlap, and returns once all are done with their buffers,
    /// also if it fails or panics.
    ///
    /// ```
    /// # let world = osc_core::World::init()?;
    /// # let window = world.allocate::<u64>(1024)?;
    /// # let epoch = window.lock_all()?;
    /// let (mut left, mut right) = ([1; 8], [1; 8]);
    /// epoch.scope(|s| {
    ///     s.get(&mut left, 0, 0)?;
    ///     s.get(&mut right, 0, 512)
    /// })?;
    /// assert_eq!(left, right);
    /// # epoch.unlock()?;
    /// # world.finalize()?;
    /// # Ok::<(), osc_core::Error>(())
    /// ```
    #[inline(always)]
    pub fn scope<'s, R>(&'s self, issue: impl FnOnce(&Scope<'s, T>) -> Result<R>) -> Result<R> {
        let scope =
            Scope { epoch: self.reborrow(), tracker: self.raw.tracker(), invariant: PhantomData };
        let issued = issue(&scope);
        let settled = self.raw.settle(&scope.tracker);
        issued.and_then(|value| settled.map(|()| value))
    }
}

impl<'s, T: Element> Scope<'s, T> {
    /// See [`Epoch::put`].
    #[inline(always)]
    pub fn put(
        &self,
        data: &'s (impl Source<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed until the scope has settled.
        unsafe { self.epoch.transfer(put_from(data), target, offset, self.completion()) }
    }

    /// See [`Epoch::get`].
    #[inline(always)]
    pub fn get(
        &self,
        into: &'s mut (impl Destination<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed until the scope has settled.
        unsafe { self.epoch.transfer(get_into(into), target, offset, self.completion()) }
    }

    /// See [`Epoch::put_layout`].
    pub fn put_layout(
        &self,
        data: &(impl Source<T> + ?Sized),
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        // Packing it is being done with it.
        self.epoch.put_layout(data, origin, target, offset, layout)
    }

    /// See [`Epoch::get_layout`].
    pub fn get_layout(
        &self,
        into: &'s mut (impl Destination<T> + ?Sized),
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        let (get, into) = get_into(into);
        let shape = Shape::Layouts(&layouts(into, origin, layout)?);
        // SAFETY: the layout lies in the buffer, which is borrowed until the scope has settled.
        unsafe { self.epoch.perform(get, shape, target, offset, self.completion()) }
    }

    #[inline(always)]
    fn completion(&self) -> Completion<'_, 's> {
        Completion::Tracked(&self.tracker)
    }
}

impl<'s, T: Number> Scope<'s, T> {
    /// See [`Epoch::accumulate`].
    #[inline(always)]
    pub fn accumulate(&self, op: Op, data: &[T], target: usize, offset: usize) -> Result<()> {
        self.epoch.accumulate(op, data, target, offset)
    }

    /// See [`Epoch::accumulate_layout`].
    pub fn accumulate_layout(
        &self,
        op: Op,
        data: &[T],
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        self.epoch.accumulate_layout(op, data, origin, target, offset, layout)
    }

    /// See [`Epoch::get_accumulate`].
    #[inline]
    pub fn get_accumulate(
        &self,
        op: Op,
        data: &[T],
        old: &'s mut [T],
        target: usize,
        offset: usize,
    ) -> Result<()> {
        let (operation, shape) = (fetching(op, data, old)?, Shape::Contiguous(bytes(old)));
        // SAFETY: `data` is read at once, and `old` is borrowed until the scope has settled.
        unsafe { self.epoch.perform(operation, shape, target, offset, self.completion()) }
    }

    /// See [`Epoch::get_accumulate_layout`].
    pub fn get_accumulate_layout(
        &self,
        op: Op,
        data: &[T],
        old: &'s mut [T],
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Result<()> {
        fetching_layout(op, data, old, layout, |operation, shape| {
            // SAFETY: `data` is read at once, and `old` is borrowed until the scope has settled.
            unsafe { self.epoch.perform(operation, shape, target, offset, self.completion()) }
        })
    }

    /// See [`Epoch::fetch_op`].
    #[inline(always)]
    pub fn fetch_op(
        &self,
        op: Op,
        value: T,
        old: &'s mut T,
        target: usize,
        offset: usize,
    ) -> Result<()> {
        let kernel = T::kernel(op)?;
        // SAFETY: `old` is borrowed until the scope has settled.
        unsafe { self.epoch.fetch_one(kernel, &[value], old, target, offset, self.completion()) }
    }

    /// See [`Epoch::compare_swap`].
    #[inline(always)]
    pub fn compare_swap(
        &self,
        expected: T,
        new: T,
        old: &'s mut T,
        target: usize,
        offset: usize,
    ) -> Result<()> {
        let kernel = T::compare_swap_kernel();
        // SAFETY: `old` is borrowed until the scope has settled.
        unsafe {
            self.epoch.fetch_one(kernel, &[expected, new], old, target, offset, self.completion())
        }
    }
}

/// Settles if `issue` panics. Nobody else ever owns a scope, so this cannot be forgotten.
impl<T: Element> Drop for Scope<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.epoch.raw.on_drop(|raw| raw.settle(&self.tracker));
    }
}

impl<T: Element> fmt::Debug for Scope<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}
