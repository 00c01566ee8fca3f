//! What the library costs besides its operations: idle CPU, start-up time and memory.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use osc_core::{Group, Op, World};
use rustix::time::{ClockId, clock_gettime};

use crate::case::{Flavor, next_rank};
use crate::memory::Arena;
use crate::report::{Record, Report};
use crate::team;

/// Reports the CPU that the busiest rank uses, with a window open and used, while it sleeps and
/// while it waits in a barrier for a rank that sleeps.
pub fn idle(world: &World, duration: Duration, report: &mut Report) -> Result<()> {
    let arena = Arena::<u64>::open(world, Flavor::Allocate, 1)?;
    let epoch = arena.window.lock_all()?;
    epoch.put(&[1], next_rank(world), 0)?;
    epoch.flush_all()?;
    for (state, waits) in [("sleeping", false), ("barrier", true)] {
        world.barrier()?;
        let (wall, cpu) = (Instant::now(), cpu_seconds());
        if !waits || world.rank() == 0 {
            thread::sleep(duration);
        }
        if waits {
            world.barrier()?;
        }
        let mut share = [(cpu_seconds() - cpu) / wall.elapsed().as_secs_f64()];
        world.all_reduce(Op::Max, &mut share)?;
        let record = Record::default()
            .text("state", 8, state)
            .count("ranks", world.size())
            .text("transport", 0, world.transport(next_rank(world))?)
            .number("cpu_percent", "% of a core", 100.0 * share[0]);
        report.print(&record)?;
    }
    epoch.unlock()?;
    arena.close().map(drop)
}

/// The time of all this process's threads, the library's included.
fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn startup(ranks: usize, init: Duration, finalize: Duration) -> Record {
    Record::default()
        .count("ranks", ranks)
        .number("init_ms", "init ms", 1e3 * init.as_secs_f64())
        .number("finalize_ms", "finalize ms", 1e3 * finalize.as_secs_f64())
}

/// Reports the mean memory of a rank once each thread has put to no peer, one, and all of them.
pub fn memory(world: &World, threads: usize, report: &mut Report) -> Result<()> {
    let (rank, ranks) = (world.rank(), world.size());
    let arena = Arena::<u64>::open(world, Flavor::Allocate, ranks * threads)?;
    let guard = arena.window.lock_all()?;
    let epoch = &*guard;
    let mut stages = vec![0, 1.min(ranks - 1), ranks - 1];
    stages.dedup();
    for peers in stages {
        team::run(threads, |member| {
            for peer in (1..=peers).map(|distance| (rank + distance) % ranks) {
                epoch.put(&[1], peer, rank * threads + member.index)?;
                epoch.flush_thread(peer)?;
            }
            // A thread that ended early would pass its worker on, and so count for nothing.
            member.meet()
        })?;
        let [resident, proportional] = mean_memory(world)?;
        let record = Record::default()
            .count("ranks", ranks)
            .count("threads", threads)
            .text("transport", 0, world.transport(next_rank(world))?)
            .text("path", 7, arena.window.path(next_rank(world))?)
            .count("pairs", threads * peers)
            .number("rss_mib", "RSS MiB", resident)
            .number("pss_mib", "PSS MiB", proportional);
        report.print(&record)?;
    }
    guard.unlock()?;
    arena.close().map(drop)
}

/// Resident MiB: counting shared pages in full, and divided among the processes that share them.
fn mean_memory(group: &Group) -> Result<[f64; 2]> {
    const FILE: &str = "/proc/self/smaps_rollup";
    group.barrier()?;
    let text = fs::read_to_string(FILE).with_context(|| format!("cannot read {FILE}"))?;
    let kib = |key: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
        value
            .and_then(|v| v.trim().parse::<f64>().ok())
            .with_context(|| format!("no {key} in {FILE}"))
    };
    let mut sums = [kib("Rss:")?, kib("Pss:")?];
    group.all_reduce(Op::Sum, &mut sums)?;
    Ok(sums.map(|sum| sum / 1024.0 / group.size() as f64))
}
