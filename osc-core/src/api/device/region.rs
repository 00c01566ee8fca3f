//! Agents' regions in a GPU's memory.

#![allow(unsafe_code)]

use super::{DeviceBuffer, DeviceSlice, Stream};
use crate::{Agent, Element, Refused, Region, Remote, Result};

/// A [`Region`] that owns a GPU's buffer. It dereferences to that, and dropping it revokes it.
#[derive(Debug, derive_more::Deref)]
pub struct DeviceRegion<T: Element> {
    /// Dropped first.
    #[deref]
    region: Region,
    buffer: DeviceBuffer<T>,
}

/// Regions on a GPU. [`register_raw`](Self::register_raw) takes another library's memory.
impl Agent {
    /// As [`register`](Self::register), for a GPU's buffer.
    pub fn register_device<T: Element>(
        &self,
        buffer: DeviceBuffer<T>,
    ) -> Result<DeviceRegion<T>, Refused<DeviceBuffer<T>>> {
        // SAFETY: the buffer outlives the region, and no reference covers a GPU's bytes.
        match unsafe {
            self.register_raw(buffer.as_ptr().cast(), buffer.len() * size_of::<T>(), true)
        } {
            Ok(region) => Ok(DeviceRegion { region, buffer }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }
}

impl<T: Element> DeviceRegion<T> {
    /// Its elements, which transfers may be using meanwhile.
    pub fn memory(&self) -> &DeviceSlice<T> {
        &self.buffer
    }

    /// As [`Region::revoke`]. It also waits for the copies that this agent has given the GPU.
    pub fn revoke(self) -> DeviceBuffer<T> {
        drop(self.region);
        self.buffer
    }
}

impl Remote {
    /// The same region, whose transfers start only after the work that `stream` has when they are
    /// asked for. This thread does not wait for that, but its later transfers with that agent do.
    #[must_use]
    pub fn after(&self, stream: Stream) -> Self {
        let mut this = self.clone();
        this.after = Some(stream);
        this
    }
}
