//! Loom's models of the locks, the barrier, the flush across threads, flag-then-data and the
//! wake-ups, which `ci/loom` runs.
//!
//! They drive the code that ships, through [`shim`](crate::shim). What it guards is kept in loom's
//! cells, so an access that the protocol fails to order is an error too.

mod barrier;
mod flag;
mod flush;
mod lock;
mod lock_free;
mod node_bias;
mod ring;
mod stripe;

use std::rc::Rc;
use std::time::Duration;

use loom::thread;

use crate::runtime::doorbell::Doorbell;

/// Runs `threads` on what `set_up` makes, in every order that preempts at most `preemptions`
/// times, and then `finish`.
fn explore<S: 'static>(preemptions: usize, set_up: fn() -> S, threads: &[fn(&S)], finish: fn(&S)) {
    let (mut model, threads) = (loom::model::Builder::new(), threads.to_vec());
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let state = Rc::new(set_up());
        let spawn = |&body: &fn(&S)| {
            let state = state.clone();
            thread::spawn(move || body(&state))
        };
        let others: Vec<_> = threads[1..].iter().map(spawn).collect();
        threads[0](&state);
        others.into_iter().for_each(|other| other.join().unwrap());
        finish(&state);
    });
}

/// A wait without its spinning, since two that spin never let loom finish. Loom reports a sleeper
/// that nobody wakes.
fn wait_for<T>(doorbell: &Doorbell, look: impl Fn() -> Option<T>) -> T {
    loop {
        if let Some(value) = look() {
            return value;
        }
        let sleeper = doorbell.add_sleeper();
        if let Some(value) = look() {
            return value;
        }
        while !sleeper.is_woken() {
            sleeper.sleep(Duration::MAX);
        }
    }
}
