//! The typed window over device memory.

#![allow(unsafe_code)]

use std::time::Duration;

use super::{Device, DeviceBuffer, DeviceSlice};
use crate::api::window::reclaim;
use crate::memory::regions::MemoryOwner;
use crate::raw::Flavor;
use crate::{
    Access, Element, Exposure, Fence, Group, Lock, LockAll, LockKind, OwnedLockAll, Path, Refused,
    Result, Window, WindowBuilder,
};

/// A [`Window`] whose part on this rank is in a GPU's memory. Its epochs have every operation, and
/// a flush means that the bytes are in that memory.
///
/// The other ranks' parts may be on any GPU, or on the host if they call [`Group::create`].
#[derive(derive_more::Debug)]
#[debug("{:?}", window.raw)]
pub struct DeviceWindow<T> {
    pub(super) window: Window<T>,
    /// The address and number of this rank's elements.
    elements: (usize, usize),
}

/// Device windows.
impl Group {
    delegate::delegate! {
        to self.window() {
            /// Makes a window in which this rank has `len` zeroed elements on `device`.
            pub fn allocate_device<T: Element>(&self, device: Device, len: usize)
                -> Result<DeviceWindow<T>>;

            /// Makes a window over `buffer`, which [`DeviceWindow::free`] gives back.
            ///
            /// If that fails it comes back with the error, unless the job has failed: a peer may then
            /// still be writing to it.
            pub fn create_device<T: Element>(&self, buffer: DeviceBuffer<T>)
                -> Result<DeviceWindow<T>, Refused<Option<DeviceBuffer<T>>>>;
        }
    }
}

/// Device windows.
impl WindowBuilder<'_> {
    /// See [`Group::allocate_device`].
    pub fn allocate_device<T: Element>(
        self,
        device: Device,
        len: usize,
    ) -> Result<DeviceWindow<T>> {
        match DeviceBuffer::zeroed(device, len) {
            Ok(buffer) => Ok(self.create_device(buffer)?),
            // SAFETY: no memory is lent.
            Err(error) => unsafe { self.over(std::ptr::null_mut(), Err(error), &mut None) },
        }
    }

    /// See [`Group::create_device`].
    pub fn create_device<T: Element>(
        self,
        buffer: DeviceBuffer<T>,
    ) -> Result<DeviceWindow<T>, Refused<Option<DeviceBuffer<T>>>> {
        let (memory, len) = (buffer.as_ptr(), Ok(buffer.len()));
        let mut owner: Option<MemoryOwner> = Some(Box::new(buffer));
        // SAFETY: the window takes the owner, and keeps it for as long as peers can reach it.
        unsafe { self.over(memory, len, &mut owner) }.map_err(|error| {
            std::mem::forget(owner.take_if(|_| self.has_ended()));
            Refused::new(error, reclaim(owner))
        })
    }

    /// As [`create_device`](Self::create_device), over `len` elements that another library has
    /// allocated. They may be managed memory, or anywhere inside a larger allocation.
    ///
    /// # Safety
    ///
    /// As for [`lend`](Self::lend).
    pub unsafe fn lend_device<T: Element>(
        self,
        memory: *mut T,
        len: usize,
    ) -> Result<DeviceWindow<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.over(memory, Ok(len), &mut None) }
    }

    unsafe fn over<T: Element>(
        self,
        memory: *mut T,
        len: Result<usize>,
        owner: &mut Option<MemoryOwner>,
    ) -> Result<DeviceWindow<T>> {
        let flavor = |bytes| Flavor::Lend(memory.cast(), bytes);
        // SAFETY: the caller vouches for the memory.
        let window = unsafe { self.typed(len.clone(), flavor, owner) }?;
        Ok(DeviceWindow { window, elements: (memory.expose_provenance(), len?) })
    }
}

impl<T: Element> DeviceWindow<T> {
    /// This rank's elements, at any time: to put from, to copy to the host, or for their address.
    /// Reading them while a peer writes gives unspecified values.
    pub fn memory(&self) -> &DeviceSlice<T> {
        let (address, len) = self.elements;
        // SAFETY: the window owns the elements, or their lender vouches for them.
        unsafe { DeviceSlice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) }
    }

    /// Gives `work` this rank's elements, under an exclusive lock that keeps all others out. It is
    /// refused while an epoch is open.
    pub fn with_local<R>(&mut self, work: impl FnOnce(&mut DeviceSlice<T>) -> R) -> Result<R> {
        let (memory, len) = (self.memory().as_ptr(), self.memory().len());
        // SAFETY: as for `memory`, and the lock and the borrow keep everything else from them.
        self.window.with_local(|_| work(unsafe { DeviceSlice::from_raw_parts_mut(memory, len) }))
    }

    /// Frees the window, together with the group's other ranks, and gives back its buffer unless
    /// the memory was lent. It is refused while a lock, start or post is open.
    pub fn free(self) -> Result<Option<DeviceBuffer<T>>, Refused<Self>> {
        let this = Refused::unless(self.window.raw.free(), self)?;
        Ok(reclaim(this.window.raw.0.take_owner()))
    }

    /// See [`Window::lock_unchecked`].
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn lock_unchecked(&self, target: usize, kind: LockKind) -> Result<Lock<'_, T>> {
        // SAFETY: the caller's promise.
        unsafe { self.window.lock_unchecked(target, kind) }
    }

    /// See [`Window::lock_all_unchecked`].
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn lock_all_unchecked(&self) -> Result<LockAll<'_, T>> {
        // SAFETY: the caller's promise.
        unsafe { self.window.lock_all_unchecked() }
    }

    /// See [`Window::into_lock_all`].
    pub fn into_lock_all(self) -> Result<OwnedLockAll<T, Self>, Refused<Self>> {
        // SAFETY: it owns that window.
        unsafe { OwnedLockAll::new(self, |this| &this.window) }
    }

    delegate::delegate! {
        to self.window {
            /// See [`Window::group`].
            pub fn group(&self) -> &Group;
            /// See [`Window::len`].
            pub fn len(&self, target: usize) -> Result<usize>;
            /// See [`Window::path`].
            pub fn path(&self, target: usize) -> Result<Path>;
            /// See [`Window::lock`].
            pub fn lock(&self, target: usize, kind: LockKind) -> Result<Lock<'_, T>>;
            /// See [`Window::try_lock`].
            pub fn try_lock(&self, target: usize, kind: LockKind) -> Result<Option<Lock<'_, T>>>;
            /// See [`Window::lock_all`].
            pub fn lock_all(&self) -> Result<LockAll<'_, T>>;
            /// See [`Window::fence`].
            pub fn fence(&self) -> Result<Fence<'_, T>>;
            /// See [`Window::start`].
            pub fn start(&self, targets: &[usize]) -> Result<Access<'_, T>>;
            /// See [`Window::post`].
            pub fn post(&self, origins: &[usize]) -> Result<Exposure<'_>>;
            /// See [`Window::wait_notify`].
            pub fn wait_notify(&self, counter: usize, count: u64, timeout: Option<Duration>)
                -> Result<bool>;
            /// See [`Window::test_notify`].
            pub fn test_notify(&self, counter: usize, count: u64) -> Result<bool>;
        }
    }
}
