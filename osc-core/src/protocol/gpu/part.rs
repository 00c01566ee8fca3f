//! This rank's part of a window, where that is a GPU's memory.

#![allow(unsafe_code)]

use std::ptr;

use super::pool::Lease;
use super::queue::Queue;
use super::remote::Export;
use crate::Result;
use crate::error::ensure;
use crate::memory::kind::QueuedMemory;
use crate::protocol::pools::Pools;
use crate::sys::gpu::{Device, classify, handles};

/// Whether the processor must leave the memory at `pointer` to a driver.
pub(crate) fn is_on_device(pointer: *const u8) -> Result<bool> {
    Ok(classify(pointer)?.device().is_some())
}

#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(super) device: Device,
    pub(super) address: usize,
    /// The start of the allocation, if that can give an IPC handle.
    allocation: Option<usize>,
}

impl Part {
    /// The `len` bytes at `base` and the queue of their copies, if they are on a device.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the queue is dropped, and only spans within it are pushed.
    pub unsafe fn open(
        pools: &Pools,
        base: *mut u8,
        len: usize,
    ) -> Result<Option<(Self, Box<dyn QueuedMemory>)>> {
        let info = if len == 0 { return Ok(None) } else { classify(base)? };
        let Some(device) = info.device() else { return Ok(None) };
        let address = base.expose_provenance();
        if let Some((start, size)) = info.allocation {
            let rest = size - (address - start);
            ensure!(len <= rest, Argument, "{device} has {rest} bytes at {base:p}, not {len}");
        }
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::new(Lease::take(pools, device)?, base) };
        Ok(Some((
            Self { device, address, allocation: info.allocation.map(|it| it.0) },
            Box::new(queue),
        )))
    }

    /// What other ranks map the memory by, or nothing if the driver does not allow that.
    pub fn export(self) -> Vec<u8> {
        let export = self.allocation.and_then(|start| {
            let handle = handles::export(self.device, ptr::with_exposed_provenance_mut(start))
                .inspect_err(|why| tracing::debug!("staging through the host, since {why}"))
                .ok()?;
            let (offset, backend) = ((self.address - start) as u64, self.device.backend() as u64);
            Some(bytemuck::bytes_of(&Export { handle, offset, backend }).to_vec())
        });
        export.unwrap_or_default()
    }
}
