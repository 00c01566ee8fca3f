//! Operations that overlap, on borrowed buffers.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice;

use super::prepared::{Prepared, PreparedList};
use super::{Destination, Element, Epoch, Number, Source};
use crate::memory::transfer::Action;
use crate::window::unfinished::{Unfinished, Until};
use crate::{Layout, Op, Result};

/// Issues operations that need not be done with their buffers until [`Epoch::scope`] returns.
///
/// Each method is [`Epoch`]'s of the same name. Those that return a value there store it here.
#[derive(derive_more::Debug)]
#[debug("Scope {{ epoch: {:?}, .. }}", self.epoch)]
pub struct Scope<'s, T: Element> {
    epoch: Epoch<'s, T>,
    unfinished: Unfinished<'s>,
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
        let unfinished = Unfinished::new(&self.epochs().targets);
        let scope = Scope { epoch: self.reborrow(), unfinished, invariant: PhantomData };
        let issued = issue(&scope);
        let finished = scope.unfinished.wait(&self.epochs().targets);
        issued.and_then(|value| finished.map(|()| value))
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
        self.issue(Prepared::put(data), target, offset)
    }

    /// See [`Epoch::get`].
    #[inline(always)]
    pub fn get(
        &self,
        into: &'s mut (impl Destination<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        self.issue(Prepared::get(into), target, offset)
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
        self.issue(Prepared::get(into).with_layouts(origin, layout)?, target, offset)
    }

    /// See [`Epoch::gather`].
    pub fn gather(&self, into: &'s mut [T], target: usize, indices: &[usize]) -> Result<()> {
        self.issue_list(PreparedList::new(Action::Get, &[], into, indices)?, target)
    }

    // These have copied their source on return anyway.
    delegate::delegate! {
        to self.epoch {
            /// See [`Epoch::put_layout`].
            pub fn put_layout(
                &self, data: &(impl Source<T> + ?Sized), origin: &Layout,
                target: usize, offset: usize, layout: &Layout,
            ) -> Result<()>;
            /// See [`Epoch::scatter`].
            pub fn scatter(&self, data: &[T], target: usize, indices: &[usize]) -> Result<()>;
        }
    }

    pub(super) fn issue_list(&self, list: PreparedList<'s, '_, T>, target: usize) -> Result<()> {
        // SAFETY: its results are borrowed for longer than the scope lives, whose end waits.
        unsafe { list.issue(&self.epoch, target, Until::Waited(&self.unfinished)) }
    }

    #[inline(always)]
    pub(super) fn issue(
        &self,
        operation: Prepared<'s, '_, T>,
        target: usize,
        offset: usize,
    ) -> Result<()> {
        // SAFETY: its buffers are borrowed for longer than the scope lives, whose end waits.
        unsafe { operation.issue(&self.epoch, target, offset, Until::Waited(&self.unfinished)) }
    }
}

impl<'s, T: Number> Scope<'s, T> {
    delegate::delegate! {
        to self.epoch {
            /// See [`Epoch::accumulate`].
            #[inline(always)]
            pub fn accumulate(&self, op: Op, data: &[T], target: usize, offset: usize) -> Result<()>;
            /// See [`Epoch::accumulate_layout`].
            pub fn accumulate_layout(
                &self, op: Op, data: &[T], origin: &Layout, target: usize, offset: usize, layout: &Layout,
            ) -> Result<()>;
            /// See [`Epoch::scatter_accumulate`].
            pub fn scatter_accumulate(&self, op: Op, data: &[T], target: usize, indices: &[usize])
                -> Result<()>;
        }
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
        self.issue(Prepared::get_accumulate(op, data, old)?, target, offset)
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
        let row = Layout::contiguous(old.len());
        let operation = Prepared::get_accumulate(op, data, old)?.with_layouts(&row, layout)?;
        self.issue(operation, target, offset)
    }

    /// See [`Epoch::scatter_get_accumulate`].
    pub fn scatter_get_accumulate(
        &self,
        op: Op,
        data: &[T],
        old: &'s mut [T],
        target: usize,
        indices: &[usize],
    ) -> Result<()> {
        let list = PreparedList::new(Action::Fetch(T::kernel(op)?), data, old, indices)?;
        self.issue_list(list, target)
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
        self.issue(Prepared::get_accumulate(op, &[value], slice::from_mut(old))?, target, offset)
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
        self.issue(Prepared::compare_swap(&[expected, new], old), target, offset)
    }
}

/// Waits if `issue` panics. Nobody else ever owns a scope, so this cannot be forgotten.
impl<T: Element> Drop for Scope<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.epoch.epochs().on_drop(|epochs| self.unfinished.wait(&epochs.targets));
    }
}
