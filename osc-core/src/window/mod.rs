//! A window: making it, issuing operations on it, and freeing it.

pub(crate) mod coverage;
pub(crate) mod create;
mod dispatch;
mod exposure;
#[cfg(feature = "device")]
mod gpu;
pub(crate) mod issue;
pub(crate) mod list;
mod mapping;
pub(crate) mod operation;
mod pieces;
pub(crate) mod unfinished;

use std::sync::Arc;

use parking_lot::RwLock;

use self::exposure::Exposure;
use crate::Result;
use crate::collective::{Call, Kind};
use crate::error::{ensure, error};
use crate::memory::regions::{MemoryOwner, Regions};
use crate::protocol::gpu::is_on_device;
use crate::runtime::shutdown::Resource;
use crate::sync::epochs::Epochs;
use crate::sync::state::Access;

/// A handle to a window. The runtime keeps a clone until it is freed.
#[derive(Clone)]
pub(crate) struct Window {
    /// This rank as an origin, and as a target.
    pub epochs: Arc<Epochs>,
    exposure: Arc<Exposure>,
}

impl Window {
    pub fn free(&self) -> Result<()> {
        let Epochs { targets, team, number, .. } = &*self.epochs;
        let mut state = self.epochs.settled_state()?;
        state.check_may_end("free")?;
        if !state.strict {
            state.check_closed("free")?;
        }
        let before = self.epochs.begin_change(&mut state);
        drop(state);
        let describe = || format!("the free of window {number}");
        let agreed =
            self.finish().and_then(|()| team.barrier(&Call::new(Kind::Free, *number, &describe)));
        self.epochs.state()?.access = if agreed.is_ok() { Access::Freed } else { before };
        agreed?;
        targets.remove_channels();
        self.exposure.withdraw();
        team.runtime.shutdown.release(self.exposure.id);
        Ok(())
    }

    /// The owner of the program's own memory, once the window is freed.
    pub fn take_owner(&self) -> Option<MemoryOwner> {
        self.exposure.owner.lock().take()
    }

    /// The regions of a dynamic window, for `call`.
    pub fn regions(&self, call: &str) -> Result<&RwLock<Regions>> {
        let is_freed = self.epochs.state()?.access == Access::Freed;
        ensure!(!is_freed, Sync, "{call} is not allowed now: the window has been freed");
        self.epochs.applier.regions().ok_or_else(|| error!(Flavor, "{call} needs a dynamic window"))
    }

    /// Removes the region at byte `offset` of a dynamic window, and returns its owner.
    pub fn detach(&self, offset: usize) -> Result<Option<MemoryOwner>> {
        let owner = self.regions("detach")?.write().detach(offset)?;
        self.epochs.control().detached.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        Ok(owner)
    }

    /// [`regions`](Self::regions), for attaching `len` bytes at `memory`.
    pub fn regions_to_attach(&self, memory: *mut u8, len: usize) -> Result<&RwLock<Regions>> {
        let (regions, on_device) = (self.regions("attach")?, len != 0 && is_on_device(memory)?);
        ensure!(!on_device, Attach, "GPU memory cannot be attached: make a window over it");
        Ok(regions)
    }
}

impl Resource for Window {
    fn check_idle(&self) -> Result<()> {
        self.epochs.settled_state()?.check_idle()
    }

    fn seal(&self) -> Result<()> {
        let mut state = self.epochs.state_unchecked();
        state.check_idle()?;
        state.sealed = Some(self.epochs.begin_change(&mut state));
        Ok(())
    }

    fn unseal(&self) {
        let mut state = self.epochs.state_unchecked();
        state.access = state.sealed.take().unwrap_or(state.access);
    }

    fn finish(&self) -> Result<()> {
        let Epochs { targets, bias, .. } = &*self.epochs;
        targets.unmap_gpus();
        targets.complete_all()?;
        bias.as_ref().map_or(Ok(()), |bias| bias.finish(&targets.runtime))
    }

    fn close(&self) {
        self.epochs.targets.pools.staging.stop();
        self.epochs.close();
        self.exposure.withdraw();
    }
}
