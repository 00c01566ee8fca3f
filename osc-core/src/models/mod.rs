//! Loom's models of the locks, the barrier and the flush across threads, which `ci/loom` runs.
//!
//! They drive the code that ships, through [`shim`](crate::shim). What it guards is kept in loom's
//! cells, so an access that the protocol fails to order is an error too.

mod barrier;
mod flush;
mod lock;
mod stripe;

use std::rc::Rc;

use loom::sync::{Condvar, Mutex};
use loom::thread;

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

/// Puts a waiter to sleep, since two that spin never let loom finish, and so that one who would
/// wait for ever is reported. The first look takes no lock, which would hide a missing ordering.
#[derive(Default)]
struct Bell(Mutex<()>, Condvar);

impl Bell {
    fn ring(&self) {
        drop(self.0.lock());
        self.1.notify_all();
    }

    fn wait_for<T>(&self, look: impl Fn() -> Option<T>) -> T {
        look().unwrap_or_else(|| {
            let mut asleep = self.0.lock().unwrap();
            loop {
                match look() {
                    Some(value) => return value,
                    None => asleep = self.1.wait(asleep).unwrap(),
                }
            }
        })
    }
}
