//! Collectives, one after another on the same buffers. Each is checked in full after the timing.

use anyhow::Result;
use osc_core::{Group, Op};

use crate::case::Case;
use crate::memory::Aligned;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

fn time(
    group: &Group,
    case: &Case,
    mut round: impl FnMut(u64) -> osc_core::Result<()>,
) -> Result<Timing> {
    let stopwatch = Stopwatch::new(case, Pace::Coupled(group));
    let laps = team::alone(|member| stopwatch.time(member, |before| Ok(round(before)?)))?;
    Ok(Timing::new([&laps], 1))
}

/// The bytes that one rank has for another.
fn block(from: usize, to: usize, len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(move |at| ((at + 7 * from + 13 * to) % 251) as u8)
}

pub fn all_reduce(group: &Group, case: &Case) -> Result<Outcome> {
    let (mut data, ranks) = (Aligned::filled(0.0, case.size / size_of::<f64>())?, group.size());
    let timing = time(group, case, |_| group.all_reduce(Op::Sum, &mut data))?;
    data.iter_mut().zip(group.rank()..).for_each(|(value, number)| *value = number as f64);
    group.all_reduce(Op::Sum, &mut data)?;
    let sums = (0..data.len()).map(|at| (at * ranks + ranks * (ranks - 1) / 2) as f64);
    Ok(Outcome::of_messages(timing, sums.eq(data.iter().copied())))
}

pub fn all_to_all(group: &Group, case: &Case) -> Result<Outcome> {
    let (rank, ranks, len) = (group.rank(), group.size(), case.size);
    let (mut data, mut into) = (Aligned::filled(0, ranks * len)?, Aligned::filled(0, ranks * len)?);
    data.iter_mut()
        .zip((0..ranks).flat_map(|to| block(rank, to, len)))
        .for_each(|(to, byte)| *to = byte);
    let timing = time(group, case, |_| group.all_to_all(&data, &mut into))?;
    let verified = (0..ranks).flat_map(|from| block(from, rank, len)).eq(into.iter().copied());
    Ok(Outcome::of_messages(timing, verified))
}

/// The root changes every time, or a root could run ahead of the others.
pub fn broadcast(group: &Group, case: &Case) -> Result<Outcome> {
    let mut data = Aligned::filled(0, case.size)?;
    data.iter_mut().zip(block(group.rank(), 0, case.size)).for_each(|(to, byte)| *to = byte);
    let timing =
        time(group, case, |before| group.broadcast(&mut data, before as usize % group.size()))?;
    Ok(Outcome::of_messages(timing, block(0, 0, case.size).eq(data.iter().copied())))
}
