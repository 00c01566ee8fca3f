//! The primitives of the modules that loom checks: loom's own under `--cfg osc_loom`.

#[cfg(not(osc_loom))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(not(osc_loom))]
pub(crate) use self::{BriefGuard as MutexGuard, BriefMutex as Mutex};

/// A mutex for the hot path, where it is almost never contended and nobody waits for a peer while
/// holding it. It unlocks with a plain store, which makes it half the price of one that parks.
pub(crate) type BriefMutex<T> = spin::mutex::SpinMutex<T, spin::Yield>;
pub(crate) type BriefGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

#[cfg(osc_loom)]
pub(crate) use loom::sync::{
    MutexGuard,
    atomic::{AtomicU32, AtomicU64, fence},
};

/// A full fence next to an atomic read-modify-write, which on x86-64 is one already.
#[inline(always)]
pub(crate) fn fence_after_update() {
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
    if cfg!(all(target_arch = "x86_64", not(osc_loom))) {
        compiler_fence(SeqCst)
    } else {
        fence(SeqCst)
    }
}

/// Loom's mutex with the methods of [`BriefMutex`].
#[cfg(osc_loom)]
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(osc_loom)]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}
