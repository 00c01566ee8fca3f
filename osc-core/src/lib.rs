//! Multi-threaded one-sided communication over UCX.

#![deny(unsafe_code)]

mod bootstrap;
mod error;

pub use bootstrap::Bootstrap;
pub use error::{Error, ErrorKind, Refused, Result};
