//! Waiting without the GIL: in slices, so that Ctrl-C is seen, or as a task of asyncio's.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::{bad_argument, exception, raise};

const SLICE: Duration = Duration::from_millis(50);

/// A time-out in seconds. One that is too long for the clock is none.
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(bad_argument(format_args!("a time-out cannot be {seconds}")))
        }
        _ => Ok(seconds.and_then(|it| Duration::try_from_secs_f64(it).ok())),
    }
}

/// Has `wait` wait for a short time, until it finds something or `timeout` has passed.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    mut wait: impl FnMut(Duration) -> osc_core::Result<Option<T>> + Send,
) -> PyResult<Option<T>> {
    let deadline = duration(timeout)?.and_then(|it| Instant::now().checked_add(it));
    loop {
        let left =
            deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        let found = py.detach(|| wait(left.min(SLICE))).map_err(raise)?;
        if found.is_some() || left <= SLICE {
            return Ok(found);
        }
        py.check_signals()?;
    }
}

/// The keys of one event loop's tasks that have been woken, and a descriptor that is readable then.
#[pyclass(frozen, module = "osc_rma._native")]
pub struct Wakeups(Arc<Woken>);

struct Woken {
    keys: Mutex<Vec<u64>>,
    event: OwnedFd,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|why| {
            exception("ResourceError", format_args!("cannot make an event descriptor: {why}"))
        })?;
        Ok(Self(Arc::new(Woken { keys: Mutex::default(), event })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        mem::take(&mut self.0.keys.lock())
    }
}

struct Task(Arc<Woken>, u64);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.keys.lock().push(self.1);
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }
}

type Output = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// A future of the library's, which `osc_rma._asyncio` runs.
#[pyclass(frozen, module = "osc_rma._native")]
pub struct Pending(Mutex<Option<Pin<Box<dyn Future<Output = Output> + Send>>>>);

impl Pending {
    /// A coroutine that gives what `future` does.
    pub fn coroutine<'py, T: for<'any> IntoPyObject<'any> + Send + 'static>(
        py: Python<'py>,
        future: impl Future<Output = osc_core::Result<T>> + Send + 'static,
    ) -> PyResult<Bound<'py, PyAny>> {
        let converted = async move {
            let outcome = future.await;
            Box::new(move |py: Python<'_>| outcome.map_err(raise)?.into_py_any(py)) as Output
        };
        py.import("osc_rma._asyncio")?
            .call_method1("run", (Self(Mutex::new(Some(Box::pin(converted)))),))
    }
}

#[pymethods]
impl Pending {
    /// Its output, in a tuple, or else `None` and a promise to wake `key`.
    fn poll(&self, py: Python<'_>, wakeups: &Wakeups, key: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(Task(wakeups.0.clone(), key)));
        let mut future =
            self.0.lock().take().ok_or_else(|| bad_argument("it has given its output"))?;
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Ok(Some((output(py)?,))),
            Poll::Pending => {
                *self.0.lock() = Some(future);
                Ok(None)
            }
        }
    }
}
