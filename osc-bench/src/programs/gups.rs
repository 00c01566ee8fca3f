//! Random updates to a table spread over all ranks, after HPC Challenge's RandomAccess.

use anyhow::Result;
use osc_core::{Group, Op};

use super::{mix, place};
use crate::case::Case;
use crate::memory::Arena;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

/// The updates that a thread may have outstanding.
const BATCH: u64 = 1024;

/// The values that one thread of the job xors into the table in one round.
#[inline]
fn updates(thread: usize, round: u64) -> impl Iterator<Item = u64> {
    let first = ((thread as u64) << 44) + round * BATCH;
    (first..first + BATCH).map(|serial| mix(serial + 1))
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let (rank, ranks, len) = (group.rank(), group.size(), case.size / size_of::<u64>());
    let arena = Arena::<u64>::open(group, case.flavor, len)?;
    let stopwatch = Stopwatch::new(case, Pace::Lockstep(group));

    let guard = arena.window.lock_all()?;
    let (epoch, starts) = (&*guard, &arena.starts[..]);
    let laps = team::run(case.threads, |member| {
        let thread = rank * case.threads + member.index;
        stopwatch.time(member, move |round| {
            for value in updates(thread, round) {
                let (owner, index) = place(value, ranks, len);
                epoch.accumulate(Op::BitXor, &[value], owner, starts[owner] + index)?;
            }
            Ok(epoch.flush_all()?)
        })
    })?;
    guard.unlock()?;
    group.barrier()?;

    // Replaying the whole job's updates on a private copy undoes them: no loss is tolerated.
    let mut table = arena.to_vec(0, len)?;
    for thread in 0..ranks * case.threads {
        for value in (0..laps[0].rounds).flat_map(|round| updates(thread, round)) {
            let (owner, index) = place(value, ranks, len);
            table[index] ^= if owner == rank { value } else { 0 };
        }
    }
    let verified = table.iter().all(|&word| word == 0);
    let timing = Timing::new(&laps, ranks * BATCH as usize);
    Ok(Outcome::new(timing, arena.close()?, verified).of_packed())
}
