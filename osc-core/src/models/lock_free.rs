//! A word that is updated without a lock is not lost to a longer update.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::explore;
use crate::memory::lock_free::{Hazard, Mode};
use crate::shim::AtomicU32;

#[derive(Default)]
struct Part {
    mode: Mode,
    hazard: Hazard,
    word: AtomicU32,
    /// The updates that have been made.
    made: AtomicU32,
}

impl Part {
    fn add_without_a_lock(&self) {
        self.mode.begin_lock_free();
        if let Some(_entered) = self.mode.enter(&self.hazard) {
            self.word.fetch_add(1, Relaxed);
            self.made.fetch_add(1, Relaxed);
        }
    }

    fn add_by_plain_instructions(&self) {
        if self.mode.lock(|mode| (self.hazard.load(Acquire) == mode).then_some(0)).is_ok() {
            self.word.store(self.word.load(Relaxed) + 1, Relaxed);
            self.made.fetch_add(1, Relaxed);
        }
    }
}

#[test]
fn a_longer_update_waits_for_the_words_in_progress_and_keeps_later_ones_out() {
    let twice: fn(&Part) = |part| (0..2).for_each(|_| part.add_without_a_lock());
    explore(4, Part::default, &[twice, Part::add_by_plain_instructions], |part| {
        assert_eq!(part.word.load(Relaxed), part.made.load(Relaxed));
    });
}
