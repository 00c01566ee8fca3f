//! Workloads in which rank 0 works on rank 1. They do what `peers/rma_peer.c` does.
//!
//! Each thread has a *lane*: its own buffer, and its own pages of the target's window. Every
//! fetched value and sum is checked, and so is a last, untimed round on fresh data.

pub mod atomic;
#[cfg(feature = "device")]
pub mod device;
pub mod pieces;
pub mod sync;
pub mod transfer;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use osc_core::{Element, Epoch, Group, LockAll};

use crate::case::{Case, Workload};
use crate::memory::{Arena, PAGE};
use crate::stopwatch::{Laps, Pace, Stopwatch};
use crate::team::{self, Member};

const ORIGIN: usize = 0;
const TARGET: usize = 1;

/// How long a busy target computes between two calls into the library.
const BUSY: Duration = Duration::from_millis(10);

/// The notification counter that the workloads use.
const COUNTER: usize = 0;

/// The lengths of a case's lanes, in elements.
#[derive(Clone, Copy)]
struct Shape {
    /// Operations in a round.
    batch: usize,
    /// The length of one operation.
    len: usize,
    /// From the start of one lane to the next.
    stride: usize,
}

impl Shape {
    fn new<T>(case: &Case) -> Self {
        let batch = match case.size {
            _ if !case.workload.is_rate() => 1,
            ..=8192 => 64,
            _ => 4,
        };
        let stride = (batch * case.size).next_multiple_of(PAGE) / size_of::<T>();
        Self { batch, len: case.size / size_of::<T>(), stride }
    }

    /// How much of a lane a round touches.
    fn used(self) -> usize {
        self.batch * self.len
    }
}

/// A zeroed window that lanes can run on, in memory of some kind.
pub trait Ground<T: Element>: Sized + Sync {
    /// Makes it, collectively, with room for `case`'s lanes.
    fn open(group: &Group, case: &Case) -> Result<Self>;

    /// Where the first lane starts on `rank`.
    fn start(&self, rank: usize) -> usize;

    fn lock_all(&self) -> Result<LockAll<'_, T>>;

    /// Takes a notification from [`COUNTER`], if there is one.
    fn is_notified(&self) -> Result<bool>;

    /// A copy of `len` elements of this rank's lanes.
    fn to_vec(&self, offset: usize, len: usize) -> Result<Vec<T>>;

    /// Frees it, collectively, and names the path that it used.
    fn close(self) -> Result<String>;
}

impl<T: Element> Ground<T> for Arena<T> {
    fn open(group: &Group, case: &Case) -> Result<Self> {
        Self::open(group, case.flavor, case.threads * Shape::new::<T>(case).stride)
    }

    fn start(&self, rank: usize) -> usize {
        self.starts[rank]
    }

    fn lock_all(&self) -> Result<LockAll<'_, T>> {
        Ok(self.window.lock_all()?)
    }

    fn is_notified(&self) -> Result<bool> {
        Ok(self.window.test_notify(COUNTER, 1)?)
    }

    fn to_vec(&self, offset: usize, len: usize) -> Result<Vec<T>> {
        self.to_vec(offset, len)
    }

    fn close(self) -> Result<String> {
        self.close()
    }
}

/// One origin thread's view of a case.
struct Lane<'a, T: Element> {
    epoch: &'a Epoch<'a, T>,
    /// [`TARGET`], hidden from the compiler as any real program's would be.
    target: usize,
    /// Where the lane starts in the target's window.
    offset: usize,
    member: &'a Member<'a>,
    stopwatch: &'a Stopwatch<'a>,
}

impl<T: Element> Lane<'_, T> {
    fn time(&self, round: impl FnMut(u64) -> Result<()>) -> Result<Laps> {
        self.stopwatch.time(self.member, round)
    }
}

/// Runs `work` on each of the origin's threads under `lock_all`, while the target waits.
///
/// The other ranks get no results.
fn run_lanes<T: Element, R: Send>(
    group: &Group,
    case: &Case,
    arena: &impl Ground<T>,
    work: impl Fn(&Lane<T>) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let busy = case.workload == Workload::BusyTarget;
    let stride = Shape::new::<T>(case).stride;
    let stopwatch = &Stopwatch::new(case, Pace::Free);
    let mut results = Vec::new();

    group.barrier()?;
    let guard = arena.lock_all()?;
    let epoch = &*guard;
    group.barrier()?;
    if group.rank() == ORIGIN {
        results = team::run(case.threads, |member| {
            let offset = arena.start(TARGET) + member.index * stride;
            work(&Lane { epoch, target: black_box(TARGET), offset, member, stopwatch })
        })?;
        if busy {
            epoch.notify(TARGET, COUNTER)?;
        }
    } else if group.rank() == TARGET && busy {
        while !arena.is_notified()? {
            let start = Instant::now();
            while start.elapsed() < BUSY {}
        }
    }
    group.barrier()?;
    guard.unlock()?;
    group.barrier()?;
    Ok(results)
}

/// The bytes that belong in a window from `offset` on. None is 0 or 0xff, which stale ones are.
fn pattern(offset: usize) -> impl Iterator<Item = u8> {
    (1..=251).cycle().skip(offset % 251)
}

fn fill_with_pattern(bytes: &mut [u8], offset: usize) {
    bytes.iter_mut().zip(pattern(offset)).for_each(|(byte, value)| *byte = value);
}

fn has_pattern(bytes: &[u8], offset: usize) -> bool {
    bytes.iter().zip(pattern(offset)).all(|(&byte, value)| byte == value)
}

#[cfg(test)]
mod tests {
    use super::{fill_with_pattern, has_pattern};

    #[test]
    fn the_check_notices_a_stale_byte_and_a_misplaced_lane() {
        let mut bytes = [0; 600];
        fill_with_pattern(&mut bytes, 4096);
        assert!(has_pattern(&bytes, 4096));
        assert!(!has_pattern(&bytes, 8192));
        bytes[599] = 0xff;
        assert!(!has_pattern(&bytes, 4096));
    }
}
