//! Runs a list of cases, reporting each as it ends.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use osc_core::World;

use crate::case::{Case, next_rank};
use crate::outcome::Outcome;
use crate::plot;
use crate::report::{Record, Report, rounded};
use crate::run::run_case;
use crate::size::Size;

/// Runs `cases`, collectively. An inner error leaves the job able to end in order.
pub fn run(
    world: &World,
    cases: &[Case],
    plot: Option<&Path>,
    report: &mut Report,
) -> Result<Result<()>> {
    let plot = plot.filter(|_| world.rank() == 0);
    let writable = plot.map_or(Ok(()), check_writable);
    let mut go_on = [u8::from(writable.is_ok())];
    world.broadcast(&mut go_on, 0)?;
    if go_on == [0] {
        return Ok(writable);
    }

    let transport = world.transport(next_rank(world))?;
    let progress = progress_bar(world, cases)?;
    let mut results = Vec::new();
    for case in cases {
        let name = format!("{} of {}", case.workload, Size(case.size));
        progress.set_message(name.clone());
        let outcome =
            run_case(case, world).with_context(|| format!("{name} on rank {}", world.rank()))?;
        progress.suspend(|| report.print(&record(case, &outcome, world.size(), &transport)))?;
        progress.inc(1);
        if !outcome.verified {
            return Ok(Err(anyhow!("{name} gave a wrong answer")));
        }
        results.push((*case, outcome.timing));
    }
    progress.finish_and_clear();

    let title =
        format!("osc: {} ranks, {transport}, UCX {}", world.size(), osc_core::ucx_version());
    Ok(plot.map_or(Ok(()), |path| plot::draw(path, &title, &results)))
}

/// Finds out before a long sweep what would fail after it, without emptying an earlier plot.
fn check_writable(path: &Path) -> Result<()> {
    let file = File::options().append(true).create(true).open(path);
    file.map(drop).with_context(|| format!("cannot write the plot to {}", path.display()))
}

/// Shows only where standard error is a terminal, and redraws only between cases.
fn progress_bar(world: &World, cases: &[Case]) -> Result<ProgressBar> {
    if world.rank() != 0 || cases.len() == 1 {
        return Ok(ProgressBar::hidden());
    }
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  ({eta} left)")?;
    Ok(ProgressBar::new(cases.len() as u64).with_style(style))
}

fn record(case: &Case, outcome: &Outcome, ranks: usize, transport: &str) -> Record {
    let timing = &outcome.timing;
    let bandwidth = case.workload.moves_size().then(|| case.size as f64 * timing.mops());
    Record::default()
        .text("workload", 11, case.workload)
        .field("size", case.size)
        .cell("size", 7, Size(case.size))
        .count("threads", case.threads)
        .field("ranks", ranks)
        .text("window", 8, case.flavor)
        .text("memory", 0, case.memory)
        .text("transport", 0, outcome.transport.as_deref().unwrap_or(transport))
        .text("path", 7, &outcome.path)
        .number("ns_per_op", "ns/op", timing.median)
        .field("min_ns", rounded(timing.fastest))
        .field("max_ns", rounded(timing.slowest))
        .field("spread_percent", rounded(timing.spread()))
        .cell("spread", 6, format_args!("{:.0}%", timing.spread()))
        .number("p50_ns", "p50 ns", timing.latency.map(|latency| latency.p50))
        .number("p99_ns", "p99 ns", timing.latency.map(|latency| latency.p99))
        .field("ops_per_sample", timing.latency.map(|latency| latency.ops_per_sample))
        .number("mops_per_s", "Mops/s", timing.mops())
        .number("mb_per_s", "MB/s", bandwidth)
        .field("verified", outcome.verified)
        .cell("check", 5, if outcome.verified { "ok" } else { "WRONG" })
}
