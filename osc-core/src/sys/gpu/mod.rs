//! The GPU drivers: loading them, and one owning type for each thing that they hand out.

mod device;
mod driver;
pub(crate) mod handles;
mod kind;

pub use device::{Backend, Device};
pub(crate) use driver::{IpcHandle, Move, Rows};
pub use kind::{MemoryInfo, MemoryKind, classify};
