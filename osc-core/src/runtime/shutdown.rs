//! Finalizing, leaving without it, and what must be released on the way.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::sync::{Arc, Once, Weak};
use std::{mem, process, thread};

use parking_lot::Mutex;

use super::message::Token;
use super::{Cause, Runtime};
use crate::Result;

/// Something that peers can reach, which the runtime keeps until it is freed or the runtime ends.
pub(crate) trait Resource: Send + Sync {
    /// Refuses if the resource is in use, so that finalizing now would be a mistake.
    fn check_idle(&self) -> Result<()>;

    /// Completes this rank's operations.
    fn finish(&self) -> Result<()>;

    /// Stops all further use. The workers are gone.
    fn close(&self);
}

impl Runtime {
    pub fn keep(&self, token: Token, resource: Arc<dyn Resource>) {
        self.resources.lock().insert(token, resource);
    }

    pub fn release(&self, token: Token) {
        let _resource = self.resources.lock().remove(&token);
    }

    pub fn on_finalize(&self, cleanup: Box<dyn FnOnce() + Send>) {
        self.cleanups.lock().push(cleanup);
    }

    /// Shuts down, together with all other ranks, for which `barrier` waits. After a refusal the
    /// runtime works as before.
    pub fn finalize(&self, barrier: impl Fn() -> Result<()>) -> Result<()> {
        self.check()?;
        let resources = || self.resources.lock().values().cloned().collect::<Vec<_>>();
        let quiesce = || {
            resources().iter().try_for_each(|resource| resource.check_idle())?;
            resources().iter().try_for_each(|resource| resource.finish())?;
            barrier()
        };
        quiesce()?;
        self.run_cleanups();
        // The callbacks may have communicated.
        quiesce()?;
        // Only the bootstrap can say that every rank is past its last use of UCX.
        self.begin_closing();
        self.bootstrap.lock().all_gather(&[])?;
        self.decide_finalized();
        self.progress.join();
        if let Some(line) = self.stats_line() {
            let _ = io::stderr().write_all(line.as_bytes());
        }
        Ok(())
    }

    /// Shuts down alone, which ends the job, unless the runtime has ended already.
    pub fn leave(&self) {
        let panicking = thread::panicking();
        self.decide_to_leave(if panicking { Cause::Panicked } else { Cause::Left });
        self.progress.join();
        // Only now, when a collective in one of them fails instead of waiting for the others.
        if !panicking {
            self.run_cleanups();
        }
    }

    /// Runs the callbacks newest first, those that they register included.
    fn run_cleanups(&self) {
        let newest = || self.cleanups.lock().pop();
        while let Some(cleanup) = newest() {
            cleanup();
        }
    }

    pub(super) fn close_resources(&self, failed: bool) {
        let resources = mem::take(&mut *self.resources.lock());
        resources.values().for_each(|resource| resource.close());
        if failed {
            // A peer that has not heard yet may still have the kernel write to this memory.
            mem::forget(resources);
        }
    }

    /// Ends this runtime if the process exits first. A thread that is inside UCX then would crash
    /// in its destructors, and the other ranks should learn why this one is gone.
    pub(super) fn end_at_exit(self: &Arc<Self>) {
        /// Each with the process that started it, which a forked child is not.
        static STARTED: Mutex<Vec<(u32, Weak<Runtime>)>> = Mutex::new(Vec::new());
        static REGISTER: Once = Once::new();

        extern "C" fn end_all() {
            let started = mem::take(&mut *STARTED.lock());
            let ours = started.iter().filter(|(pid, _)| *pid == process::id());
            for runtime in ours.filter_map(|(_, runtime)| runtime.upgrade()) {
                runtime.decide_to_leave(Cause::Left);
                runtime.progress.join();
            }
        }

        // SAFETY: `end_all` takes no arguments and does not unwind.
        REGISTER.call_once(|| _ = unsafe { libc::atexit(end_all) });
        let mut started = STARTED.lock();
        started.retain(|(_, runtime)| runtime.strong_count() != 0);
        started.push((process::id(), Arc::downgrade(self)));
    }
}
