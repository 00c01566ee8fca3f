//! This rank's part of a window, where that is a GPU's memory, and what others need to map it.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use bytemuck::{Pod, Zeroable};

use super::pool::lease;
use super::queue::Queue;
use crate::error::error;
use crate::memory::kind::QueuedMemory;
use crate::protocol::pools::Pools;
use crate::runtime::{Runtime, budget};
use crate::sys::gpu::{Device, IpcHandle, MemoryInfo, MemoryKind, Sharing};
use crate::sys::gpu::{classify, handles, virtual_memory};
use crate::sys::ucp::MemoryType;
use crate::{Result, wire};

/// A slot holds a job of this many bytes with its operands, and need not grow.
const LONGEST_JOB: usize = 16 << 10;

/// Whether the processor must leave the memory at `pointer` to a driver.
pub(crate) fn is_on_device(pointer: *const u8) -> Result<bool> {
    Ok(classify(pointer)?.device().is_some())
}

/// What UCX calls a GPU's memory, if it may be given that, and otherwise why not.
pub(crate) fn memory_type(runtime: &Runtime, kind: MemoryKind) -> Result<MemoryType, &'static str> {
    let memory_type = match kind {
        _ if !runtime.settings.gpu_rdma => return Err("OSC_GPU_RDMA is off"),
        MemoryKind::Cuda => MemoryType::Cuda,
        MemoryKind::Rocm => MemoryType::Rocm,
        _ => return Err("managed memory cannot be registered for RDMA"),
    };
    let is_supported = runtime.workers.context().is_some_and(|it| it.supports(memory_type));
    is_supported
        .then_some(memory_type)
        .ok_or("UCX is older than 1.16, or lacks support for this GPU")
}

/// What the owner tells the other ranks of its node.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Export {
    /// One of [`by`]'s.
    pub by: u32,
    pub backend: u16,
    /// Whether its owner's atomics are the GPU's. Then `uuid` names that.
    pub has_kernels: u16,
    pub uuid: [u8; 16],
    pub handle: IpcHandle,
    /// Where the window starts in the first allocation.
    pub offset: usize,
}

pub(super) mod by {
    /// The reason follows, as text.
    pub const NOTHING: u32 = 0;
    pub const HANDLE: u32 = 1;
    /// The descriptor and the length of each allocation follow.
    pub const DESCRIPTORS: u32 = 2;
}

#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(super) device: Device,
    pub(super) address: usize,
    pub(super) has_kernels: bool,
    len: usize,
    info: MemoryInfo,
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
        info.check_len(base, len)?;
        let (lane, address) = (lease(pools, device)?, base.expose_provenance());
        let this = Self { device, address, has_kernels: lane.has_kernels(), len, info };
        // SAFETY: the caller's promise.
        Ok(Some((this, Box::new(unsafe { Queue::new(lane, base, LONGEST_JOB) }?))))
    }

    /// What it can be registered as for RDMA, if it can.
    pub fn memory_type(self, runtime: &Runtime) -> Option<MemoryType> {
        memory_type(runtime, self.info.kind()).ok()
    }

    /// An [`Export`] with what follows it, and the files that must stay open for it.
    pub fn export(self) -> (Vec<u8>, Vec<OwnedFd>) {
        self.try_export().unwrap_or_else(|why| {
            (wire::join(&Export::zeroed(), why.to_string().as_bytes()), Vec::new())
        })
    }

    fn try_export(self) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        let Self { device, address, has_kernels, len, info } = self;
        let mut export = Export::zeroed();
        (export.backend, export.has_kernels) = (device.backend() as u16, has_kernels.into());
        if has_kernels {
            export.uuid = device.uuid()?;
        }
        let mut files = Vec::new();
        match info.sharing {
            Sharing::None => return Err(error!(Device, "managed memory has no IPC handle")),
            Sharing::Allocation(start, _) => {
                export.handle = handles::export(device, ptr::with_exposed_provenance_mut(start))?;
                (export.by, export.offset) = (by::HANDLE, address - start);
            }
            Sharing::Descriptors => {
                let has_room = || budget::has_descriptors(2 * budget::SPARE_DESCRIPTORS);
                (files, export.offset) =
                    virtual_memory::export(device, address..address + len, has_room)
                        .map_err(|why| error!(Device, "it has no IPC handle, and {why}"))?;
                export.by = by::DESCRIPTORS;
            }
        }
        let list =
            Vec::from_iter(files.iter().map(|(file, len)| [file.as_raw_fd() as usize, *len]));
        Ok((
            wire::join(&export, bytemuck::cast_slice(&list)),
            files.into_iter().map(|it| it.0).collect(),
        ))
    }
}
