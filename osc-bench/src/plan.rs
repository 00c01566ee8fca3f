//! Turns a command line into the cases to run, or into the reason why it makes no sense.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use crate::case::{Case, Flavor, Memory, Sizes, Workload};
use crate::cli::{Cli, Probe};
use crate::plot;
use crate::size::Size;

const DEFAULT_DURATION: Duration = Duration::from_millis(300);

/// The thread counts that a plot adds, at the smallest size, when none are asked for.
const PLOTTED_THREADS: [usize; 3] = [2, 4, 8];

/// The cases that `cli` asks for, in order: none for a probe.
pub fn cases(cli: &Cli) -> Result<Vec<Case>> {
    if cli.probe.is_some() {
        ensure!(
            cli.workloads.is_empty()
                && cli.window.is_none()
                && cli.memory.is_none()
                && cli.seconds.is_none(),
            "a workload and its options do not go with info, idle, startup or memory"
        );
        return Ok(Vec::new());
    }
    let memory = cli.memory.unwrap_or(Memory::Host);
    if memory != Memory::Host {
        ensure!(cfg!(feature = "device"), "--memory {memory} needs a build with --features device");
        ensure!(cli.window.is_none(), "--window is for host memory, but --memory is {memory}");
    }
    let flavor = cli.window.unwrap_or(Flavor::Allocate);
    let points = if cli.workloads.is_empty() { summary(memory, flavor) } else { requested(cli) };
    let duration = cli.seconds.unwrap_or(DEFAULT_DURATION);
    let cases: Vec<_> = points
        .into_iter()
        .map(|(workload, size, threads)| Case { workload, size, threads, flavor, memory, duration })
        .collect();
    cases.iter().try_for_each(check)?;
    ensure!(
        cli.plot.is_none() || plot::can_draw(&cases),
        "--plot needs a curve to draw: give several sizes or several thread counts"
    );
    Ok(cases)
}

/// Checks the command line against the number of ranks that were started.
pub fn check_job(cli: &Cli, cases: &[Case], ranks: usize) -> Result<()> {
    if let Some(asked) = cli.ranks {
        ensure!(asked == ranks, "-n asks for {asked} ranks, but the launcher started {ranks}");
    }
    if ranks == 1 {
        ensure!(!matches!(cli.probe, Some(Probe::Idle { .. })), "idle needs 2 ranks, not 1");
        if let Some(case) = cases.iter().find(|case| !case.workload.is_program()) {
            bail!("{} needs 2 ranks, not 1", case.workload);
        }
    }
    Ok(())
}

fn summary(memory: Memory, flavor: Flavor) -> Vec<(Workload, usize, usize)> {
    let mut points = Vec::new();
    for &workload in Workload::value_variants() {
        points.push((workload, workload.sizes(1).default.unwrap_or(8), 1));
        if matches!(workload, Workload::PutRate | Workload::GetRate) {
            points.extend([(workload, 8, 2), (workload, 1 << 20, 1)]);
        }
    }
    points.retain(|(workload, ..)| memory == Memory::Host || workload.takes_gpu());
    points.retain(|(workload, ..)| flavor == Flavor::Allocate || workload.takes_flavor());
    points
}

fn requested(cli: &Cli) -> Vec<(Workload, usize, usize)> {
    let mut points = Vec::new();
    for &workload in &cli.workloads {
        let sizes: Vec<usize> = match workload.sizes(1).default {
            _ if !cli.sizes.is_empty() => cli.sizes.iter().map(|size| size.0).collect(),
            Some(size) => vec![size],
            None => (3..=22).map(|shift| 1 << shift).collect(),
        };
        for &threads in if cli.threads.is_empty() { &[1][..] } else { &cli.threads } {
            points.extend(sizes.iter().map(|&size| (workload, size, threads)));
        }
        if cli.plot.is_some()
            && cli.threads.is_empty()
            && workload.takes_threads()
            && let Some(&smallest) = sizes.iter().min()
        {
            points.extend(PLOTTED_THREADS.map(|threads| (workload, smallest, threads)));
        }
    }
    points
}

fn check(&Case { workload, size, threads, memory, flavor, .. }: &Case) -> Result<()> {
    ensure!(
        flavor == Flavor::Allocate || workload.takes_flavor(),
        "{workload} has no window of the program's own, but --window is {flavor}"
    );
    ensure!(
        memory == Memory::Host || workload.takes_gpu(),
        "{workload} runs on host memory, but --memory is {memory}"
    );
    ensure!(
        threads == 1 || workload.takes_threads(),
        "{workload} runs on one thread, but --threads is {threads}"
    );
    let Sizes { range, multiple_of, .. } = workload.sizes(threads);
    let (least, most, asked) = (Size(*range.start()), Size(*range.end()), Size(size));
    if !range.contains(&size) {
        ensure!(least != most, "{workload} takes only a --size of {least}, not {asked}");
        bail!("{workload} takes a --size from {least} to {most}, not {asked}");
    }
    ensure!(
        size % multiple_of == 0,
        "{workload} takes a --size that is a multiple of {multiple_of}, not {size}"
    );
    Ok(())
}
