//! Finalizing, leaving without it, and what must be released on the way.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};
use std::{mem, process, thread};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::message::Token;
use super::{Cause, Runtime, exchange};
use crate::Result;

/// Something that peers can reach, which the runtime keeps until it is freed or the runtime ends.
pub(crate) trait Resource: Send + Sync {
    /// Refuses if the resource is in use, so that finalizing now would be a mistake.
    fn check_idle(&self) -> Result<()>;

    /// As [`check_idle`](Self::check_idle), and keeps it idle until [`unseal`](Self::unseal).
    /// Neither waits.
    fn seal(&self) -> Result<()>;

    fn unseal(&self);

    /// Completes this rank's operations.
    fn finish(&self) -> Result<()>;

    /// Stops all further use. The workers are gone.
    fn close(&self);
}

#[derive(Default)]
pub(super) struct Shutdown {
    resources: Mutex<Resources>,
    cleanups: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    /// Whether all ranks have met in finalize, which a rank that is refused later must not repeat.
    met: AtomicBool,
}

#[derive(Default)]
struct Resources {
    by_token: FxHashMap<Token, Arc<dyn Resource>>,
    sealed: bool,
}

impl Runtime {
    pub fn keep(&self, token: Token, resource: Arc<dyn Resource>) {
        let mut resources = self.shutdown.resources.lock();
        if resources.sealed {
            // It is new, and so idle.
            let _ = resource.seal();
        }
        resources.by_token.insert(token, resource);
    }

    pub fn release(&self, token: Token) {
        let _resource = self.shutdown.resources.lock().by_token.remove(&token);
    }

    pub fn on_finalize(&self, cleanup: Box<dyn FnOnce() + Send>) {
        self.shutdown.cleanups.lock().push(cleanup);
    }

    /// Shuts down, together with all other ranks, for which `barrier` waits. After a refusal the
    /// runtime works as before.
    pub fn finalize(&self, barrier: impl Fn() -> Result<()>) -> Result<()> {
        self.check()?;
        let resources =
            || Vec::from_iter(self.shutdown.resources.lock().by_token.values().cloned());
        let check_idle = || resources().iter().try_for_each(|resource| resource.check_idle());
        let quiesce = || {
            resources().iter().try_for_each(|resource| resource.finish())?;
            barrier()
        };
        check_idle()?;
        if !self.shutdown.met.load(Relaxed) {
            quiesce()?;
            self.shutdown.met.store(true, Relaxed);
        }
        self.run_cleanups();
        // The callbacks may have communicated. No thread may from here on: its target could be done
        // first, and free the memory that the kernel then copies to.
        // Unlike the seal's own check, this one first ends exposure epochs that were abandoned.
        check_idle()?;
        self.seal().and_then(|()| quiesce()).inspect_err(|_| self.unseal())?;
        // Only the bootstrap can say that every rank is past its last use of UCX.
        self.begin_closing();
        exchange::meet_at_end(&mut **self.bootstrap.lock(), self.job)?;
        self.decide_finalized();
        self.progress.join();
        if let Some(line) = self.stats_line() {
            let _ = io::stderr().write_all(line.as_bytes());
        }
        Ok(())
    }

    fn seal(&self) -> Result<()> {
        let mut resources = self.shutdown.resources.lock();
        resources.sealed = true;
        resources.by_token.values().try_for_each(|resource| resource.seal())
    }

    fn unseal(&self) {
        let mut resources = self.shutdown.resources.lock();
        resources.sealed = false;
        resources.by_token.values().for_each(|resource| resource.unseal());
    }

    /// Shuts down alone, which ends the job, unless the runtime has ended already.
    pub fn leave(&self) {
        if self.is_inherited() {
            return;
        }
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
        let newest = || self.shutdown.cleanups.lock().pop();
        while let Some(cleanup) = newest() {
            cleanup();
        }
    }

    pub(super) fn close_resources(&self, failed: bool) {
        let resources = mem::take(&mut self.shutdown.resources.lock().by_token);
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
