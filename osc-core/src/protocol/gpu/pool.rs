//! The streams, events and staging buffers of a runtime, which its clean-up callback releases.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::slot::Slot;
use crate::Result;
use crate::protocol::pools::Pools;
use crate::runtime::Runtime;
use crate::sys::gpu::Device;
use crate::sys::gpu::handles::Stream;

/// The chunks that one transfer, or one window's owner, has under way.
pub(super) const DEPTH: usize = 4;

/// A stream and a ring of slots on it, for one user at a time.
pub(super) struct Lane {
    slots: Vec<Slot>,
    pub stream: Arc<Stream>,
}

impl Lane {
    fn new(runtime: &Arc<Runtime>, device: Device) -> Result<Self> {
        let stream = Arc::new(Stream::new(device)?);
        let slots =
            (0..DEPTH).map(|_| Slot::new(runtime, stream.clone())).collect::<Result<_>>()?;
        Ok(Self { slots, stream })
    }

    /// The slot of the chunk with this number.
    pub fn slot(&mut self, number: usize) -> &mut Slot {
        &mut self.slots[number % DEPTH]
    }

    /// Waits for every slot, whatever fails.
    pub fn drain(&mut self) -> Result<()> {
        self.slots.iter_mut().map(Slot::wait).fold(Ok(()), Result::and)
    }
}

/// The lanes that nobody uses, or `None` once the clean-up callback has run.
type Idle = Arc<Mutex<Option<Vec<Lane>>>>;

#[derive(Default)]
pub(crate) struct Staging(OnceLock<Idle>);

/// A lane that goes back to its pool when dropped, once its copies have completed.
///
/// One that is out during the clean-up, or is taken by a later callback, is released instead, which
/// is still before finalize returns.
pub(super) struct Lease {
    lane: Option<Lane>,
    pool: Idle,
}

impl Lease {
    pub fn take(pools: &Pools, device: Device) -> Result<Self> {
        let runtime = &pools.runtime;
        let pool = pools.staging.0.get_or_init(|| {
            let pool = Arc::new(Mutex::new(Some(Vec::new())));
            let released = pool.clone();
            runtime.shutdown.on_finalize(Box::new(move || drop(released.lock().take())));
            pool
        });
        let idle = pool.lock().as_mut().and_then(|lanes: &mut Vec<Lane>| {
            let index = lanes.iter().rposition(|lane| lane.stream.device() == device)?;
            Some(lanes.swap_remove(index))
        });
        Ok(Self {
            lane: Some(idle.map_or_else(|| Lane::new(runtime, device), Ok)?),
            pool: pool.clone(),
        })
    }
}

impl Deref for Lease {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        self.lane.as_ref().expect("a lease has its lane until it is dropped")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Lane {
        self.lane.as_mut().expect("a lease has its lane until it is dropped")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.drain().is_ok()
            && let Some(lanes) = self.pool.lock().as_mut()
        {
            lanes.extend(self.lane.take());
        }
    }
}
