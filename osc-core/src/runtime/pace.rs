//! When a waiting thread spins, when it yields, and when it sleeps.

use std::mem;
use std::time::{Duration, Instant};

/// With nothing happening, a wait spins until the first of these and yields until the second.
pub(super) const SPIN: Duration = Duration::from_micros(25);
pub(super) const YIELD: Duration = Duration::from_millis(1);
/// This many polls that find work between two steps make a backlog.
const BACKLOG: u32 = 4;
/// About how long a wait with a backlog holds on to a core that others want. They are likely to be
/// waiting for that very work, and would only hand the core on from one to the next.
const TURN: Duration = Duration::from_micros(50);

/// What to do before the next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Spin,
    Yield,
    Sleep,
}

/// The recent past of one wait.
pub(super) struct Pace {
    idle_since: Option<Instant>,
    /// The first step since the thread last gave its core away.
    turn_since: Option<Instant>,
    /// The polls that have found work since the last step.
    fruitful: u32,
    is_yielding: bool,
}

impl Pace {
    #[inline]
    pub fn new(is_crowded: bool) -> Self {
        Self { idle_since: None, turn_since: None, fruitful: 0, is_yielding: is_crowded }
    }

    /// Whether a step is due after every poll. Otherwise a few polls may share one.
    #[inline]
    pub fn is_yielding(&self) -> bool {
        self.is_yielding
    }

    /// A poll has found work.
    #[inline]
    pub fn note_work(&mut self) {
        (self.idle_since, self.is_yielding) = (None, false);
        self.fruitful += 1;
    }

    /// `is_crowded` says that threads outnumber cores.
    #[inline]
    pub fn step(&mut self, now: Instant, is_crowded: bool) -> Step {
        let idle = now - *self.idle_since.get_or_insert(now);
        let turn_since = *self.turn_since.get_or_insert(now);
        let holds_on = mem::take(&mut self.fruitful) >= BACKLOG && now - turn_since < TURN;
        if idle >= YIELD {
            *self = Self::new(false);
            Step::Sleep
        } else if idle >= SPIN || (is_crowded && !holds_on) {
            (self.turn_since, self.is_yielding) = (None, true);
            Step::Yield
        } else {
            Step::Spin
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Sleep, Spin, Yield};
    use super::*;

    /// The steps of a wait, each given by its time in µs and the polls that found work before it.
    fn steps<const N: usize>(is_crowded: bool, script: [(u64, u32); N]) -> [Step; N] {
        let (start, mut pace) = (Instant::now(), Pace::new(is_crowded));
        script.map(|(micros, fruitful)| {
            (0..fruitful).for_each(|_| pace.note_work());
            pace.step(start + Duration::from_micros(micros), is_crowded)
        })
    }

    #[test]
    fn an_idle_wait_spins_yields_sleeps_and_starts_over() {
        let script = [0, 24, 25, 999, 1000, 5000].map(|micros| (micros, 0));
        assert_eq!(steps(false, script), [Spin, Spin, Yield, Yield, Sleep, Spin]);
    }

    #[test]
    fn work_keeps_a_wait_with_a_core_of_its_own_spinning() {
        let script = [(0, 0), (30, 0), (990, 1), (2000, 1), (2030, 0)];
        assert_eq!(steps(false, script), [Spin, Yield, Spin, Spin, Yield]);
    }

    #[test]
    fn a_crowded_wait_gives_way_unless_it_has_a_backlog() {
        let script = [(0, 0), (1, 3), (2, 3), (3, 4), (4, 0)];
        assert_eq!(steps(true, script), [Yield, Yield, Yield, Spin, Yield]);
    }

    #[test]
    fn an_endless_backlog_is_served_in_turns() {
        let script = [0, 49, 50, 200, 249, 250].map(|micros| (micros, 8));
        assert_eq!(steps(true, script), [Spin, Spin, Yield, Spin, Spin, Yield]);
    }
}
