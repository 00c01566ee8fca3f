//! The memory of a Python object, by the buffer protocol or by DLPack.

use std::slice;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use crate::errors::bad_argument;

/// Contiguous host memory, which stays valid while this lives.
pub struct Buffer {
    address: usize,
    pub len: usize,
    pub is_writable: bool,
    _keeper: Box<dyn Send + Sync>,
}

/// DLPack's `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Its `DLManagedTensorVersioned`. The older form begins with the tensor.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    owner: [usize; 2],
    flags: u64,
    tensor: Tensor,
}

/// The device types that are the host's own memory: plain, and pinned for CUDA or ROCm.
const HOST: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

impl Buffer {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refuse = |why: &str| match object.get_type().name() {
            Ok(name) => bad_argument(format_args!("the {name} {why}")),
            Err(error) => error,
        };
        match PyUntypedBuffer::get(object) {
            Ok(view) => Self::of_view(view).map_err(refuse),
            Err(_) if object.hasattr("__dlpack__")? => {
                Self::of_capsule(export(object)?).map_err(refuse)
            }
            Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
                Err(refuse("has neither the buffer protocol nor DLPack"))
            }
            Err(error) => Err(error),
        }
    }

    pub fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    fn of_view(view: PyUntypedBuffer) -> Result<Self, &'static str> {
        // Between two colons is the name of a field.
        let mut codes = view.format().to_bytes().split(|&byte| byte == b':').step_by(2);
        if codes.any(|codes| codes.contains(&b'O')) {
            return Err("holds Python objects");
        }
        if !view.is_c_contiguous() {
            return Err(NOT_CONTIGUOUS);
        }
        let (address, len) = (view.buf_ptr().expose_provenance(), view.len_bytes());
        Ok(Self { address, len, is_writable: !view.readonly(), _keeper: Box::new(view) })
    }

    /// The capsule keeps its name, so it is the capsule's end that gives the tensor back.
    fn of_capsule(capsule: Bound<'_, PyCapsule>) -> Result<Self, &'static str> {
        // SAFETY: a capsule of either name holds that struct for as long as it lives. Only the version
        // is read of one that is newer.
        let (tensor, flags) = unsafe {
            match capsule.pointer_checked(Some(c"dltensor_versioned")) {
                Ok(pointer) if pointer.cast::<u32>().read() != 1 => {
                    return Err("has a newer DLPack");
                }
                Ok(pointer) => (
                    &pointer.cast::<Versioned>().as_ref().tensor,
                    pointer.cast::<Versioned>().as_ref().flags,
                ),
                Err(_) => {
                    let pointer = capsule.pointer_checked(Some(c"dltensor"));
                    (pointer.map_err(|_| "gave no DLPack tensor")?.cast::<Tensor>().as_ref(), 0)
                }
            }
        };
        if !HOST.contains(&tensor.device[0]) {
            return Err("is on a GPU, whose memory cannot be registered");
        }
        if flags & COPIED != 0 {
            return Err("gave a copy of its memory");
        }
        // SAFETY: each is null, or has an entry for each dimension.
        let [shape, strides] = [tensor.shape, tensor.strides].map(|list| unsafe {
            if list.is_null() {
                &[]
            } else {
                slice::from_raw_parts(list, tensor.dimensions as usize)
            }
        });
        let mut elements = 1;
        for (axis, &len) in shape.iter().enumerate().rev() {
            if len > 1
                && strides.get(axis).is_some_and(|&stride| stride != elements)
                && !shape.contains(&0)
            {
                return Err(NOT_CONTIGUOUS);
            }
            elements *= len;
        }
        let len = elements as usize * usize::from(tensor.bits) * usize::from(tensor.lanes) / 8;
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        Ok(Self {
            address,
            len,
            is_writable: flags & READ_ONLY == 0,
            _keeper: Box::new(capsule.unbind()),
        })
    }
}

const NOT_CONTIGUOUS: &str = "is not C-contiguous, and nothing is copied to make it so";

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let options = [("max_version", (1, 0))].into_py_dict(object.py())?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        // The standard's way to find an exporter from before version 1.
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method0("__dlpack__")
        }
        other => other,
    };
    Ok(capsule?.cast_into()?)
}
