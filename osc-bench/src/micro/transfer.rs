//! Puts and gets under `lock_all`.

use std::hint::black_box;

use anyhow::Result;
use osc_core::Group;

use super::{Ground, Lane, Shape, TARGET, fill_with_pattern, has_pattern, run_lanes};
use crate::case::Case;
use crate::memory::{Aligned, Arena, zeroed};
use crate::outcome::Outcome;
use crate::stopwatch::{Laps, Timing};

/// put-rate, put-lat and busy-target.
pub fn put(group: &Group, case: &Case) -> Result<Outcome> {
    let shape = Shape::new::<u8>(case);
    let arena = Arena::<u8>::open(group, case.flavor, case.threads * shape.stride)?;
    let laps = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let mut buffer = Aligned::filled(0xff, shape.used())?;
        let source = &*buffer;
        let laps = if shape.batch == 1 {
            lane.time(move |_| {
                epoch.put(source, target, offset)?;
                Ok(epoch.flush(target)?)
            })?
        } else {
            lane.time(move |_| put_batch(lane, source, shape.len))?
        };
        fill_with_pattern(&mut buffer, lane.member.index * shape.stride);
        put_batch(lane, &buffer, shape.len)?;
        Ok(laps)
    })?;

    check_puts(group, case, arena, &laps)
}

/// Checks that each lane's last round has left the pattern at the target.
pub(super) fn check_puts(
    group: &Group,
    case: &Case,
    arena: impl Ground<u8>,
    laps: &[Laps],
) -> Result<Outcome> {
    let shape = Shape::new::<u8>(case);
    let mut verified = true;
    if group.rank() == TARGET {
        for offset in (0..case.threads).map(|lane| lane * shape.stride) {
            verified &= has_pattern(&arena.to_vec(offset, shape.used())?, offset);
        }
    }
    Ok(Outcome::new(Timing::new(laps, shape.batch), arena.close()?, verified))
}

#[inline(always)]
fn put_batch(lane: &Lane<u8>, source: &[u8], len: usize) -> Result<()> {
    let &Lane { epoch, target, mut offset, .. } = lane;
    for chunk in source.chunks_exact(len) {
        epoch.put(chunk, target, offset)?;
        offset += len;
    }
    Ok(epoch.flush(target)?)
}

/// get-rate and get-lat.
pub fn get(group: &Group, case: &Case) -> Result<Outcome> {
    let shape = Shape::new::<u8>(case);
    let arena = Arena::<u8>::open(group, case.flavor, case.threads * shape.stride)?;
    let mut contents = zeroed(case.threads * shape.stride)?;
    fill_with_pattern(&mut contents, 0);
    arena.write(0, &contents)?;

    let lanes = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let mut buffer = Aligned::filled(0xff, shape.used())?;
        // Once the buffer has escaped, the compiler must assume that a flush reads it.
        let destination = black_box(&mut *buffer);
        let laps;
        if shape.batch == 1 {
            laps = lane.time(move |_| {
                epoch.get(&mut *destination, target, offset)?;
                Ok(epoch.flush(target)?)
            })?;
            buffer.fill(0);
            epoch.get(&mut buffer[..], target, offset)?;
        } else {
            laps = lane.time(move |_| get_batch(lane, destination, shape.len))?;
            buffer.fill(0);
            get_batch(lane, &mut buffer, shape.len)?;
        }
        Ok((laps, has_pattern(&buffer, lane.member.index * shape.stride)))
    })?;

    let timing = Timing::new(lanes.iter().map(|(laps, _)| laps), shape.batch);
    Ok(Outcome::new(timing, arena.close()?, lanes.iter().all(|&(_, right)| right)))
}

#[inline(always)]
fn get_batch(lane: &Lane<u8>, destination: &mut [u8], len: usize) -> Result<()> {
    let &Lane { epoch, target, mut offset, .. } = lane;
    let chunks = destination.chunks_exact_mut(len);
    epoch.scope(move |scope| {
        for chunk in chunks {
            scope.get(chunk, target, offset)?;
            offset += len;
        }
        Ok(())
    })?;
    Ok(epoch.flush(target)?)
}
