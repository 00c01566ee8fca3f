//! A GPU's stream, as PyTorch, CuPy and others give one.

use std::ptr;

use osc_core::device::{Device, Stream};
use pyo3::prelude::*;

use crate::errors::bad_argument;

/// The stream that `object` stands for. It is valid while that lives.
///
/// It is of `device`, the GPU of the local region, unless it says otherwise.
pub fn of(object: &Bound<'_, PyAny>, device: Option<Device>) -> PyResult<Stream> {
    let device = device.ok_or_else(|| bad_argument("a stream needs a local region on a GPU"))?;
    let attribute = |name: &str| object.getattr_opt(name);
    // An integer is not taken: nothing would keep its stream alive.
    let handle = match (attribute("__cuda_stream__")?, attribute("cuda_stream")?, attribute("ptr")?)
    {
        (Some(protocol), ..) => protocol.call0()?.get_item(1)?,
        (_, Some(handle), _) | (.., Some(handle)) => handle,
        _ => {
            return Err(bad_argument(
                "a stream needs __cuda_stream__, or to be PyTorch's or CuPy's",
            ));
        }
    };
    let named = attribute("device_index")?.or(attribute("device_id")?);
    let device = match named.and_then(|it| it.extract().ok()) {
        Some(ordinal) => Device::new(device.backend(), ordinal).map_err(crate::errors::raise)?,
        None => device,
    };
    // SAFETY: the object has said that it is a stream, and the caller keeps it during the call.
    Ok(unsafe { Stream::from_raw(device, ptr::with_exposed_provenance_mut(handle.extract()?)) })
}
