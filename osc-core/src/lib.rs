//! Multi-threaded one-sided communication (RMA) over [UCX](https://openucx.org): any thread puts,
//! gets and updates other processes' memory, without those processes taking part.
//!
//! ```
//! use osc_core::{Op, World};
//!
//! let world = World::init()?; // under a launcher, or alone as one rank
//! let window = world.allocate::<u64>(1024)?;
//! let right = (world.rank() + 1) % world.size();
//!
//! let epoch = window.lock_all()?;
//! epoch.put(&[1, 2, 3], right, 0)?;
//! epoch.flush(right)?;
//! assert_eq!(epoch.fetch_op(Op::Sum, 10, right, 2)?, 3);
//! epoch.unlock()?;
//!
//! window.free()?;
//! world.finalize()?;
//! # Ok::<(), osc_core::Error>(())
//! ```
//!
//! A [`World`] is the job, a [`Group`] makes a [`Window`], and an [`Epoch`] on that window has the
//! operations. Searching these pages for an MPI name, such as `MPI_Put`, finds its equivalent.
//! [`raw`] is for bindings to other languages, and the cargo feature `device` adds GPU memory.

// The layers, each using only those after it: api, raw, sync, path, runtime, and then ucp,
// bootstrap, memory and sys. `unsafe` is allowed per module, so `allow(unsafe_code)` lists what to
// audit.
#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("osc runs on 64-bit Linux only");

mod api;
mod bootstrap;
#[cfg(feature = "device")]
pub mod device;
#[cfg(not(feature = "device"))]
#[path = "device/absent.rs"]
mod device;
mod error;
#[cfg(fuzzing)]
pub mod fuzz;
mod memory;
#[cfg(all(test, osc_loom))]
mod models;
mod path;
pub mod raw;
mod runtime;
mod settings;
mod shim;
mod sync;
mod sys;
mod ucp;
mod wire;

pub use api::{
    Access, Destination, Element, Epoch, Exposure, Fence, Group, Lock, LockAll, Number,
    OwnedBuffer, OwnedLockAll, Request, Scope, Source, View, Window, WindowBuilder, World,
    WorldBuilder,
};
pub use bootstrap::{Bootstrap, JobStatus, Spawner, is_launched};
pub use bytemuck;
pub use error::{Error, ErrorKind, Refused, Result};
pub use memory::kernel::Op;
pub use num_complex::Complex;
pub use path::control::COUNTERS;
pub use path::ticket::LockKind;
pub use raw::layout::Layout;
pub use runtime::stats::Stats;
pub use settings::Path;
pub use ucp::ucx_version;
