//! One put inside each way to synchronise, on one thread.

use std::hint::black_box;

use anyhow::Result;
use osc_core::{Group, LockKind};

use super::{COUNTER, ORIGIN, Shape, TARGET, fill_with_pattern, has_pattern};
use crate::case::{Case, Flavor};
use crate::memory::{Aligned, Arena, zeroed};
use crate::outcome::Outcome;
use crate::stopwatch::{Laps, Pace, Stopwatch, Timing};
use crate::team;

/// lock-put.
pub fn lock_put(group: &Group, case: &Case) -> Result<Outcome> {
    let arena = open(group, case)?;
    let (target, offset) = (black_box(TARGET), arena.starts[TARGET]);
    let mut laps = None;
    if group.rank() == ORIGIN {
        laps = Some(time_puts(case, Pace::Free, |source| {
            let epoch = arena.window.lock(target, LockKind::Exclusive)?;
            epoch.put(source, target, offset)?;
            Ok(epoch.unlock()?)
        })?);
    }
    check_and_close(group, case, arena, Timing::new(&laps, 1))
}

/// fence.
pub fn fence(group: &Group, case: &Case) -> Result<Outcome> {
    let arena = open(group, case)?;
    let (rank, target, offset) = (group.rank(), black_box(TARGET), arena.starts[TARGET]);
    let mut epoch = arena.window.fence()?;
    let laps = time_puts(case, Pace::Coupled(group), |source| {
        if rank == ORIGIN {
            epoch.put(source, target, offset)?;
        }
        Ok(epoch.next_phase()?)
    })?;
    epoch.end()?;
    check_and_close(group, case, arena, Timing::new([&laps], 1))
}

/// pscw.
pub fn pscw(group: &Group, case: &Case) -> Result<Outcome> {
    let arena = open(group, case)?;
    let (rank, offset) = (group.rank(), arena.starts[TARGET]);
    let (origins, targets) = black_box(([ORIGIN], [TARGET]));
    let laps = time_puts(case, Pace::Coupled(group), |source| {
        if rank == ORIGIN {
            let epoch = arena.window.start(&targets)?;
            epoch.put(source, targets[0], offset)?;
            epoch.complete()?;
        } else if rank == TARGET {
            arena.window.post(&origins)?.wait()?;
        }
        Ok(())
    })?;
    check_and_close(group, case, arena, Timing::new([&laps], 1))
}

/// notify-lat: a ping-pong, in which each side checks that the data came before the notification.
pub fn notify(group: &Group, case: &Case) -> Result<Outcome> {
    let arena = open(group, case)?;
    let rank = group.rank();
    let peer = if rank == ORIGIN { TARGET } else { ORIGIN };
    let (offset, last) = (arena.starts[peer], arena.starts[rank] + case.size - 1);
    let local = arena.window.local();
    let mut in_order = true;

    let epoch = arena.window.lock_all()?;
    let mut exchange = |source: &[u8]| -> Result<()> {
        if rank == ORIGIN {
            epoch.put_notify(source, peer, offset, COUNTER)?;
        }
        if rank == ORIGIN || rank == TARGET {
            arena.window.wait_notify(COUNTER, 1, None)?;
            in_order &= source.last() == Some(&local.load(last)?);
        }
        if rank == TARGET {
            epoch.put_notify(source, peer, offset, COUNTER)?;
        }
        Ok(())
    };
    let mut buffer = Aligned::filled(0xff, case.size)?;
    let source = &mut *buffer;
    let laps = time_alone(case, Pace::Coupled(group), |before| {
        source[case.size - 1] = !before as u8;
        exchange(source)
    })?;
    fill_with_pattern(source, 0);
    exchange(source)?;
    epoch.unlock()?;

    let outcome = check_and_close(group, case, arena, Timing::new([&laps], 2))?;
    Ok(Outcome { verified: outcome.verified && in_order, ..outcome })
}

/// win-create.
pub fn win_create(group: &Group, case: &Case) -> Result<Outcome> {
    const LEN: usize = (1 << 20) / size_of::<u64>();
    let path = open(group, case)?.close()?;
    let mut verified = true;
    let laps = time_alone(case, Pace::Coupled(group), |before| {
        let window = match case.flavor {
            Flavor::Allocate => group.allocate::<u64>(LEN)?,
            Flavor::Create => group.create(zeroed(LEN)?)?,
        };
        let epoch = window.fence()?;
        if group.rank() == ORIGIN {
            epoch.put(&[before + 1], TARGET, 0)?;
        }
        epoch.end()?;
        verified &= group.rank() != TARGET || window.local().load(0)? == before + 1;
        window.free()?;
        Ok(())
    })?;
    Ok(Outcome::new(Timing::new([&laps], 1), path, verified))
}

fn open(group: &Group, case: &Case) -> Result<Arena<u8>> {
    Arena::open(group, case.flavor, Shape::new::<u8>(case).stride)
}

fn time_alone(case: &Case, pace: Pace, round: impl FnMut(u64) -> Result<()>) -> Result<Laps> {
    team::alone(|member| Stopwatch::new(case, pace).time(member, round))
}

/// Times `round` on a source buffer, then runs it once more on the pattern.
fn time_puts(case: &Case, pace: Pace, mut round: impl FnMut(&[u8]) -> Result<()>) -> Result<Laps> {
    let mut buffer = Aligned::filled(0xff, case.size)?;
    let source = &*buffer;
    let laps = time_alone(case, pace, |_| round(source))?;
    fill_with_pattern(&mut buffer, 0);
    round(&buffer)?;
    Ok(laps)
}

fn check_and_close(
    group: &Group,
    case: &Case,
    arena: Arena<u8>,
    timing: Timing,
) -> Result<Outcome> {
    group.barrier()?;
    let verified = group.rank() != TARGET || has_pattern(&arena.to_vec(0, case.size)?, 0);
    Ok(Outcome::new(timing, arena.close()?, verified))
}
