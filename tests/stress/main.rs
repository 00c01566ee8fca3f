//! Seeded random work from many threads and ranks, compared with a model.
//!
//! A failure prints its seed, which `OSC_TEST_SEED` replays. `OSC_TEST_SOAK` lengthens the tests.

mod flushes;
mod groups;
mod program;
mod steps;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use fastrand::Rng;
use osc_tests::{Job, seed, soak};

/// A job on every path and transport, with time for a soak.
fn job(ranks: usize) -> Job {
    Job::new(ranks).everywhere().time_limit(Duration::from_secs(120) * soak())
}

/// `count`, lengthened for a soak.
fn rounds(count: usize) -> usize {
    count * soak() as usize
}

/// Random numbers that depend only on the seed and `key`, so that any rank can replay another's.
fn rng(key: impl Hash) -> Rng {
    let mut hasher = DefaultHasher::new();
    (seed(), key).hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}

/// A length from 1 to `most`, in which every order of magnitude is about as likely.
fn length(rng: &mut Rng, most: usize) -> usize {
    let limit = most.min(2 << rng.u32(..=most.ilog2()));
    rng.usize(1..=limit)
}
