//! The library's errors, as the exceptions of `osc_rma.errors`.

use std::fmt::Display;

use osc_core::{Error, ErrorKind};
use pyo3::prelude::*;

/// An exception of the class `name`. The calling thread need not have the GIL.
pub fn exception(name: &str, message: impl Display) -> PyErr {
    Python::attach(|py| {
        let made = py
            .import("osc_rma.errors")
            .and_then(|it| it.call_method1(name, (message.to_string(),)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn bad_argument(message: impl Display) -> PyErr {
    exception("ArgumentError", message)
}

pub fn raise(error: Error) -> PyErr {
    let name = match error.kind() {
        ErrorKind::Token => "TokenError",
        ErrorKind::ReadOnly => "ReadOnlyError",
        ErrorKind::Cancelled => "Cancelled",
        ErrorKind::PeerFailed | ErrorKind::Protocol => "PeerError",
        ErrorKind::Range | ErrorKind::Rank => "RangeError",
        ErrorKind::Argument | ErrorKind::Operation | ErrorKind::Setting => "ArgumentError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Resource => "ResourceError",
        ErrorKind::Finalized => "ClosedError",
        _ => "Error",
    };
    exception(name, error)
}
