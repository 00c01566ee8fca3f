//! Threads that work in step, and that all stop when one fails.

use std::thread;

use anyhow::{Context, Result, anyhow};
use parking_lot::{Condvar, Mutex};

/// One thread of a team. The first is the thread that called [`run`].
pub struct Member<'a> {
    pub index: usize,
    gate: &'a Gate,
}

/// A barrier that can be broken, so that a failed thread leaves nobody waiting.
#[derive(Default)]
struct Gate {
    threads: usize,
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Default)]
struct State {
    waiting: usize,
    generation: u64,
    /// The first failure, which is the cause of any others.
    failure: Option<anyhow::Error>,
}

impl Gate {
    fn fail(&self, error: anyhow::Error) {
        self.state.lock().failure.get_or_insert(error);
        self.opened.notify_all();
    }
}

impl Member<'_> {
    pub fn is_first(&self) -> bool {
        self.index == 0
    }

    /// Waits for the whole team.
    pub fn meet(&self) -> Result<()> {
        let gate = self.gate;
        if gate.threads == 1 {
            return Ok(());
        }
        let mut state = gate.state.lock();
        let generation = state.generation;
        state.waiting += 1;
        if state.waiting == gate.threads {
            state.waiting = 0;
            state.generation += 1;
            gate.opened.notify_all();
        }
        while state.generation == generation {
            anyhow::ensure!(state.failure.is_none(), "another thread failed");
            gate.opened.wait(&mut state);
        }
        Ok(())
    }

    /// Has the first thread do `task` while the whole team waits.
    pub fn meet_for(&self, task: impl FnOnce() -> Result<()>) -> Result<()> {
        self.meet()?;
        if self.is_first() {
            task()?;
        }
        self.meet()
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.gate.fail(anyhow!("thread {} panicked", self.index));
        }
    }
}

/// Runs `work` on `threads` threads, this one included, and returns their results in order.
pub fn run<R: Send>(threads: usize, work: impl Fn(&Member) -> Result<R> + Sync) -> Result<Vec<R>> {
    let gate = Gate { threads, ..Gate::default() };
    let member = |index| work(&Member { index, gate: &gate }).map_err(|e| gate.fail(e)).ok();
    let results = thread::scope(|scope| {
        let spawn = |index| {
            let thread = thread::Builder::new().spawn_scoped(scope, move || member(index));
            thread.context("cannot start a thread").map_err(|error| gate.fail(error)).ok()
        };
        let others: Vec<_> = (1..threads).map_while(spawn).collect();
        let first = member(0);
        first.into_iter().chain(others.into_iter().filter_map(|t| t.join().ok()?)).collect()
    });
    gate.state.into_inner().failure.map_or(Ok(results), Err)
}

/// Runs `work` as a team of one, which unlike [`run`] may borrow what threads cannot share.
pub fn alone<R>(work: impl FnOnce(&Member) -> Result<R>) -> Result<R> {
    work(&Member { index: 0, gate: &Gate { threads: 1, ..Gate::default() } })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    #[test]
    fn nobody_leaves_a_meeting_before_everybody_arrives() {
        let arrived = AtomicUsize::new(0);
        let seen = super::run(4, |member| {
            arrived.fetch_add(1, Relaxed);
            member.meet()?;
            Ok((member.index, arrived.load(Relaxed)))
        });
        assert_eq!(seen.unwrap(), [(0, 4), (1, 4), (2, 4), (3, 4)]);
    }

    #[test]
    fn a_failure_releases_the_others_and_is_the_one_reported() {
        let result = super::run(4, |member| {
            anyhow::ensure!(member.index != 2, "the cause");
            member.meet()
        });
        assert_eq!(result.unwrap_err().to_string(), "the cause");
    }
}
