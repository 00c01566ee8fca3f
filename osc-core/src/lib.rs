//! Multi-threaded one-sided communication over UCX.

#![deny(unsafe_code)]

#[expect(dead_code, unused_imports)]
mod bootstrap;
#[expect(dead_code)]
mod error;
#[cfg(fuzzing)]
pub mod fuzz;

pub use bootstrap::{Bootstrap, JobStatus, Spawner, is_launched};
pub use error::{Error, ErrorKind, Refused, Result};
