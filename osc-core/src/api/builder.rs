//! Making windows.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::{mem, slice};

use super::element::describe;
use super::{Element, Group, Window};
use crate::collective::{Call, Kind};
use crate::error::error;
use crate::memory::regions::MemoryOwner;
use crate::raw::{self, Flavor};
use crate::window::create::{Plan, create};
use crate::{Refused, Result};

/// No element may need more alignment than the smallest page has.
const MOST_ALIGNMENT: usize = 4096;

/// The options of [`Group::window`]. Each method that makes a window is a collective of the group.
/// If it fails on one rank, it fails on all, and they can go on.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct WindowBuilder<'g> {
    group: &'g Group,
    ordered: bool,
    contiguous: bool,
    word_atomics: bool,
    is_initialised: bool,
}

impl<'g> WindowBuilder<'g> {
    pub(super) fn new(group: &'g Group) -> Self {
        Self { group, ordered: false, contiguous: true, word_atomics: false, is_initialised: false }
    }

    /// Whether this process's atomics on one location apply in the order issued even when they come
    /// from different threads. One thread's always do. It is off by default, since it makes threads
    /// share one buffer per target on the batched path.
    #[doc(alias = "accumulate_ordering")]
    pub fn order_across_threads(self, ordered: bool) -> Self {
        Self { ordered, ..self }
    }

    /// Whether [`allocate_shared`](Self::allocate_shared) leaves no gaps between ranks, as it does
    /// unless all turn this off. Without it each rank's part starts on a page of its own.
    #[doc(alias = "alloc_shared_noncontig")]
    pub fn contiguous(self, contiguous: bool) -> Self {
        Self { contiguous, ..self }
    }

    /// Promises that each atomic on the window is one aligned element of 4 or 8 bytes. Any other is
    /// then an [`Operation`](crate::ErrorKind::Operation) error. All ranks promise, or none.
    ///
    /// Where the ranks are joined by RDMA, all atomics then go to the network card, and need no
    /// processor at the target. It takes the sum of integers, their bitwise operations unless they
    /// fetch, the swaps and the load. Any other operation is a loop of compare-and-swaps, which waits for each.
    #[doc(alias = "acc_single_intrinsic")]
    pub fn word_atomics(self, word_atomics: bool) -> Self {
        Self { word_atomics, ..self }
    }

    /// See [`Group::allocate`].
    pub fn allocate<T: Element>(self, len: usize) -> Result<Window<T>> {
        // SAFETY: no memory is lent.
        unsafe { self.typed(len, Flavor::Allocate, &mut None) }
    }

    /// See [`Group::allocate_with`].
    pub fn allocate_with<T: Element>(
        self,
        len: usize,
        init: impl FnOnce(&mut [T]),
    ) -> Result<Window<T>> {
        let window = Self { is_initialised: true, ..self }.allocate::<T>(len)?;
        let (local, number) = (window.local(), window.epochs().number);
        // SAFETY: the elements are valid and aligned. Every rank is in this call, so no program has
        // the window before the barrier.
        init(unsafe { slice::from_raw_parts_mut(local.as_ptr(), local.len()) });
        let describe = || format!("the initialisation of window {number}");
        self.group.team.barrier(&Call::new(Kind::Initialised, number, &describe)).map(|()| window)
    }

    /// See [`Group::allocate_shared`].
    pub fn allocate_shared<T: Element>(self, len: usize) -> Result<Window<T>> {
        // SAFETY: no memory is lent.
        unsafe { self.typed(len, Flavor::Shared, &mut None) }
    }

    /// See [`Group::dynamic`].
    pub fn dynamic<T: Element>(self) -> Result<Window<T>> {
        // SAFETY: no memory is lent.
        unsafe { self.typed(0, |_| Flavor::Dynamic, &mut None) }
    }

    /// See [`Group::create`].
    pub fn create<T: Element>(
        self,
        memory: impl Into<Vec<T>>,
    ) -> Result<Window<T>, Refused<Vec<T>>> {
        let mut memory = memory.into();
        let (base, len) = (memory.as_mut_ptr().cast(), memory.len());
        let mut owner: Option<MemoryOwner> = Some(Box::new(memory));
        // SAFETY: the window takes the vector, and keeps it for as long as peers can reach it.
        unsafe { self.typed(len, |bytes| Flavor::Lend(base, bytes), &mut owner) }.map_err(|error| {
            let mut memory = super::window::reclaim(owner).unwrap_or_default();
            if self.has_ended() {
                // A peer that got its window before the job failed may yet write to the original.
                let copy = memory.clone();
                mem::forget(mem::replace(&mut memory, copy));
            }
            Refused::new(error, memory)
        })
    }

    /// As [`create`](Self::create), over memory that the program keeps.
    ///
    /// # Safety
    ///
    /// Until the window is freed, or the world finalized and the window dropped, `memory` stays
    /// valid and no reference to it is used but those that the window gives. If the job fails, that
    /// holds until the process ends.
    pub unsafe fn lend<T: Element>(self, memory: *mut [T]) -> Result<Window<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.typed(memory.len(), |bytes| Flavor::Lend(memory.cast(), bytes), &mut None) }
    }

    /// Makes a [raw window](raw), whose displacements on this rank count in `unit` bytes.
    ///
    /// # Safety
    ///
    /// Memory that `flavor` lends stays valid, for any thread and rank to write, until the window
    /// is freed or the world finalized.
    pub unsafe fn raw(self, flavor: Flavor, unit: usize) -> Result<Arc<raw::Window>> {
        // SAFETY: the caller's promise.
        let made = unsafe {
            create(&self.group.team, &self.group.pools, self.plan(flavor, unit), &mut None)
        };
        made.map(|window| Arc::new(raw::Window(window)))
    }

    /// # Safety
    ///
    /// As for [`raw`](Self::raw). `flavor` is given the bytes in `len` elements.
    pub(crate) unsafe fn typed<T: Element>(
        self,
        len: usize,
        flavor: impl FnOnce(usize) -> Flavor,
        owner: &mut Option<MemoryOwner>,
    ) -> Result<Window<T>> {
        let (element, bytes) = (describe::<T>(), len.checked_mul(size_of::<T>()));
        let refusal = match bytes {
            None => Some(error!(Resource, "no window can have {len} elements of {element}")),
            _ if align_of::<T>() > MOST_ALIGNMENT => {
                Some(error!(Argument, "{element} needs more alignment than a page has"))
            }
            _ => None,
        };
        // SAFETY: the caller's promise.
        unsafe { self.typed_unless(refusal, flavor(bytes.unwrap_or(0)), owner) }
    }

    /// Makes the window, unless this rank or another has a `refusal`, which all then hear of.
    ///
    /// # Safety
    ///
    /// As for [`raw`](Self::raw).
    pub(crate) unsafe fn typed_unless<T: Element>(
        self,
        refusal: Option<crate::Error>,
        flavor: Flavor,
        owner: &mut Option<MemoryOwner>,
    ) -> Result<Window<T>> {
        let element = describe::<T>();
        let plan = Plan { refusal, element: Some(&element), ..self.plan(flavor, size_of::<T>()) };
        // SAFETY: the caller's promise.
        let made = unsafe { create(&self.group.team, &self.group.pools, plan, owner) };
        made.map(|window| Window::new(raw::Window(window), self.group.clone()))
    }

    /// Whether the job has ended, in which case a peer may have a window that this rank has not.
    pub(crate) fn has_ended(self) -> bool {
        self.group.team.runtime.check().is_err()
    }

    fn plan(self, flavor: Flavor, unit: usize) -> Plan<'static> {
        Plan {
            flavor,
            refusal: None,
            unit,
            element: None,
            ordered: self.ordered,
            contiguous: self.contiguous,
            word_atomics: self.word_atomics,
            is_initialised: self.is_initialised,
        }
    }
}
