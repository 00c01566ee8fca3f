//! What the test binary does when it is started again: be a rank, or spawn them.

#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::{fs, process};

use anyhow::{Context, Result, ensure};
use osc_core::Spawner;

use crate::launch::{Launch, TIME_TO_STOP};
use crate::outcome::RankFile;
use crate::variables;

/// The rank of this process, for a body that has no `World`.
pub fn rank() -> usize {
    variables::get(variables::RANK).expect("only the body of a job has a rank")
}

pub(crate) fn main(launch: &Launch, body: impl FnOnce() -> Result<()>) -> ! {
    let folder: PathBuf = variables::get(variables::FOLDER).expect("the parent names a folder");
    let result = match variables::get(variables::RANK) {
        Some(rank) => be_rank(launch, &folder, rank, body),
        None => spawn(launch, &folder),
    };
    if let Err(error) = &result {
        eprintln!("Error: {error:?}");
    }
    process::exit(result.is_err().into())
}

fn be_rank(
    launch: &Launch,
    folder: &Path,
    rank: usize,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // A rank that hangs ends itself, should its launcher or its test have been killed.
    let limit = launch.job.scaled_time_limit() + 2 * TIME_TO_STOP;
    // SAFETY: `alarm` has no preconditions.
    unsafe { libc::alarm(limit.as_secs().try_into()?) };

    launch.config.make_current();
    fs::write(RankFile::Started.path(folder, rank), process::id().to_string())?;
    body()?;
    Ok(fs::write(RankFile::Finished.path(folder, rank), "")?)
}

fn spawn(launch: &Launch, folder: &Path) -> Result<()> {
    // Be like a program in a terminal, even if a shell started the tests in the background.
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };

    let mut words = launch.rank_command(folder).into_iter();
    let program = words.next().context("a command has a program")?;
    let grace = launch.job.grace * variables::time_scale();
    let job = Spawner::new(launch.job.ranks).program(program).args(words).grace(grace).run()?;
    for (rank, status) in job.ranks().iter().enumerate() {
        fs::write(RankFile::Status.path(folder, rank), status.into_raw().to_string())?;
    }
    ensure!(job.success(), "{job}");
    Ok(())
}
