//! Whether threads outnumber cores just now, so that spinning only delays the awaited one.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use crate::sys::thread::context_switches;

/// A yield that takes this long may have let another thread run.
const SWITCH: Duration = Duration::from_micros(2);
/// The slow yields in a row after which the kernel is asked whether one really does.
const DOUBT: u32 = 16;

/// How many of the process's latest yields were slow, counting from 1 to [`DOUBT`] over and over.
/// Threads may lose each other's counts.
#[derive(Default)]
pub(super) struct Crowding(CachePadded<AtomicU32>);

impl Crowding {
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Calls `give_way` and notes whether another thread took the core meanwhile.
    ///
    /// The clock is the cheap way to tell. But where system calls are slow every yield looks like a
    /// switch, and by the clock alone all waits would begin with one for ever.
    pub fn observe(&self, give_way: impl FnOnce()) {
        let streak = self.0.load(Relaxed);
        let switches = (streak == DOUBT).then(context_switches);
        let before = Instant::now();
        give_way();
        if before.elapsed() > SWITCH && switches.is_none_or(|count| count != context_switches()) {
            self.0.store(streak % DOUBT + 1, Relaxed);
        } else if self.is_crowded() {
            self.0.store(0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn keep_the_core() {
        let began = Instant::now();
        while began.elapsed() <= 2 * SWITCH {}
    }

    #[test]
    fn losing_the_core_is_crowding() {
        let crowding = Crowding::default();
        for _ in 0..2 * DOUBT {
            crowding.observe(|| thread::sleep(Duration::from_millis(5)));
            assert!(crowding.is_crowded());
        }
    }

    #[test]
    fn slow_yields_alone_do_not_keep_it_up() {
        let crowding = Crowding::default();
        crowding.observe(keep_the_core);
        assert!(crowding.is_crowded());
        // Any one of these may really be preempted.
        let ended = (0..10_000).any(|_| {
            crowding.observe(keep_the_core);
            !crowding.is_crowded()
        });
        assert!(ended);
    }
}
