//! How a launch ended, as read from the files that it left.

use std::fmt::{self, Display};
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use crate::launch::Launch;
use crate::{Config, Launcher, seed, variables};

pub(crate) const LAUNCHER_OUTPUT: &str = "launcher";

/// What the test runner prints in a child before the test begins.
const BANNER: &str = "\nrunning 1 test\n";

/// And the end of what it prints once that has taken a minute.
const SLOW: &str = " has been running for over 60 seconds\n";

/// The files of one rank.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RankFile {
    Stdout,
    Stderr,
    /// Holds the process id, once the body has begun.
    Started,
    /// Exists once the body has returned `Ok`.
    Finished,
    /// Holds the raw wait status.
    Status,
}

impl RankFile {
    pub(crate) fn path(self, folder: &Path, rank: usize) -> PathBuf {
        folder.join(format!("{rank}.{self:?}").to_lowercase())
    }
}

/// How a job ended. It prints as a report with everyone's output.
#[derive(Debug)]
pub struct Outcome {
    /// The configuration that it started in.
    pub config: Config,
    /// The launcher's exit status.
    pub status: ExitStatus,
    /// What the launcher itself printed, on either stream.
    pub launcher_output: String,
    /// The time from the launcher's start to its end.
    pub elapsed: Duration,
    /// How each rank ended.
    pub ranks: Vec<RankOutcome>,
}

/// How one rank ended.
#[derive(Debug)]
pub struct RankOutcome {
    /// Its process id, if it reached the body.
    pub pid: Option<u32>,
    /// Whether the body returned `Ok`.
    pub finished: bool,
    /// Its exit status, which only [`Launcher::Spawner`] and [`Launcher::None`] tell.
    pub status: Option<ExitStatus>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Outcome {
    /// Panics unless the body returned `Ok` on every rank and the launcher exited with 0.
    #[track_caller]
    pub fn assert_success(&self) {
        let unfinished: Vec<_> =
            (0..self.ranks.len()).filter(|&r| !self.ranks[r].finished).collect();
        assert!(unfinished.is_empty(), "the body did not finish on ranks {unfinished:?}");
        assert!(self.status.success(), "the job ended with {}", self.status);
    }

    /// The standard output of all ranks, in rank order.
    pub fn stdout(&self) -> String {
        self.ranks.iter().map(|rank| rank.stdout.as_str()).collect()
    }

    /// The standard error of all ranks, in rank order.
    pub fn stderr(&self) -> String {
        self.ranks.iter().map(|rank| rank.stderr.as_str()).collect()
    }

    /// When one rank fails, a launcher may kill others before they get to the body.
    pub(crate) fn reached_body(&self) -> bool {
        let reached = self.ranks.iter().filter(|rank| rank.pid.is_some()).count();
        reached == self.ranks.len() || (reached > 0 && !self.status.success())
    }

    pub(crate) fn read(
        launch: &Launch,
        folder: &Path,
        status: ExitStatus,
        elapsed: Duration,
    ) -> Self {
        let text = |path: PathBuf| {
            let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
            let text = text.replacen(BANNER, "", 1);
            text.split_inclusive('\n').filter(|line| !line.ends_with(SLOW)).collect::<String>()
        };
        let rank = |rank| RankOutcome {
            pid: text(RankFile::Started.path(folder, rank)).parse().ok(),
            finished: RankFile::Finished.path(folder, rank).exists(),
            status: match launch.config.launcher {
                Launcher::None => Some(status),
                _ => {
                    text(RankFile::Status.path(folder, rank)).parse().ok().map(ExitStatus::from_raw)
                }
            },
            stdout: text(RankFile::Stdout.path(folder, rank)),
            stderr: text(RankFile::Stderr.path(folder, rank)),
        };
        Self {
            config: launch.config,
            status,
            launcher_output: text(folder.join(LAUNCHER_OUTPUT)),
            elapsed,
            ranks: (0..launch.job.ranks).map(rank).collect(),
        }
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { config, status, elapsed, .. } = self;
        writeln!(f, "=== launched with {config}, {}={}", variables::SEED, seed())?;
        write!(f, "--- launcher ({status} after {elapsed:.1?})\n{}", self.launcher_output)?;
        for (number, rank) in self.ranks.iter().enumerate() {
            let progress = match (rank.pid, rank.finished) {
                (None, _) => "never reached the body",
                (_, false) => "did not finish",
                (_, true) => "finished",
            };
            let status = rank.status.map(|status| format!(", {status}")).unwrap_or_default();
            write!(f, "--- rank {number} ({progress}{status})\n{}{}", rank.stdout, rank.stderr)?;
        }
        Ok(())
    }
}
