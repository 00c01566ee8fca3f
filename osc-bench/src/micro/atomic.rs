//! Accumulates and fetching atomics under `lock_all`.

use anyhow::Result;
use osc_core::{Group, Op};

use super::{Ground, Lane, ORIGIN, Shape, TARGET, run_lanes};
use crate::case::{Case, Workload};
use crate::memory::Aligned;
use crate::outcome::Outcome;
use crate::stopwatch::{Laps, Timing};

/// acc-rate: every element ends as the number of rounds.
pub fn accumulate<G: Ground<f64>>(group: &Group, case: &Case) -> Result<Outcome> {
    let shape = Shape::new::<f64>(case);
    let arena = G::open(group, case)?;
    let laps = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let ones = Aligned::filled(1.0, shape.used())?;
        let chunks = ones.chunks_exact(shape.len);
        lane.time(move |_| {
            let mut offset = offset;
            for chunk in chunks.clone() {
                epoch.accumulate(Op::Sum, chunk, target, offset)?;
                offset += chunk.len();
            }
            Ok(epoch.flush(target)?)
        })
    })?;
    check_sums(group, case, arena, &laps)
}

pub fn check_sums(
    group: &Group,
    case: &Case,
    arena: impl Ground<f64>,
    laps: &[Laps],
) -> Result<Outcome> {
    let (shape, mut verified) = (Shape::new::<f64>(case), true);
    for (lane, rounds) in rounds_to_check(group, case, laps)?.into_iter().enumerate() {
        let sums = arena.to_vec(lane * shape.stride, shape.used())?;
        verified &= sums.iter().all(|&sum| sum == rounds as f64);
    }
    Ok(Outcome::new(Timing::new(laps, shape.batch), arena.close()?, verified).of_packed())
}

/// fadd-lat and cas-lat: each round fetches the number of rounds before it, and leaves one more.
pub fn count<G: Ground<i64>>(group: &Group, case: &Case) -> Result<Outcome> {
    let shape = Shape::new::<i64>(case);
    let arena = G::open(group, case)?;
    let lanes = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let mut right = true;
        let laps = if case.workload == Workload::FaddLat {
            lane.time(|before| {
                right &= epoch.fetch_op(Op::Sum, 1, target, offset)? == before as i64;
                Ok(epoch.flush(target)?)
            })?
        } else {
            lane.time(|before| {
                let before = before as i64;
                right &= epoch.compare_swap(before, before + 1, target, offset)? == before;
                Ok(epoch.flush(target)?)
            })?
        };
        Ok((laps, right))
    })?;

    let mut verified = lanes.iter().all(|&(_, right)| right);
    let laps: Vec<_> = lanes.into_iter().map(|(laps, _)| laps).collect();
    for (lane, rounds) in rounds_to_check(group, case, &laps)?.into_iter().enumerate() {
        verified &= arena.to_vec(lane * shape.stride, 1)? == [rounds as i64];
    }
    Ok(Outcome::new(Timing::new(&laps, 1), arena.close()?, verified).of_packed())
}

/// Tells the target how many rounds each lane did. The other ranks have none to check.
fn rounds_to_check(group: &Group, case: &Case, laps: &[Laps]) -> Result<Vec<u64>> {
    let mut rounds: Vec<_> = laps.iter().map(|laps| laps.rounds).collect();
    rounds.resize(case.threads, 0);
    group.broadcast(&mut rounds, ORIGIN)?;
    Ok(if group.rank() == TARGET { rounds } else { Vec::new() })
}
