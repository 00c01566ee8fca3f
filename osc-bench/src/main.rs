//! Benchmarks of one-sided communication, written against osc-core's safe API.

#![forbid(unsafe_code)]

mod case;
mod cli;
mod footprint;
mod info;
mod memory;
mod micro;
mod outcome;
mod plan;
mod plot;
mod programs;
mod report;
mod run;
mod size;
mod stopwatch;
mod sweep;
mod team;

use std::io;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use osc_core::{Spawner, World};

use crate::cli::{Cli, Probe};
use crate::report::Report;

/// The exit status for a command line that makes no sense, as clap's own.
const USAGE: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .without_time()
        .init();
    let (outcome, on_error) = match plan::cases(&cli) {
        Err(error) => (Err(error), ExitCode::from(USAGE)),
        Ok(cases) if osc_core::is_launched() => (run_rank(&cli, &cases), ExitCode::FAILURE),
        Ok(_) => (spawn_ranks(&cli), ExitCode::FAILURE),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        on_error
    })
}

fn spawn_ranks(cli: &Cli) -> Result<ExitCode> {
    let status = Spawner::new(cli.ranks.unwrap_or(2)).run()?;
    // A rank that exits with a code has said why; one that was killed could not.
    anyhow::ensure!(status.ranks().iter().all(|rank| rank.code().is_some()), "{status}");
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_rank(cli: &Cli, cases: &[case::Case]) -> Result<ExitCode> {
    let start = Instant::now();
    let world = World::init()?;
    let init = start.elapsed();
    let ranks = world.size();
    let mut report = Report::new(cli.format, world.rank() == 0);

    // Every rank knows of a refusal, so the job ends in order and only one of them explains.
    let mut verdict = plan::check_job(cli, cases, ranks);
    if verdict.is_ok() {
        match cli.probe {
            None => verdict = sweep::run(&world, cases, cli.plot.as_deref(), &mut report)?,
            Some(Probe::Info) => info::run(&world, &mut report)?,
            Some(Probe::Idle { seconds }) => footprint::idle(&world, seconds, &mut report)?,
            Some(Probe::Memory { threads }) => footprint::memory(&world, threads, &mut report)?,
            Some(Probe::Startup) => {}
        }
    }

    let explains = world.rank() == 0;
    let start = Instant::now();
    world.finalize()?;
    match verdict {
        Err(refusal) if explains => return Err(refusal),
        Ok(()) if matches!(cli.probe, Some(Probe::Startup)) => {
            report.print(&footprint::startup(ranks, init, start.elapsed()))?;
        }
        _ => {}
    }
    Ok(ExitCode::SUCCESS)
}
