//! The native module of the Python package `osc-rma`. `_native.pyi` has its types.
//!
//! No thread of the library's ever needs the interpreter, so any call may wait for one with the GIL
//! held, and the interpreter may end while they run.

#![cfg(feature = "module")]

mod agent;
mod buffer;
mod errors;
mod pieces;
mod region;
mod remote;
mod stream;
mod waiting;
mod world;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::agent::{Agent, Notification};
    #[pymodule_export]
    use crate::region::Region;
    #[pymodule_export]
    use crate::remote::{Remote, Transfer};
    #[pymodule_export]
    use crate::waiting::{Pending, Wakeups};
    #[pymodule_export]
    use crate::world::{Window, World};
}
