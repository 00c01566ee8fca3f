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

/// Sleeping on a word, which may be in memory that processes share.
#[cfg(not(osc_loom))]
pub(crate) mod futex {
    use std::time::Duration;

    use rustix::thread::futex::{self, Flags};

    use super::AtomicU32;

    pub fn wait(word: &AtomicU32, expected: u32, time: Duration) {
        let _ = futex::wait(word, Flags::empty(), expected, time.try_into().ok().as_ref());
    }

    pub fn wake_all(word: &AtomicU32) {
        let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}

/// Its sleeps have no time limit, so that a lost wake-up is a deadlock.
#[cfg(osc_loom)]
pub(crate) mod futex {
    use std::sync::atomic::Ordering::Relaxed;

    use loom::sync::{Condvar, Mutex};

    use super::AtomicU32;

    loom::lazy_static!(static ref QUEUE: (Mutex<()>, Condvar) = Default::default(););

    pub fn wait(word: &AtomicU32, expected: u32, _: std::time::Duration) {
        let queue = QUEUE.0.lock().unwrap();
        if word.load(Relaxed) == expected {
            drop(QUEUE.1.wait(queue));
        }
    }

    pub fn wake_all(_: &AtomicU32) {
        drop(QUEUE.0.lock());
        QUEUE.1.notify_all();
    }
}
