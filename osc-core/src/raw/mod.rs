//! Windows of bytes and pointers, with explicit calls to open and close epochs: what a binding to
//! another language, such as MPI's, is built on. Rust programs want [`Window`](crate::Window).
//!
//! A raw window comes from [`WindowBuilder::raw`](crate::WindowBuilder::raw). It makes every check
//! that the typed one does, at run time, and any thread may call any method. An operation must not
//! race with the end of its own epoch.

#![allow(unsafe_code)]

mod abandon;
mod active;
pub(crate) mod create;
mod dispatch;
mod flush;
mod gate;
pub(crate) mod layout;
mod lock_all;
mod notify;
mod operation;
#[cfg(feature = "device")]
mod parts;
mod passive;
mod pieces;
mod request;
mod sole;
pub(crate) mod target;
mod turn;
mod window;

pub use active::Assertions;
pub use create::Flavor;
pub(crate) use dispatch::{Completion, Tracker};
pub(crate) use gate::Need;
pub(crate) use notify::check_counter;
pub use operation::{Layouts, Operation, Shape};
pub(crate) use passive::How;
pub use request::Request;
pub use window::Window;

pub use crate::memory::kernel::{Apply, Kernel, Scalar};
