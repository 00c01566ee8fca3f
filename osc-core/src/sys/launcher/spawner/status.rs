//! How a spawned job ended.

use std::fmt::{self, Display};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

/// How the ranks of a [`Spawner`](crate::Spawner)'s job ended.
///
/// It prints as a sentence, and converts to the [`ExitCode`] that a shell would report for the
/// rank that failed first.
#[derive(Clone, Debug)]
#[must_use = "the job may have failed"]
pub struct JobStatus {
    pub(super) ranks: Vec<ExitStatus>,
    pub(super) failed_rank: Option<usize>,
}

impl JobStatus {
    /// Whether no rank failed.
    pub fn success(&self) -> bool {
        self.failed_rank.is_none()
    }

    /// The first rank that was killed, exited with a code other than 0, or dropped a `World`
    /// without finalizing it.
    pub fn failed_rank(&self) -> Option<usize> {
        self.failed_rank
    }

    /// The exit status of each rank.
    pub fn ranks(&self) -> &[ExitStatus] {
        &self.ranks
    }
}

impl Display for JobStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.failed_rank.map(|rank| (rank, self.ranks[rank])) {
            None => write!(f, "every rank succeeded"),
            Some((rank, exit)) if exit.success() => write!(f, "rank {rank} did not finalize"),
            Some((rank, exit)) => write!(f, "rank {rank} ended with {exit}"),
        }
    }
}

impl From<JobStatus> for ExitCode {
    fn from(job: JobStatus) -> Self {
        let Some(rank) = job.failed_rank else { return Self::SUCCESS };
        let exit = job.ranks[rank];
        let code = exit.code().or(exit.signal().map(|signal| 128 + signal));
        code.and_then(|code| u8::try_from(code).ok())
            .map_or(Self::FAILURE, |code| code.max(1).into())
    }
}
