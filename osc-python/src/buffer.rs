//! The memory of a Python object, by the buffer protocol or by DLPack.

use std::slice;

use osc_core::device::{Backend, Device, Stream, classify};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use crate::errors::{bad_argument, raise};

/// Contiguous memory, which stays valid while this lives.
pub struct Buffer {
    address: usize,
    pub len: usize,
    pub is_writable: bool,
    /// `None` on the host.
    pub device: Option<Device>,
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
/// Those of CUDA, its managed memory and ROCm, each with DLPack's number for its default stream.
const GPUS: [(i32, Backend, i32); 3] =
    [(2, Backend::Cuda, 1), (13, Backend::Cuda, 1), (10, Backend::Rocm, 0)];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

impl Buffer {
    pub fn on_host(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let this = Self::of(object)?;
        this.device.map_or(Ok(this), |it| {
            Err(bad_argument(format_args!(
                "a window's operations take host memory, and this is on {it}"
            )))
        })
    }

    /// On a GPU, the work that its library had queued for it is over on return.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refuse = |why: &str| match object.get_type().name() {
            Ok(name) => bad_argument(format_args!("the {name} {why}")),
            Err(error) => error,
        };
        match PyUntypedBuffer::get(object) {
            Ok(view) => Self::of_view(view).map_err(refuse),
            Err(_) if object.hasattr("__dlpack__")? => {
                let place =
                    object.getattr_opt("__dlpack_device__")?.map(|it| it.call0()?.extract());
                let (device_type, ordinal): (i32, usize) =
                    place.transpose()?.unwrap_or((HOST[0], 0));
                let Some((_, backend, stream)) = GPUS.into_iter().find(|it| it.0 == device_type)
                else {
                    return Self::of_capsule(export(object, None)?, &HOST).map_err(refuse);
                };
                // DLPack's rule: the exporter makes the stream that it is told of wait for its own.
                let device = Device::new(backend, ordinal).map_err(raise)?;
                let this = Self::of_capsule(export(object, Some(stream))?, &[device_type])
                    .map_err(refuse)?;
                object.py().detach(|| Stream::default_of(device).synchronize()).map_err(raise)?;
                match classify(this.base()).map_err(raise)?.device() {
                    None if this.len != 0 => {
                        Err(refuse("is not in the memory of the GPU that it names"))
                    }
                    found => Ok(Self { device: found.or(Some(device)), ..this }),
                }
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
        Ok(Self {
            address,
            len,
            is_writable: !view.readonly(),
            device: None,
            _keeper: Box::new(view),
        })
    }

    /// The capsule keeps its name, so it is the capsule's end that gives the tensor back.
    fn of_capsule(
        capsule: Bound<'_, PyCapsule>,
        device_types: &[i32],
    ) -> Result<Self, &'static str> {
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
        if !device_types.contains(&tensor.device[0]) {
            return Err("is on a device that is not the host, nor a GPU of CUDA or ROCm");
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
            device: None,
            _keeper: Box::new(capsule.unbind()),
        })
    }
}

const NOT_CONTIGUOUS: &str = "is not C-contiguous, and nothing is copied to make it so";

fn export<'py>(object: &Bound<'py, PyAny>, stream: Option<i32>) -> PyResult<Bound<'py, PyCapsule>> {
    let older = stream.map(|it| ("stream", it)).into_py_dict(object.py())?;
    let options = older.copy()?;
    options.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        // The standard's way to find an exporter from before version 1.
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method("__dlpack__", (), Some(&older))
        }
        other => other,
    };
    Ok(capsule?.cast_into()?)
}
