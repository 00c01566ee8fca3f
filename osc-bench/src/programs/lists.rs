//! Random increments and reads of a table spread over all ranks, after bale's histo and ig.

use anyhow::Result;
use osc_core::{Array, Distribution, Group, Op};

use super::{below, mix};
use crate::case::{Case, next_rank};
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

/// The indices of one thread in one round.
const BATCH: usize = 1 << 15;

#[inline]
fn indices(thread: usize, round: u64, len: usize) -> impl Iterator<Item = usize> {
    let first = ((thread as u64) << 44) + round * BATCH as u64;
    (first..first + BATCH as u64).map(move |serial| below(mix(serial + 1), len))
}

pub fn histogram(group: &Group, case: &Case) -> Result<Outcome> {
    let each = case.size / size_of::<u64>();
    let mut table = Array::from_fn(group, group.size() * each, Distribution::Block, |_| 0u64)?;
    let (stopwatch, len) = (Stopwatch::new(case, Pace::Lockstep(group)), table.shape());

    let epoch = table.lock_all()?;
    let laps = team::run(case.threads, |member| {
        let (thread, mut list) = (group.rank() * case.threads + member.index, Vec::new());
        stopwatch.time(member, |round| {
            list.clear();
            list.extend(indices(thread, round, len));
            table.scatter_accumulate(&epoch, Op::Sum, &[1], &list)?;
            Ok(epoch.flush_all()?)
        })
    })?;
    epoch.unlock()?;

    let (parts, first) = (table.read_only()?, group.rank() * each);
    let mut counts = parts.local().to_vec();
    parts.end()?;
    for thread in 0..group.size() * case.threads {
        for index in (0..laps[0].rounds).flat_map(|round| indices(thread, round, len)) {
            if let Some(count) = counts.get_mut(index.wrapping_sub(first)) {
                *count = count.wrapping_sub(1);
            }
        }
    }
    finish(table, Timing::new(&laps, group.size() * BATCH), counts.iter().all(|&count| count == 0))
}

pub fn index_gather(group: &Group, case: &Case) -> Result<Outcome> {
    let (len, value) = (group.size() * (case.size / size_of::<u64>()), |index| !(index as u64));
    let table = Array::from_fn(group, len, Distribution::Block, value)?;
    let stopwatch = Stopwatch::new(case, Pace::Lockstep(group));

    let epoch = table.lock_all()?;
    let threads = team::run(case.threads, |member| {
        let (thread, mut list) = (group.rank() * case.threads + member.index, Vec::new());
        let (mut found, mut wrong) = (vec![0; BATCH], 0);
        let laps = stopwatch.time(member, |round| {
            list.clear();
            list.extend(indices(thread, round, len));
            table.gather(&epoch, &mut found, &list)?;
            wrong = list
                .iter()
                .zip(&found)
                .fold(wrong, |wrong, (&index, it)| wrong | (it ^ value(index)));
            Ok(())
        })?;
        Ok((laps, wrong == 0))
    })?;
    epoch.unlock()?;
    let timing = Timing::new(threads.iter().map(|(laps, _)| laps), group.size() * BATCH);
    finish(table, timing, threads.iter().all(|&(_, right)| right))
}

fn finish(table: Array<u64>, timing: Timing, verified: bool) -> Result<Outcome> {
    let path = table.window().path(next_rank(table.window().group()))?.to_string();
    table.free()?;
    Ok(Outcome::new(timing, path, verified).of_packed())
}
