//! A device window's memory on this node, as an origin maps it and copies to and from it.
//!
//! Every copy has completed when its call returns, so a flush has nothing here to wait for.

use std::sync::Arc;
use std::{iter, ptr};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::driver::{IpcHandle, Move};
use super::handles::Memory;
use super::pipeline::{self, Sides};
use super::pool::Lease;
use super::{Device, Owner};
use crate::memory::racy;
use crate::path::transfer::{Action, Transfer};
use crate::runtime::Runtime;
use crate::{Result, wire};

/// What the owner of memory that can be mapped tells the other ranks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Advert {
    pub handle: IpcHandle,
    /// Where the window starts in the allocation.
    pub offset: u64,
    pub backend: u64,
}

/// A target whose device memory this process can reach, or may be able to.
pub(crate) struct Remote {
    /// `None` for this rank's own memory.
    advert: Option<Advert>,
    /// The device of this rank's part of the window, which copies for buffers on the host, and the
    /// address of that part. A rank without one sends batches rather than wake a GPU.
    home: Option<(Device, usize)>,
    /// For each device that has tried, the mapping, or `None` if the driver refused.
    mappings: Mutex<Vec<(Device, Option<Arc<Mapping>>)>>,
}

/// A target's memory, as one device of this process addresses it.
pub(super) struct Mapping {
    device: Device,
    address: usize,
    _memory: Option<Memory>,
}

impl Remote {
    /// The way to the device memory of the world's `rank`, which has said `advert`, if there is one
    /// but batches. `own` is this rank's part of the window.
    pub fn of(
        runtime: &Runtime,
        rank: usize,
        mut advert: &[u8],
        own: Option<&Owner>,
    ) -> Option<Self> {
        let advert =
            if rank == runtime.topology.rank { None } else { Some(wire::take(&mut advert)?) };
        let home = own.map(Owner::place);
        runtime.is_direct(rank).then(|| Self { advert, home, mappings: Mutex::default() })
    }

    /// Maps the memory for `device`, unless that has been tried.
    pub(super) fn mapping(&self, device: Device) -> Option<Arc<Mapping>> {
        let mut mappings = self.mappings.lock();
        if let Some((_, mapping)) = mappings.iter().find(|(tried, _)| *tried == device) {
            return mapping.clone();
        }
        let mapping = self.map(device).map(Arc::new);
        mappings.push((device, mapping.clone()));
        mapping
    }

    fn map(&self, device: Device) -> Option<Mapping> {
        let Some(Advert { handle, offset, backend }) = self.advert else {
            let (_, address) = self.home.filter(|(home, _)| home.backend() == device.backend())?;
            return Some(Mapping { device, address, _memory: None });
        };
        (backend == device.backend() as u64).then_some(())?;
        let memory = Memory::mapped(device, handle)
            .inspect_err(|why| tracing::debug!("staging through the host, since {why}"))
            .ok()?;
        let address = memory.base().expose_provenance() + offset as usize;
        Some(Mapping { device, address, _memory: Some(memory) })
    }

    /// Gives up the mappings, which must happen before the owner frees its memory.
    pub fn unmap(&self) {
        self.mappings.lock().clear();
    }

    /// Carries out a put or get whose buffer is on the host, and says whether it did.
    ///
    /// # Safety
    ///
    /// The transfer has been checked and admitted, and its buffer is valid.
    pub unsafe fn try_copy(&self, runtime: &Runtime, transfer: &Transfer) -> bool {
        let mapping = self.home.and_then(|(device, _)| self.mapping(device));
        // SAFETY: the caller's promise.
        mapping.is_some_and(|it| unsafe { it.copy_through_host(runtime, transfer) }.is_ok())
    }
}

impl Mapping {
    /// Carries out puts or gets whose buffer is on this mapping's device.
    ///
    /// # Safety
    ///
    /// The transfers have been checked and admitted, and their buffer is valid.
    pub unsafe fn copy_on_device(
        &self,
        runtime: &Runtime,
        mut transfers: impl Iterator<Item = Transfer>,
    ) -> Result<()> {
        let lane = Lease::take(runtime, self.device)?;
        // SAFETY: the caller vouches for both sides, and no copy outlasts this call.
        transfers.try_for_each(|transfer| unsafe { lane.stream.copy(self.movement(&transfer)) })?;
        lane.stream.wait()
    }

    /// To the pipeline, this is a transfer from one buffer to another, of which the window is one.
    unsafe fn copy_through_host(&self, runtime: &Runtime, transfer: &Transfer) -> Result<()> {
        let Move { from: (source, source_stride), to: (result, result_stride), .. } =
            self.movement(transfer);
        let (action, target) = (Action::Put, transfer.target);
        let between = Transfer { action, target, source, source_stride, result, result_stride };
        let sides = match transfer.action {
            Action::Put => Sides { source: None, result: Some(self.device) },
            _ => Sides { source: Some(self.device), result: None },
        };
        // SAFETY: the caller vouches for both sides, and each chunk's are on the host.
        unsafe {
            pipeline::run(runtime, iter::once(between), sides, |it| {
                let (from, to) = ((it.source, it.source_stride), (it.result, it.result_stride));
                racy::copy_strided(from, to, it.target.block, it.target.count);
                Ok(None)
            })
        }
    }

    fn movement(&self, transfer: &Transfer) -> Move {
        let span = transfer.target;
        let window = (ptr::with_exposed_provenance_mut(self.address + span.offset), span.stride);
        let (from, to) = match transfer.action {
            Action::Put => ((transfer.source.cast_mut(), transfer.source_stride), window),
            _ => (window, (transfer.result, transfer.result_stride)),
        };
        Move { from, to, block: span.block, count: span.count }
    }
}
