//! `Remote` and `Transfer`.

use osc_core::device::Device;
use osc_core::{Number, Op};
use pyo3::prelude::*;

use crate::agent::Agent;
use crate::errors::{bad_argument, exception, raise};
use crate::region::Region;
use crate::waiting::{Pending, in_slices};
use crate::{pieces, stream};

/// A region of another agent's. Offsets and sizes count bytes, and each is an integer or an array.
#[pyclass(frozen, module = "osc_rma")]
pub struct Remote {
    pub inner: osc_core::Remote,
    pub agent: Py<Agent>,
}

/// A transfer that has been started. It goes on whether or not anybody waits for it, or awaits it.
#[pyclass(frozen, module = "osc_rma")]
pub struct Transfer {
    kind: Kind,
    /// That of its local region.
    device: Option<Device>,
    /// It would close if nothing referred to it.
    _agent: Py<Agent>,
}

#[derive(Clone)]
enum Kind {
    Copy(osc_core::Transfer),
    Word(osc_core::Transfer<i32>),
    DoubleWord(osc_core::Transfer<i64>),
}

/// Evaluates `$body` for whichever transfer it is. `$value` turns its output into an `Option<i64>`.
macro_rules! with_transfer {
    ($kind:expr, |$transfer:ident, $value:pat_param| $body:expr) => {
        match ($kind, |()| None::<i64>, |it: i32| Some(i64::from(it)), Some::<i64>) {
            (Kind::Copy($transfer), $value, _, _) => $body,
            (Kind::Word($transfer), _, $value, _) => $body,
            (Kind::DoubleWord($transfer), _, _, $value) => $body,
        }
    };
}

pub fn op_named(name: &str) -> PyResult<Op> {
    const OPS: [(&str, Op); 9] = [
        ("sum", Op::Sum),
        ("product", Op::Product),
        ("min", Op::Min),
        ("max", Op::Max),
        ("and", Op::BitAnd),
        ("or", Op::BitOr),
        ("xor", Op::BitXor),
        ("replace", Op::Replace),
        ("no_op", Op::NoOp),
    ];
    let unknown = || bad_argument(format_args!("{name:?} is not one of {:?}", OPS.map(|it| it.0)));
    OPS.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(unknown)
}

impl Remote {
    fn started(&self, py: Python<'_>, kind: Kind) -> Transfer {
        Transfer { kind, device: None, _agent: self.agent.clone_ref(py) }
    }

    /// Has `start` start a write or a read of `region`, after the work of `stream`.
    fn copy(
        &self,
        py: Python<'_>,
        region: &Region,
        stream: Option<&Bound<'_, PyAny>>,
        start: impl FnOnce(&osc_core::Remote, &osc_core::Region) -> osc_core::Result<osc_core::Transfer>
        + Send,
    ) -> PyResult<Transfer> {
        let after = stream
            .map(|it| stream::of(it, region.device))
            .transpose()?
            .map(|it| self.inner.after(it));
        let transfer = region.with(py, |it| start(after.as_ref().unwrap_or(&self.inner), it))?;
        Ok(Transfer { device: region.device, ..self.started(py, Kind::Copy(transfer)) })
    }

    /// `op` of the first value, or without one a compare-and-swap.
    fn update(
        &self,
        py: Python<'_>,
        op: Option<Op>,
        values: [i64; 2],
        offset: usize,
        size: usize,
    ) -> PyResult<Transfer> {
        fn start<T: Number>(
            remote: &osc_core::Remote,
            op: Option<Op>,
            [first, second]: [T; 2],
            offset: usize,
        ) -> osc_core::Result<osc_core::Transfer<T>> {
            op.map_or_else(
                || remote.compare_swap(first, second, offset),
                |op| remote.fetch_op(op, first, offset),
            )
        }
        let kind = match (size, values.map(i32::try_from)) {
            (8, _) => py.detach(|| start(&self.inner, op, values, offset)).map(Kind::DoubleWord),
            (4, [Ok(first), Ok(second)]) => {
                py.detach(|| start(&self.inner, op, [first, second], offset)).map(Kind::Word)
            }
            (4, _) => return Err(bad_argument("a value does not fit in a signed word of 4 bytes")),
            _ => return Err(bad_argument(format_args!("a word has 4 or 8 bytes, not {size}"))),
        };
        Ok(self.started(py, kind.map_err(raise)?))
    }
}

#[pymethods]
impl Remote {
    /// Its length in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    /// Whether it refuses writes and atomics.
    #[getter]
    fn read_only(&self) -> bool {
        self.inner.is_read_only()
    }

    /// The id of its agent.
    #[getter]
    fn owner(&self) -> u64 {
        self.inner.owner()
    }

    /// What its first transfer went by: "shm", or UCX's name for a network, such as "tcp".
    #[getter]
    fn transport(&self) -> Option<&str> {
        self.inner.transport()
    }

    /// The way that a transfer with `region` takes, which is "host", "ipc", "rdma" or "staged", and the reason.
    fn route(&self, py: Python<'_>, region: &Region) -> PyResult<(String, String)> {
        region.with(py, |it| self.inner.route(it)).map(|it| (it.way.to_string(), it.reason))
    }

    /// Starts a transfer of nothing, which succeeds if the region is still there.
    pub fn confirm(&self, py: Python<'_>) -> PyResult<Transfer> {
        Ok(self.started(py, Kind::Copy(py.detach(|| self.inner.confirm()).map_err(raise)?)))
    }

    /// Starts copying pieces of `region` into it. That is done when all the data is there, and then the
    /// owner is given `notify`, which has up to 4,096 bytes. It starts after the work that the GPU's stream
    /// `after` has now.
    #[pyo3(signature = (region, local_offsets, remote_offsets, sizes, *, notify=None, after=None))]
    fn write(
        &self,
        region: &Region,
        local_offsets: &Bound<'_, PyAny>,
        remote_offsets: &Bound<'_, PyAny>,
        sizes: &Bound<'_, PyAny>,
        notify: Option<&[u8]>,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let (py, pieces) = (sizes.py(), pieces::of([local_offsets, remote_offsets, sizes])?);
        self.copy(py, region, after, |remote, it| remote.write(it, pieces, notify))
    }

    /// The reverse of `write`. The owner is notified once its bytes have been read.
    #[pyo3(signature = (region, local_offsets, remote_offsets, sizes, *, notify=None, after=None))]
    fn read(
        &self,
        region: &Region,
        local_offsets: &Bound<'_, PyAny>,
        remote_offsets: &Bound<'_, PyAny>,
        sizes: &Bound<'_, PyAny>,
        notify: Option<&[u8]>,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let (py, pieces) = (sizes.py(), pieces::of([local_offsets, remote_offsets, sizes])?);
        self.copy(py, region, after, |remote, it| remote.read(it, pieces, notify))
    }

    /// Starts combining `value` into the aligned, signed word at `offset`. The transfer gives its old value.
    #[pyo3(signature = (op, value, offset, *, size=8))]
    fn fetch_op(
        &self,
        py: Python<'_>,
        op: &str,
        value: i64,
        offset: usize,
        size: usize,
    ) -> PyResult<Transfer> {
        self.update(py, Some(op_named(op)?), [value; 2], offset, size)
    }

    /// As `fetch_op`, but stores `new` if the word is `expected`.
    #[pyo3(signature = (expected, new, offset, *, size=8))]
    fn compare_swap(
        &self,
        py: Python<'_>,
        expected: i64,
        new: i64,
        offset: usize,
        size: usize,
    ) -> PyResult<Transfer> {
        self.update(py, None, [expected, new], offset, size)
    }
}

#[pymethods]
impl Transfer {
    /// Waits until it is done. If `timeout` seconds pass first it raises `Timeout`, and goes on.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<i64>> {
        let found = in_slices(py, timeout, |time| {
            with_transfer!(&self.kind, |it, value| Ok(it.wait_timeout(time)?.map(value)))
        });
        let seconds = timeout.unwrap_or_default();
        found?.ok_or_else(|| {
            exception("Timeout", format_args!("the transfer is not done after {seconds} s"))
        })
    }

    /// Makes what is added to a GPU's `stream` from now on follow it. This thread waits until
    /// the GPU has the last copy that uses the local region, which for a read is when it is done.
    fn hold(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, stream) = (stream.py(), stream::of(stream, self.device)?);
        let held = in_slices(py, None, |time| {
            with_transfer!(&self.kind, |it, _| Ok(stream.wait_for_timeout(it, time)?.then_some(())))
        });
        held.map(drop)
    }

    /// Whether `wait` would return, or raise, at once.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| with_transfer!(&self.kind, |it, _| it.is_over()))
    }

    /// Ends it, unless it is over, and says whether it did. Either way its local region is not touched
    /// again. What has been sent already may still take effect.
    fn cancel(&self, py: Python<'_>) -> bool {
        py.detach(|| with_transfer!(&self.kind, |it, _| it.cancel()))
    }

    fn __await__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (kind, agent) = (self.kind.clone(), self._agent.clone_ref(py));
        let future = async move {
            let _agent = agent;
            with_transfer!(kind, |it, value| it.await.map(value))
        };
        Pending::coroutine(py, future)?.call_method0("__await__")
    }
}
