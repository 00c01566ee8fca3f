//! `Agent` and `Notification`.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::buffer::Buffer;
use crate::errors::{bad_argument, raise};
use crate::region::{Region, Regions};
use crate::remote::Remote;
use crate::waiting::{Pending, duration, in_slices};

/// Moves arrays between processes that start and end on their own.
///
/// With `network` it can reach other nodes, and listens on a port. `peer_timeout` is how many seconds
/// a peer may be silent before its transfers fail. Each overrides its `OSC_*` variable.
#[pyclass(frozen, module = "osc_rma")]
pub struct Agent {
    pub inner: Arc<osc_core::Agent>,
    pub regions: Regions,
}

/// What a transfer tells the region's owner once all its data has moved.
#[pyclass(frozen, get_all, module = "osc_rma")]
pub struct Notification {
    /// The id that its agent gave.
    sender: u64,
    /// The bytes that it was given.
    payload: Vec<u8>,
}

impl From<osc_core::Notification> for Notification {
    fn from(it: osc_core::Notification) -> Self {
        Self { sender: it.sender, payload: it.payload }
    }
}

#[pymethods]
impl Notification {
    fn __repr__(&self) -> String {
        format!(
            "Notification(sender={:#x}, payload=b\"{}\")",
            self.sender,
            self.payload.escape_ascii()
        )
    }
}

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (*, network=None, peer_timeout=None))]
    fn new(py: Python<'_>, network: Option<bool>, peer_timeout: Option<f64>) -> PyResult<Self> {
        let mut builder = osc_core::Agent::builder();
        if let Some(network) = network {
            builder = builder.network(network);
        }
        if peer_timeout == Some(0.0) {
            return Err(bad_argument("peer_timeout must be above zero"));
        }
        if peer_timeout.is_some() {
            builder = builder.peer_timeout(duration(peer_timeout)?);
        }
        let inner = py.detach(|| builder.start()).map_err(raise)?;
        Ok(Self { inner: Arc::new(inner), regions: Regions::default() })
    }

    /// A random number, by which its notifications and others' errors name it.
    #[getter]
    fn id(&self) -> u64 {
        self.inner.id()
    }

    /// Makes a region of a contiguous array, tensor or buffer, without copying it. The agent keeps
    /// that alive until the region is revoked. One that cannot be written is read-only in any case.
    #[pyo3(signature = (array, *, read_only=false))]
    fn register(
        this: Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        read_only: bool,
    ) -> PyResult<Region> {
        Region::new(this.unbind(), Buffer::of(array)?, read_only)
    }

    /// Opens the region of a token, once its owner has confirmed that it is there. Without `confirm`
    /// it does not wait, and if the token is stale it is the transfers that fail.
    #[pyo3(signature = (token, *, timeout=None, confirm=true))]
    fn open(
        this: Bound<'_, Self>,
        token: Vec<u8>,
        timeout: Option<f64>,
        confirm: bool,
    ) -> PyResult<Remote> {
        let (py, inner) = (this.py(), this.get().inner.open_unconfirmed(&token).map_err(raise)?);
        let remote = Remote { inner, agent: this.unbind() };
        if confirm {
            remote.confirm(py)?.wait(py, timeout)?;
        }
        Ok(remote)
    }

    /// Takes the notifications that have come, oldest first. If there are none it waits for one, for
    /// up to `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn notifications(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Notification>> {
        /// Peers may keep adding to them.
        const MOST: usize = 1 << 16;
        let first = in_slices(py, timeout, |time| self.inner.notification(Some(time)))?;
        let others = iter::from_fn(|| self.inner.notification(Some(Duration::ZERO)).ok().flatten());
        Ok(py.detach(|| {
            first.into_iter().chain(others).take(MOST).map(Notification::from).collect()
        }))
    }

    /// A coroutine that takes the oldest notification. Cancelling it takes none.
    fn next_notification<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let agent = self.inner.clone();
        Pending::coroutine(
            py,
            async move { agent.notification_async().await.map(Notification::from) },
        )
    }

    /// Ends it: its regions are revoked, and its unfinished transfers fail.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.inner.close());
        self.regions.revoke_all(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }
}
