//! What a pointer points to.

use super::{Device, driver};
use crate::Result;
use crate::error::ensure;

/// The kinds of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that no GPU driver knows.
    Host,
    /// Host memory that a driver has allocated or locked.
    Pinned,
    /// Memory that a driver moves between host and GPU. The library treats it as a GPU's.
    Managed,
    /// An NVIDIA GPU's.
    Cuda,
    /// An AMD GPU's.
    Rocm,
}

/// What [`classify`] has found.
#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub(super) kind: MemoryKind,
    pub(super) device: Option<Device>,
    pub(crate) sharing: Sharing,
}

/// How another process might map some memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sharing {
    None,
    /// By the IPC handle of the whole allocation, which has this address and length.
    Allocation(usize, usize),
    /// By file descriptors, if it is from `cuMemCreate` and was made to have them.
    Descriptors,
}

impl MemoryInfo {
    const HOST: Self = Self { kind: MemoryKind::Host, device: None, sharing: Sharing::None };
    pub(super) const PINNED: Self = Self { kind: MemoryKind::Pinned, ..Self::HOST };

    /// The kind of the memory.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The GPU whose driver copies it, or `None` for host memory, pinned or not.
    pub fn device(&self) -> Option<Device> {
        self.device
    }

    /// Whether it can give an IPC handle, by which the node's other processes map it.
    pub fn supports_ipc(&self) -> bool {
        matches!(self.sharing, Sharing::Allocation(..))
    }

    /// Checks that its allocation, if that is known, has `len` bytes from `base` on.
    pub(crate) fn check_len(&self, base: *const u8, len: usize) -> Result<()> {
        if let (Some(device), Sharing::Allocation(start, size)) = (self.device, self.sharing) {
            let rest = size - (base.addr() - start);
            ensure!(len <= rest, Argument, "{device} has {rest} bytes at {base:p}, not {len}");
        }
        Ok(())
    }
}

/// Tells what kind of memory `pointer` points into, without touching it.
///
/// It asks only the drivers that the process has already loaded and initialised, so it never wakes
/// a GPU, and without one everything is [`Host`](MemoryKind::Host) memory.
pub fn classify<T>(pointer: *const T) -> Result<MemoryInfo> {
    Ok(driver::inspect(pointer.cast())?.unwrap_or(MemoryInfo::HOST))
}
