//! A launcher for one machine, inside the library.

mod job;
mod rank;
mod reaping;
mod status;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use self::job::Job;
use self::rank::Rank;
pub use self::status::JobStatus;
use super::environment;
use crate::Result;
use crate::error::{ensure, error};

/// Starts the ranks of a job on this machine, where there is no `mpirun`.
///
/// The ranks reach it over inherited sockets, so it opens no port. They share this process's
/// output, and rank 0 its input. They are killed if this process dies, and no signal handler is
/// installed for that. If the process ignores SIGCHLD, it stops doing so until they have ended.
///
/// ```no_run
/// use std::process::ExitCode;
///
/// fn main() -> osc_core::Result<ExitCode> {
///     if !osc_core::is_launched() {
///         return Ok(osc_core::Spawner::new(4).run()?.into());
///     }
///     // Each of the four ranks goes on here.
///     Ok(ExitCode::SUCCESS)
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing starts before `run`"]
#[doc(alias = "mpirun", alias = "mpiexec")]
pub struct Spawner {
    ranks: usize,
    program: Option<PathBuf>,
    args: Option<Vec<OsString>>,
    env: Vec<(OsString, OsString)>,
    grace: Duration,
}

impl Spawner {
    /// A job of `ranks` copies of this program, with this program's arguments.
    pub fn new(ranks: usize) -> Self {
        Self { ranks, program: None, args: None, env: Vec::new(), grace: Duration::from_secs(10) }
    }

    /// Runs another program, which gets no arguments but those of [`args`](Self::args).
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = Some(program.into());
        self.args.get_or_insert_default();
        self
    }

    /// Replaces the arguments.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.args = Some(args.into_iter().map(Into::into).collect());
        self
    }

    /// Sets a variable for every rank, on top of this process's environment.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// How long the others have to end by themselves once a rank has failed: 10 s by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Starts the ranks and waits until all have ended.
    ///
    /// # Errors
    ///
    /// If the ranks cannot be started or watched; none is left running then. A rank that fails is
    /// no error, and shows in the [`JobStatus`].
    pub fn run(&self) -> Result<JobStatus> {
        ensure!(self.ranks > 0, Argument, "cannot spawn a job of 0 ranks");
        let program = self.program.clone().map_or_else(env::current_exe, Ok);
        let program = program.map_err(|why| error!(Launcher, "cannot find this program: {why}"))?;
        let args = self.args.clone().unwrap_or_else(|| env::args_os().skip(1).collect());

        let _statuses = reaping::keep_statuses();
        let start = |rank| {
            let mut command = Command::new(&program);
            for name in environment::launcher_variables() {
                command.env_remove(name);
            }
            command.args(&args).envs(self.env.iter().cloned());
            Rank::start(command, rank, self.ranks).map_err(|why| {
                error!(Launcher, "cannot start {} as rank {rank}: {why}", program.display())
            })
        };
        Job::new((0..self.ranks).map(start).collect::<Result<_>>()?)
            .supervise(self.grace)
            .map_err(|why| error!(Launcher, "cannot watch the ranks: {why}"))
    }
}
