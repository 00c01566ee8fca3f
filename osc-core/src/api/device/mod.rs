//! GPU memory, of CUDA or ROCm, as the origin's buffer and as a window. It needs the cargo feature
//! `device`, and works on any build of UCX. Nothing links a GPU library: a driver is loaded when it
//! is first needed, and one that is missing is an [`ErrorKind::Device`](crate::ErrorKind::Device).
//!
//! ```no_run
//! use osc_core::World;
//! use osc_core::device::{Backend, Device, DeviceBuffer};
//!
//! let world = World::init()?;
//! let gpu = Device::new(Backend::Cuda, 0)?;
//! let window = world.allocate_device::<f32>(gpu, 1024)?;
//! let data = DeviceBuffer::from_slice(gpu, &[1.0; 512])?;
//! let right = (world.rank() + 1) % world.size();
//!
//! let epoch = window.lock_all()?;
//! epoch.put(&data, right, 0)?; // device to device
//! epoch.put(&[2.0; 512], right, 512)?; // host to device
//! epoch.unlock()?; // the bytes are in device memory
//!
//! window.free()?;
//! world.finalize()?;
//! # Ok::<(), osc_core::Error>(())
//! ```
//!
//! The library copies on streams of its own, which wait for none of the program's unless an
//! operation's buffer is an [`After`]. Otherwise a kernel or a copy must have finished with some
//! memory before an operation uses it.
//!
//! # For language bindings
//!
//! | to | use |
//! |---|---|
//! | tell what a pointer points to | [`classify`] |
//! | issue an operation on buffers of any kind | [`Operation::in_any_memory`](crate::raw::Operation::in_any_memory) |
//! | let puts and gets on them overlap | [`Operation::overlapping`](crate::raw::Operation::overlapping) |
//! | start one after the work of a stream | [`Operation::after`](crate::raw::Operation::after) |
//! | make a raw window over memory of any kind | [`Flavor::Lend`](crate::raw::Flavor::Lend), which classifies its pointer |
//! | read or write device memory | [`DeviceSlice::from_raw_parts`] |

mod accumulate;
mod buffer;
mod region;
mod route;
mod stream;
mod window;

pub use buffer::{DeviceBuffer, DeviceSlice};
pub use region::DeviceRegion;
pub use route::{Route, Way};
pub use stream::{After, Started};
pub use window::DeviceWindow;

pub use crate::sys::gpu::{Backend, Device, MemoryInfo, MemoryKind, Stream, classify};
