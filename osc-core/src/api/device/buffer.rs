//! Device memory as the origin's buffer.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::ptr::{self, NonNull};

use super::{Device, classify};
use crate::api::buffer::sealed::{Readable, Writable};
use crate::error::{ensure, error};
use crate::memory::racy;
use crate::raw::Operation;
use crate::sys::gpu::Move;
use crate::sys::gpu::handles::{self, Memory};
use crate::{Destination, Element, OwnedBuffer, Result, Source};

/// What both drivers align an allocation to.
const ALIGNMENT: usize = 256;

/// Elements in a GPU's memory, which it owns as a `Vec` does. It dereferences to a [`DeviceSlice`].
///
/// It needs no [`World`](crate::World), and works before init and after finalize.
#[derive(derive_more::Debug)]
#[debug(bound(T: Element))]
#[debug("DeviceBuffer {{ address: {:p}, len: {len} }}", self.base())]
pub struct DeviceBuffer<T> {
    /// `None` if it has no bytes.
    memory: Option<Memory>,
    device: Device,
    len: usize,
    element: PhantomData<T>,
}

/// Elements in a GPU's memory: what `[T]` is to the host's. Puts and gets take it as their buffer.
///
/// It gives no reference to an element, since the processor cannot touch one:
///
/// ```compile_fail
/// fn first(slice: &osc_core::device::DeviceSlice<u64>) -> u64 {
///     slice[0]
/// }
/// ```
#[repr(transparent)]
#[derive(derive_more::Debug)]
#[debug(bound(T: Element))]
#[debug("DeviceSlice {{ address: {:p}, len: {} }}", self.as_ptr(), self.len())]
pub struct DeviceSlice<T> {
    element: PhantomData<T>,
    /// Gives a reference the elements' address and number, and no bytes for anything to load.
    extent: [()],
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeroed elements on `device`.
    pub fn zeroed(device: Device, len: usize) -> Result<Self> {
        let buffer = Self::unwritten(device, len)?;
        if let Some(memory) = &buffer.memory {
            // SAFETY: it has just been allocated with this length, and is filled before this returns.
            handles::now(device, |it| unsafe { it.zero(memory.base(), len * size_of::<T>()) })?;
        }
        Ok(buffer)
    }

    /// A copy of `data` on `device`.
    pub fn from_slice(device: Device, data: &[T]) -> Result<Self> {
        let mut buffer = Self::unwritten(device, data.len())?;
        buffer.write(0, data).map(|()| buffer)
    }

    /// The GPU that it is on.
    pub fn device(&self) -> Device {
        self.device
    }

    fn unwritten(device: Device, len: usize) -> Result<Self> {
        ensure!(align_of::<T>() <= ALIGNMENT, Argument, "a GPU aligns to {ALIGNMENT} bytes only");
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| error!(Resource, "no buffer can have {len} elements"))?;
        let memory = (bytes != 0).then(|| Memory::on_device(device, bytes)).transpose()?;
        Ok(Self { memory, device, len, element: PhantomData })
    }

    fn base(&self) -> *mut T {
        self.memory.as_ref().map_or(ptr::null_mut(), |memory| memory.base().cast())
    }
}

impl<T: Element> Deref for DeviceBuffer<T> {
    type Target = DeviceSlice<T>;

    fn deref(&self) -> &DeviceSlice<T> {
        // SAFETY: the buffer owns the elements, and is borrowed for as long.
        unsafe { DeviceSlice::from_raw_parts(self.base(), self.len) }
    }
}

impl<T: Element> DerefMut for DeviceBuffer<T> {
    fn deref_mut(&mut self) -> &mut DeviceSlice<T> {
        // SAFETY: the buffer owns the elements, and is borrowed for as long.
        unsafe { DeviceSlice::from_raw_parts_mut(self.base(), self.len) }
    }
}

impl<T: Element> DeviceSlice<T> {
    /// Wraps `len` elements that another library has allocated: with `cudaMalloc`, say, or as a
    /// tensor. Managed and host memory work too.
    ///
    /// # Safety
    ///
    /// Unless `len` is 0, the elements are in one allocation, which stays for `'a`. If it is host
    /// memory, no mutable reference to them is used meanwhile.
    pub unsafe fn from_raw_parts<'a>(pointer: *const T, len: usize) -> &'a Self {
        // SAFETY: the reference is not null and covers no bytes.
        unsafe { &*Self::at(pointer.cast_mut(), len) }
    }

    /// [`from_raw_parts`](Self::from_raw_parts), for writing.
    ///
    /// # Safety
    ///
    /// As there, and if it is host memory, no reference at all to the elements is used meanwhile.
    pub unsafe fn from_raw_parts_mut<'a>(pointer: *mut T, len: usize) -> &'a mut Self {
        // SAFETY: the reference is not null and covers no bytes.
        unsafe { &mut *Self::at(pointer, len) }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.extent.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.extent.is_empty()
    }

    /// The first element's address, for a kernel or another library.
    pub fn as_ptr(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.extent.as_ptr().addr())
    }

    /// The elements in `range`.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<&Self> {
        // SAFETY: they are part of this slice, which is borrowed for as long.
        self.part(range).map(|(start, len)| unsafe { Self::from_raw_parts(start, len) })
    }

    /// The elements in `range`, for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<&mut Self> {
        // SAFETY: they are part of this slice, which is borrowed for as long.
        self.part(range).map(|(start, len)| unsafe { Self::from_raw_parts_mut(start, len) })
    }

    /// The elements before `middle`, and the rest, so that two gets can fill them at once.
    pub fn split_at_mut(&mut self, middle: usize) -> Result<(&mut Self, &mut Self)> {
        let (front, back) = (self.part(..middle)?, self.part(middle..)?);
        // SAFETY: they are separate parts of this slice, which is borrowed for as long.
        Ok(unsafe {
            (Self::from_raw_parts_mut(front.0, front.1), Self::from_raw_parts_mut(back.0, back.1))
        })
    }

    /// Fills `into` from the elements at `offset`, after the work in the GPU's default stream.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        let from = self.slice(offset..)?.slice(..into.len())?;
        // SAFETY: both sides are borrowed and this long, and any bytes are a `T`.
        unsafe { from.copy(from.as_ptr(), into.as_mut_ptr()) }
    }

    /// Copies `data` to the elements at `offset`, after the work in the GPU's default stream. It is
    /// there on return.
    pub fn write(&mut self, offset: usize, data: &[T]) -> Result<()> {
        let to = self.slice_mut(offset..)?.slice_mut(..data.len())?;
        // SAFETY: both sides are borrowed and this long.
        unsafe { to.copy(data.as_ptr(), to.as_ptr()) }
    }

    /// A copy of all the elements, on the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut copy = bytemuck::try_zeroed_vec(self.len())
            .map_err(|()| error!(Resource, "the host has no room for {} elements", self.len()))?;
        self.read(0, &mut copy).map(|()| copy)
    }

    /// The reference covers no bytes, so the provenance goes round it.
    fn at(pointer: *mut T, len: usize) -> *mut Self {
        let pointer = NonNull::new(pointer).unwrap_or(NonNull::dangling()).as_ptr();
        let address = ptr::without_provenance_mut::<()>(pointer.expose_provenance());
        ptr::slice_from_raw_parts_mut(address, len) as *mut Self
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Result<(*mut T, usize)> {
        let len = self.len() as u128;
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => len,
        };
        let within = start <= end && end <= len;
        ensure!(within, Range, "elements {start}..{end} are outside a buffer of {len}");
        Ok((self.as_ptr().wrapping_add(start as usize), (end - start) as usize))
    }

    /// Copies as many elements as it has. One side is this slice, and the other valid host memory.
    unsafe fn copy(&self, from: *const T, to: *mut T) -> Result<()> {
        let (from, to, len) = (from.cast(), to.cast(), self.len() * size_of::<T>());
        let device = if len == 0 { None } else { classify(self.as_ptr())?.device() };
        // SAFETY: the caller's promise.
        unsafe {
            match device {
                Some(device) => handles::now(device, |it| it.copy(Move::block(from, to, len)))?,
                None => racy::copy(from, to, len),
            }
        }
        Ok(())
    }
}

macro_rules! buffers {
    ($($type:ident),*) => {$(
        impl<T: Element> Source<T> for $type<T> {}
        impl<T: Element> Destination<T> for $type<T> {}

        impl<T: Element> Readable<T> for $type<T> {
            fn elements(&self) -> *const [T] {
                ptr::slice_from_raw_parts(self.as_ptr(), self.len())
            }

            fn mark(&self, operation: Operation) -> Operation {
                operation.overlapping()
            }
        }

        impl<T: Element> Writable<T> for $type<T> {
            fn elements_mut(&mut self) -> *mut [T] {
                self.elements().cast_mut()
            }
        }

    )*};
}

buffers!(DeviceBuffer, DeviceSlice);

impl<T: Element> OwnedBuffer<T> for DeviceBuffer<T> {}
