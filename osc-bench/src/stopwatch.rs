//! The timing method, the same as that of the C programs in `peers/`.
//!
//! A workload repeats a *round*. After a warm-up come five trials, and the result is their median
//! of wall time over the operations of all threads. Rounds go in doubling groups, so that reading
//! the clock costs nothing.

use std::time::{Duration, Instant};

use anyhow::Result;
use osc_core::Group;
use parking_lot::Mutex;

use crate::case::Case;
use crate::team::Member;

const TRIALS: usize = 5;

/// A latency sample spans enough rounds to last this long: the clock cannot resolve less.
const SHORTEST_SAMPLE_NS: f64 = 250.0;
const MOST_SAMPLES: u64 = 20_000;

/// Who must do the same number of rounds.
#[derive(Clone, Copy)]
pub enum Pace<'a> {
    /// Nobody: each thread stops by its own clock.
    Free,
    /// All ranks and threads, whose rounds wait for each other. Rank 0 decides.
    Coupled(&'a Group),
    /// The same where a round may wait for nobody, so that the slowest must be waited for.
    Lockstep(&'a Group),
}

/// Times the threads of one rank through one case.
pub struct Stopwatch<'a> {
    pace: Pace<'a>,
    trial: Duration,
    samples_latency: bool,
    decision: Mutex<[u64; 2]>,
}

/// One thread's readings.
#[derive(Default)]
pub struct Laps {
    /// Every round done, timed or not.
    pub rounds: u64,
    trials: Vec<Trial>,
    /// Nanoseconds per round.
    samples: Vec<f64>,
    rounds_per_sample: u64,
}

#[derive(Clone, Copy)]
struct Trial {
    start: Instant,
    /// When this thread learned that all had finished.
    end: Instant,
    rounds: u64,
}

impl<'a> Stopwatch<'a> {
    pub fn new(case: &Case, pace: Pace<'a>) -> Self {
        Self {
            pace,
            trial: case.duration / (TRIALS as u32 + 1),
            samples_latency: !case.workload.is_rate(),
            decision: Mutex::default(),
        }
    }

    /// Repeats `round`, passing it the number of rounds before. The whole team calls this.
    pub fn time(&self, member: &Member, mut round: impl FnMut(u64) -> Result<()>) -> Result<Laps> {
        let mut laps = Laps::default();
        for _ in 0..=TRIALS {
            member.meet()?;
            let (start, before) = (Instant::now(), laps.rounds);
            let mut group = 1;
            while group != 0 {
                repeat(&mut round, &mut laps.rounds, group)?;
                [group, _] = self.decide(member, || match start.elapsed() {
                    spent if spent < self.trial / 16 => [2 * group, 0],
                    spent if spent < self.trial => [group, 0],
                    _ => [0, 0],
                })?;
            }
            member.meet()?;
            laps.trials.push(Trial { start, end: Instant::now(), rounds: laps.rounds - before });
        }
        laps.trials.remove(0);
        if self.samples_latency {
            self.sample(member, &mut round, &mut laps)?;
        }
        Ok(laps)
    }

    /// Times rounds singly, apart from the trials so that the clock does not slow those.
    fn sample(
        &self,
        member: &Member,
        round: &mut impl FnMut(u64) -> Result<()>,
        laps: &mut Laps,
    ) -> Result<()> {
        let Trial { start, end, rounds } = laps.trials[TRIALS - 1];
        let [group, samples] = self.decide(member, || {
            let group = (SHORTEST_SAMPLE_NS * rounds as f64 / nanos(end - start)).ceil() as u64;
            [group, rounds.div_ceil(group).min(MOST_SAMPLES)]
        })?;
        let clock = percentile(&sorted((0..101).map(|_| nanos(Instant::now().elapsed()))), 50);
        laps.rounds_per_sample = group;
        laps.samples.reserve(samples as usize);
        for _ in 0..samples {
            let start = Instant::now();
            repeat(round, &mut laps.rounds, group)?;
            laps.samples.push((nanos(start.elapsed()) - clock).max(0.0) / group as f64);
        }
        Ok(())
    }

    /// What `choose` says, on whichever thread sets the pace for this one.
    fn decide(&self, member: &Member, choose: impl FnOnce() -> [u64; 2]) -> Result<[u64; 2]> {
        let (Pace::Coupled(group) | Pace::Lockstep(group)) = self.pace else {
            return Ok(choose());
        };
        member.meet_for(|| {
            if matches!(self.pace, Pace::Lockstep(_)) {
                group.barrier()?;
            }
            let mut decision = choose();
            group.broadcast(&mut decision, 0)?;
            *self.decision.lock() = decision;
            Ok(())
        })?;
        Ok(*self.decision.lock())
    }
}

/// The timed loop. It is the only caller of `round`, which is therefore inlined here.
#[inline(never)]
fn repeat(round: &mut impl FnMut(u64) -> Result<()>, done: &mut u64, rounds: u64) -> Result<()> {
    for before in *done..*done + rounds {
        round(before)?;
    }
    *done += rounds;
    Ok(())
}

/// A case's times, in nanoseconds per operation.
#[derive(Default)]
pub struct Timing {
    pub median: f64,
    pub fastest: f64,
    pub slowest: f64,
    pub latency: Option<Latency>,
}

/// How long one thread waits for one operation.
#[derive(Clone, Copy)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    /// Above 1 where an operation is too short for the clock, and a sample is a mean.
    pub ops_per_sample: u64,
}

impl Timing {
    /// Combines the readings of a rank's threads: none, on a rank that only serves.
    pub fn new<'a>(threads: impl IntoIterator<Item = &'a Laps>, ops_per_round: usize) -> Self {
        let threads: Vec<_> = threads.into_iter().collect();
        let Some(first) = threads.first() else { return Self::default() };
        let ops = ops_per_round as f64;
        // With more threads than cores, any one thread may start long after the others.
        let trials = sorted((0..TRIALS).filter_map(|index| {
            let all = threads.iter().map(|laps| laps.trials[index]).reduce(|a, b| Trial {
                start: a.start.min(b.start),
                end: a.end.min(b.end),
                rounds: a.rounds + b.rounds,
            })?;
            Some(nanos(all.end - all.start) / (all.rounds as f64 * ops))
        }));
        let samples = sorted(threads.iter().flat_map(|laps| &laps.samples).map(|ns| ns / ops));
        Self {
            median: percentile(&trials, 50),
            fastest: percentile(&trials, 0),
            slowest: percentile(&trials, 100),
            latency: (!samples.is_empty()).then(|| Latency {
                p50: percentile(&samples, 50),
                p99: percentile(&samples, 99),
                ops_per_sample: first.rounds_per_sample * ops_per_round as u64,
            }),
        }
    }

    /// Millions of operations a second.
    pub fn mops(&self) -> f64 {
        1e3 / self.median
    }

    /// The range of the trials, as a percentage of their median.
    pub fn spread(&self) -> f64 {
        100.0 * (self.slowest - self.fastest) / self.median
    }
}

fn nanos(duration: Duration) -> f64 {
    duration.as_nanos() as f64
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// By nearest rank.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_runs_from_the_earliest_start_and_counts_all_threads_operations() {
        let zero = Instant::now();
        let at = |micros| zero + Duration::from_micros(micros);
        let laps = |start, rounds| Laps {
            trials: [9, 2, 4, 3, 5]
                .map(|end| Trial { start: at(start), end: at(end), rounds })
                .to_vec(),
            ..Laps::default()
        };
        let timing = Timing::new(&[laps(1, 10), laps(0, 40)], 2);
        assert_eq!([timing.fastest, timing.median, timing.slowest], [20.0, 40.0, 90.0]);
        assert_eq!([timing.spread(), timing.mops()], [175.0, 25.0]);
        assert!(timing.latency.is_none());
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let values = sorted((1..=200).rev().map(f64::from));
        assert_eq!([0, 50, 99, 100].map(|p| percentile(&values, p)), [1.0, 100.0, 198.0, 200.0]);
    }
}
