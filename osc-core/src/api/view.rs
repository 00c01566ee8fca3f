//! Loads and stores on window memory that others may be using.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::slice;

use super::Element;
use crate::error::error;
use crate::memory::racy;
use crate::protocol::target::Target;
use crate::{Error, Result, raw};

/// One rank's elements, mapped in this process, or a region's, which others may be writing.
///
/// So it copies and never lends. A copy that races with a write gets some mixture of the two
/// values, unless the element is an aligned 4 or 8 bytes. A thread that loads a flag sees what was
/// stored, or flushed, before that flag was.
#[derive(derive_more::Debug)]
#[debug("View {{ len: {len}, .. }}")]
pub struct View<'a, T> {
    base: NonNull<T>,
    len: usize,
    /// `len`, or 0 in a read-only epoch.
    writable: usize,
    window: PhantomData<&'a raw::Window>,
}

// SAFETY: window memory may be used from any thread, and a view touches it only by racy copies.
unsafe impl<T: Element> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for View<'_, T> {}

impl<'a, T: Element> View<'a, T> {
    pub(super) fn of(target: &'a Target) -> Result<Self> {
        let rank = target.rank;
        let base = NonNull::new(target.memory.0).ok_or_else(|| {
            error!(Flavor, "rank {rank}'s memory is not mapped here: that needs an allocated window, on this node")
        })?;
        match target.len / size_of::<T>() {
            0 => Ok(Self::default()),
            len => Ok(Self { base: base.cast(), len, writable: len, window: PhantomData }),
        }
    }

    /// # Safety
    ///
    /// The elements are valid for `'a`, and meanwhile nothing has a reference to them.
    pub(super) unsafe fn new(base: NonNull<T>, len: usize) -> Self {
        Self { base, len, writable: len, window: PhantomData }
    }

    pub(super) fn read_only(self) -> Self {
        Self { writable: 0, ..self }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element's address, for code that does its own synchronisation.
    pub fn as_ptr(&self) -> *mut T {
        self.base.as_ptr()
    }

    /// The element at `index`.
    #[inline]
    pub fn load(&self, index: usize) -> Result<T> {
        let mut value = T::zeroed();
        self.read(index, slice::from_mut(&mut value)).map(|()| value)
    }

    /// Sets the element at `index`.
    #[inline]
    pub fn store(&self, index: usize, value: T) -> Result<()> {
        self.write(index, slice::from_ref(&value))
    }

    /// Fills `into` from the elements at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        let from = self.place(offset, into.len(), self.len)?;
        // SAFETY: both ranges are valid, and any bytes are a `T`.
        unsafe { racy::load(from, into.as_mut_ptr().cast(), size_of_val(into)) };
        Ok(())
    }

    /// Copies `data` to the elements at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, data: &[T]) -> Result<()> {
        let to = self.place(offset, data.len(), self.writable)?;
        // SAFETY: both ranges are valid.
        unsafe { racy::store(data.as_ptr().cast(), to, size_of_val(data)) };
        Ok(())
    }

    /// A copy of all the elements.
    pub fn to_vec(&self) -> Vec<T> {
        let mut copy = bytemuck::zeroed_vec(self.len);
        let _ = self.read(0, &mut copy);
        copy
    }

    #[inline]
    fn place(&self, offset: usize, len: usize, limit: usize) -> Result<*mut u8> {
        #[cold]
        fn refusal(offset: usize, len: usize, limit: usize, all: usize) -> Error {
            let end = offset as u128 + len as u128;
            match limit == all {
                true => error!(Range, "elements {offset}..{end} are outside a view of {all}"),
                false => {
                    error!(Sync, "a view cannot write until the read-only epoch has been ended")
                }
            }
        }
        match limit.checked_sub(len) {
            Some(last) if offset <= last => Ok(self.as_ptr().wrapping_add(offset).cast()),
            _ => Err(refusal(offset, len, limit, self.len)),
        }
    }
}

/// A view of no elements.
impl<T> Default for View<'_, T> {
    fn default() -> Self {
        Self { base: NonNull::dangling(), len: 0, writable: 0, window: PhantomData }
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}
