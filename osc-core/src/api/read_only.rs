//! The epoch in which nobody writes, so that elements can be borrowed.

#![allow(unsafe_code)]

use std::slice;

use super::{Destination, Element, Epoch, View, Window};
use crate::sync::read_only;
use crate::{Layout, Result};

/// An epoch of all ranks in which none writes any part of the window. It lends the parts that are
/// mapped here as slices, and copies from the others.
///
/// Dropping it does not communicate. The window then stays read-only, its [view](Window::local) too,
/// until another is opened and ended or the window is freed.
#[derive(Debug)]
#[must_use = "the window stays read-only until `end`"]
pub struct ReadOnly<'w, T: Element> {
    epoch: Epoch<'w, T>,
}

impl<T: Element> Window<T> {
    /// Opens a read-only epoch, together with the group's other ranks. Every rank's earlier epochs
    /// have then ended. It is refused while one of this rank's is open.
    pub fn read_only(&mut self) -> Result<ReadOnly<'_, T>> {
        read_only::begin(self.epochs())?;
        self.epochs().state()?.is_guarded = true;
        Ok(ReadOnly { epoch: Epoch::on_all(self.epochs()) })
    }
}

impl<T: Element> ReadOnly<'_, T> {
    /// This rank's elements.
    pub fn local(&self) -> &[T] {
        self.part(self.epoch.epochs().team.rank).unwrap_or_default()
    }

    /// The elements of `rank`, if it is this one, or is on this node and the library allocated them.
    pub fn part(&self, rank: usize) -> Result<&[T]> {
        let view = View::<T>::of(self.epoch.epochs().targets.get(rank)?)?;
        // SAFETY: the elements are valid and aligned, and by the rules in `sync::read_only` no rank
        // writes them before this one has called `end`, which ends the borrow.
        Ok(unsafe { slice::from_raw_parts(view.as_ptr(), view.len()) })
    }

    delegate::delegate! {
        to self.epoch {
            /// See [`Epoch::get`].
            pub fn get(&self, into: &mut (impl Destination<T> + ?Sized), target: usize, offset: usize)
                -> Result<()>;
            /// See [`Epoch::get_layout`].
            pub fn get_layout(
                &self, into: &mut (impl Destination<T> + ?Sized), origin: &Layout,
                target: usize, offset: usize, layout: &Layout,
            ) -> Result<()>;
            /// See [`Epoch::gather`].
            pub fn gather(&self, into: &mut [T], target: usize, indices: &[usize]) -> Result<()>;
        }
    }

    /// Ends the epoch, on all ranks together.
    pub fn end(self) -> Result<()> {
        read_only::end(self.epoch.epochs())
    }
}

impl<T: Element> Drop for ReadOnly<'_, T> {
    fn drop(&mut self) {
        self.epoch.epochs().on_drop(|epochs| epochs.state().map(|mut it| it.is_guarded = false));
    }
}
