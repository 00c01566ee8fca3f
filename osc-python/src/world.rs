//! A job and its raw windows, which `osc_rma.world` gives their types.

use std::sync::Arc;
use std::time::{Duration, Instant};

use osc_core::raw::{self, Assertions, Flavor, Kernel, Operation, Scalar, Shape};
use osc_core::{Error, ErrorKind, LockKind};
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::errors::{bad_argument, exception, raise};
use crate::remote::op_named;

#[pyclass(frozen, module = "osc_rma._native")]
pub struct World {
    /// `None` once it has ended. Nobody asks for the GIL while holding the lock.
    inner: RwLock<Option<osc_core::World>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

#[pyclass(frozen, module = "osc_rma._native")]
pub struct Window(Arc<raw::Window>);

impl World {
    fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&osc_core::World) -> osc_core::Result<R> + Send,
    ) -> PyResult<R> {
        let ended = || Err(Error::new(ErrorKind::Finalized, "the World has ended"));
        py.detach(|| self.inner.read().as_ref().map_or_else(ended, work)).map_err(raise)
    }
}

#[pymethods]
impl World {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let world = py.detach(osc_core::World::init).map_err(raise)?;
        Ok(Self { rank: world.rank(), size: world.size(), inner: RwLock::new(Some(world)) })
    }

    /// It is tested rather than waited for, so that Ctrl-C is seen.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        const SPIN: Duration = Duration::from_millis(1);
        let (mut request, began) =
            (self.with(py, |world| world.request_barrier())?, Instant::now());
        while !py.detach(|| request.test()).map_err(raise)? {
            py.check_signals()?;
            py.detach(|| {
                if began.elapsed() < SPIN {
                    std::thread::yield_now()
                } else {
                    std::thread::sleep(SPIN / 4)
                }
            });
        }
        request.wait().map_err(|refused| raise(refused.into()))
    }

    fn allocate(&self, py: Python<'_>, bytes: usize, unit: usize) -> PyResult<Window> {
        // SAFETY: no memory is lent.
        self.with(py, |world| unsafe { world.window().raw(Flavor::Allocate(bytes), unit) })
            .map(Window)
    }

    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        let finalized = py.detach(|| {
            let mut inner = self.inner.write();
            let refused = inner.take()?.finalize().err()?;
            let (error, world) = refused.into_parts();
            *inner = Some(world);
            Some(error)
        });
        finalized.map_or(Ok(()), |error| Err(raise(error)))
    }

    fn abandon(&self, py: Python<'_>) {
        py.detach(|| drop(self.inner.write().take()));
    }
}

/// The type that NumPy calls `name`.
fn scalar_named(name: &str) -> PyResult<Scalar> {
    Ok(match name {
        "int8" => Scalar::I8,
        "uint8" => Scalar::U8,
        "int16" => Scalar::I16,
        "uint16" => Scalar::U16,
        "int32" => Scalar::I32,
        "uint32" => Scalar::U32,
        "int64" => Scalar::I64,
        "uint64" => Scalar::U64,
        "float32" => Scalar::F32,
        "float64" => Scalar::F64,
        "complex64" => Scalar::ComplexF32,
        "complex128" => Scalar::ComplexF64,
        _ => return Err(bad_argument(format_args!("{name} has no atomic operations"))),
    })
}

impl Window {
    fn call(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&raw::Window) -> osc_core::Result<()> + Send,
    ) -> PyResult<()> {
        py.detach(|| work(&self.0)).map_err(raise)
    }
}

#[pymethods]
impl Window {
    /// Of this rank's part, which is valid for as long as this object lives.
    fn address(&self) -> PyResult<usize> {
        Ok(self
            .0
            .memory(self.0.rank())
            .map_err(raise)?
            .map_or(0, |it| it.as_ptr().expose_provenance()))
    }

    /// A put of `source`, a get into `result`, or with an `op` and a type an accumulate that may fetch.
    fn execute(
        &self,
        py: Python<'_>,
        arrays: (Option<Bound<'_, PyAny>>, Option<Bound<'_, PyAny>>),
        op: Option<(String, String)>,
        place: (usize, usize),
    ) -> PyResult<()> {
        let (target, offset) = place;
        let [source, result] =
            [arrays.0, arrays.1].map(|it| it.as_ref().map(Buffer::on_host).transpose());
        let kernel = |(op, name): (String, String)| {
            Kernel::new(scalar_named(&name)?, op_named(&op)?).map_err(raise)
        };
        let (source, result, kernel) = (source?, result?, op.map(kernel).transpose()?);
        if result.as_ref().is_some_and(|it| !it.is_writable) {
            return Err(exception("ReadOnlyError", "the array for the result is read-only"));
        }
        self.call(py, |window| {
            let (operation, len) = match (&source, &result, kernel) {
                (Some(from), None, None) => (Operation::put(from.base()), from.len),
                (None, Some(into), None) => (Operation::get(into.base()), into.len),
                (Some(from), None, Some(kernel)) => {
                    (Operation::accumulate(kernel, from.base()), from.len)
                }
                (Some(from), Some(into), Some(kernel)) if from.len == into.len => {
                    (Operation::get_accumulate(kernel, from.base(), into.base()), from.len)
                }
                _ => return Err(Error::new(ErrorKind::Argument, "those arrays make no operation")),
            };
            // SAFETY: each buffer has `len` bytes, and the result is writable.
            unsafe { window.execute(operation, Shape::Contiguous(len), target, offset) }
        })
    }

    fn lock(&self, py: Python<'_>, target: Option<usize>, exclusive: bool) -> PyResult<()> {
        let kind = if exclusive { LockKind::Exclusive } else { LockKind::Shared };
        self.call(py, |it| target.map_or_else(|| it.lock_all(), |target| it.lock(target, kind)))
    }

    fn unlock(&self, py: Python<'_>, target: Option<usize>) -> PyResult<()> {
        self.call(py, |it| target.map_or_else(|| it.unlock_all(), |target| it.unlock(target)))
    }

    fn flush(&self, py: Python<'_>, target: Option<usize>) -> PyResult<()> {
        self.call(py, |it| target.map_or_else(|| it.flush_all(), |target| it.flush(target)))
    }

    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |it| it.fence(Assertions::empty()))
    }

    fn free(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, raw::Window::free)
    }
}
