//! `Region`, and the agent's hold on the memory of those that are not revoked.

use std::collections::HashMap;
use std::sync::Arc;
use std::{mem, process};

use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;

use crate::agent::Agent;
use crate::buffer::Buffer;
use crate::errors::{exception, raise};

/// `None` once it is revoked. The region is dropped before its memory. Nobody asks for the GIL while
/// holding the lock.
struct Registered(RwLock<Option<(osc_core::Region, Buffer)>>, Owner);

/// The process that registered it. In a forked child the lock may be held for ever.
type Owner = u32;

impl Registered {
    fn revoke(&self, py: Python<'_>) {
        if self.1 != process::id() {
            return;
        }
        let _buffer = py.detach(|| {
            // Held until it is revoked, since another thread may be revoking it too.
            let mut registered = self.0.write();
            registered.take().map(|(_region, buffer)| buffer)
        });
    }
}

/// By their addresses.
#[derive(Default)]
pub struct Regions(Mutex<HashMap<usize, Arc<Registered>>>);

impl Regions {
    pub fn revoke_all(&self, py: Python<'_>) {
        let all = mem::take(&mut *self.0.lock());
        all.values().for_each(|region| region.revoke(py));
    }
}

/// Memory that others can reach by its token, and that this agent's own transfers use.
#[pyclass(frozen, module = "osc_rma")]
pub struct Region {
    registered: Arc<Registered>,
    agent: Py<Agent>,
    pub device: Option<osc_core::device::Device>,
    /// Its length in bytes.
    #[pyo3(get)]
    size: usize,
    /// Whether no transfer may write it.
    #[pyo3(get)]
    read_only: bool,
}

impl Region {
    pub fn new(agent: Py<Agent>, buffer: Buffer, read_only: bool) -> PyResult<Self> {
        let (size, device, is_writable) =
            (buffer.len, buffer.device, buffer.is_writable && !read_only);
        // SAFETY: the buffer keeps the memory, and outlives the region.
        let region = unsafe { agent.get().inner.register_raw(buffer.base(), size, is_writable) };
        let registered = Arc::new(Registered(
            RwLock::new(Some((region.map_err(raise)?, buffer))),
            process::id(),
        ));
        agent.get().regions.0.lock().insert(Arc::as_ptr(&registered).addr(), registered.clone());
        Ok(Self { registered, agent, device, size, read_only: !is_writable })
    }

    /// Runs `work` without the GIL.
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&osc_core::Region) -> osc_core::Result<R> + Send,
    ) -> PyResult<R> {
        let outcome =
            py.detach(|| self.registered.0.read().as_ref().map(|(region, _)| work(region)));
        outcome
            .ok_or_else(|| exception("TokenError", "the local region has been revoked"))?
            .map_err(raise)
    }
}

#[pymethods]
impl Region {
    /// What another agent opens. It holds the region's key, so keep it as a password.
    fn token(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.with(py, |region| Ok(region.token()))
    }

    /// Takes the memory back. On return no transfer reads or writes it again. It waits for no peer.
    fn revoke(&self, py: Python<'_>) {
        self.registered.revoke(py);
        self.agent.get().regions.0.lock().remove(&Arc::as_ptr(&self.registered).addr());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, pyo3::types::PyTuple>) {
        self.revoke(_exception.py());
    }
}
