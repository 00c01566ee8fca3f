//! A device window's memory on this node, as an origin maps it and copies to and from it.
//!
//! Every copy has completed when its call returns, so a flush has nothing here to wait for.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::{iter, ptr};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::Part;
use super::pipeline::{self, Sides};
use super::pool::Lease;
use crate::memory::racy;
use crate::memory::transfer::{Action, Descriptor, Transfer};
use crate::protocol::pools::Pools;
use crate::sys::gpu::handles::Memory;
use crate::sys::gpu::{Device, IpcHandle, Move};
use crate::{Result, wire};

/// What the owner of memory that can be mapped tells the other ranks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Export {
    pub handle: IpcHandle,
    /// Where the window starts in the allocation.
    pub offset: u64,
    pub backend: u64,
}

/// A target whose device memory this process can reach, or may be able to.
pub(crate) struct Remote {
    /// `None` for this rank's own memory.
    export: Option<Export>,
    /// This rank's part of the window, whose device copies for buffers on the host. A rank without
    /// one sends batches rather than wake a GPU.
    home: Option<Part>,
    /// For each device that has tried, the mapping, or `None` if the driver refused.
    mappings: Mutex<Vec<(Device, Option<Arc<Mapping>>)>>,
}

/// A target's memory, as one device of this process addresses it.
pub(crate) struct Mapping {
    device: Device,
    address: usize,
    _memory: Option<Memory>,
}

impl Remote {
    /// The way to a local peer's memory, unless what it has `exported` is nothing. Without a peer it
    /// is the way to `home`, this rank's own part.
    pub fn new(exported: Option<&[u8]>, home: Option<Part>) -> Option<Self> {
        let export = match exported {
            Some(mut bytes) => Some(wire::take(&mut bytes)?),
            None => None,
        };
        Some(Self { export, home, mappings: Mutex::default() })
    }

    /// Maps the memory for `device`, unless that has been tried.
    pub fn mapping(&self, device: Device) -> Option<Arc<Mapping>> {
        let mut mappings = self.mappings.lock();
        if let Some((_, mapping)) = mappings.iter().find(|(tried, _)| *tried == device) {
            return mapping.clone();
        }
        let mapping = self.map(device).map(Arc::new);
        mappings.push((device, mapping.clone()));
        mapping
    }

    fn map(&self, device: Device) -> Option<Mapping> {
        let Some(Export { handle, offset, backend }) = self.export else {
            let address =
                self.home.filter(|home| home.device.backend() == device.backend())?.address;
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
    pub fn copy(&self, pools: &Pools, transfer: &Transfer) -> bool {
        let mapping = self.home.and_then(|home| self.mapping(home.device));
        mapping.is_some_and(|it| it.copy_through_host(pools, transfer).is_ok())
    }
}

impl Mapping {
    /// Carries out puts or gets whose buffer is on this mapping's device.
    pub fn copy_on_device(
        &self,
        pools: &Pools,
        mut transfers: impl Iterator<Item = Transfer>,
    ) -> Result<()> {
        let lane = Lease::take(pools, self.device)?;
        // SAFETY: both sides of a transfer are valid, and no copy outlasts this call.
        transfers.try_for_each(|transfer| unsafe { lane.stream.copy(self.movement(&transfer)) })?;
        lane.stream.wait()
    }

    /// To the pipeline, this is a transfer from one buffer to another, of which the window is one.
    fn copy_through_host(&self, pools: &Pools, transfer: &Transfer) -> Result<()> {
        let Move { from: (source, source_stride), to: (result, result_stride), .. } =
            self.movement(transfer);
        let (action, target) = (Action::Put, transfer.target);
        let between = Descriptor { action, target, source, source_stride, result, result_stride };
        let sides = match transfer.action {
            Action::Put => Sides { source: None, result: Some(self.device) },
            _ => Sides { source: Some(self.device), result: None },
        };
        // SAFETY: both sides are the transfer's, and each chunk's are on the host.
        unsafe {
            pipeline::run(pools, iter::once(Transfer::new(between)), sides, |it| {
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
