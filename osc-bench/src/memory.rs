//! Buffers and windows that start on a page, as those of the C programs do.

use std::ops::{Deref, DerefMut};

use anyhow::{Result, anyhow};
use osc_core::{Element, Group, Window};

use crate::case::{Flavor, next_rank};

pub const PAGE: usize = 4096;

/// Zeroed memory, or an error where `vec!` would abort.
pub fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| anyhow!("cannot allocate {} bytes", len * size_of::<T>()))
}

/// A slice that starts on a page, and shares none with other allocations.
pub struct Aligned<T> {
    storage: Vec<T>,
    start: usize,
    len: usize,
}

impl<T: Element> Aligned<T> {
    pub fn filled(value: T, len: usize) -> Result<Self> {
        let mut storage = zeroed(len + 2 * PAGE / size_of::<T>())?;
        storage.fill(value);
        Ok(Self { start: storage.as_ptr().align_offset(PAGE), storage, len })
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.storage[self.start..][..self.len]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..][..self.len]
    }
}

/// A zeroed window of either flavour, and where on each rank its page-aligned part starts.
pub struct Arena<T: Element> {
    pub window: Window<T>,
    pub starts: Vec<usize>,
    /// The path to the [`next_rank`].
    path: String,
    own_start: usize,
}

impl<T: Element> Arena<T> {
    pub fn open(group: &Group, flavor: Flavor, len: usize) -> Result<Self> {
        let (window, own_start) = match flavor {
            Flavor::Allocate => (group.allocate(len)?, 0),
            Flavor::Create => {
                let memory = Aligned::filled(T::zeroed(), len)?;
                (group.create(memory.storage)?, memory.start)
            }
        };
        let starts = group.all_gather(&[own_start])?;
        let path = window.path(next_rank(group))?.to_string();
        Ok(Self { window, starts, path, own_start })
    }

    /// Copies from this rank's part.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        Ok(self.window.local().read(self.own_start + offset, into)?)
    }

    /// A copy of `len` elements of this rank's part.
    pub fn to_vec(&self, offset: usize, len: usize) -> Result<Vec<T>> {
        let mut copy = zeroed(len)?;
        self.read(offset, &mut copy)?;
        Ok(copy)
    }

    /// Copies to this rank's part.
    pub fn write(&self, offset: usize, from: &[T]) -> Result<()> {
        Ok(self.window.local().write(self.own_start + offset, from)?)
    }

    /// Frees the window, collectively, and names the path that it used.
    pub fn close(self) -> Result<String> {
        self.window.free()?;
        Ok(self.path)
    }
}
