//! One start of a job's ranks, as the test's own process sees it.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

use crate::launcher::command;
use crate::outcome::LAUNCHER_OUTPUT;
use crate::{Config, Job, Launcher, Outcome, child, seed, variables};

/// Tells a process its rank, and gives it files of its own for output.
const RANK_SCRIPT: &str = r#"export OSC_TEST_RANK="${PMI_RANK:-${PMIX_RANK:-0}}"
exec "$@" >"$0/$OSC_TEST_RANK.stdout" 2>"$0/$OSC_TEST_RANK.stderr""#;

/// The variables that a configuration consists of, which the user's shell must not change.
const CONFIG_VARIABLES: [&str; 3] = ["UCX_TLS", "OSC_RANKS_PER_NODE", "OSC_PATH"];

/// How long a launcher has to end its ranks when time is up.
pub(crate) const TIME_TO_STOP: Duration = Duration::from_secs(5);

pub(crate) struct Launch<'a> {
    pub job: &'a Job,
    pub config: Config,
    number: usize,
}

impl<'a> Launch<'a> {
    /// The next launch of this test. Its children count along, and so find their own.
    pub fn next(job: &'a Job, config: Config) -> Self {
        thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });
        Self { job, config, number: COUNT.replace(COUNT.get() + 1) }
    }

    /// Plays this process's part: to launch and `check`, to run `body` and exit, or to pass by.
    #[track_caller]
    pub fn perform(&self, body: impl FnOnce() -> Result<()>, check: impl FnOnce(&Outcome)) {
        match variables::get::<usize>(variables::LAUNCH) {
            Some(number) if number == self.number => child::main(self, body),
            Some(_) => {}
            None => {
                let (outcome, in_time) = self.supervise().expect("cannot launch the job");
                let _report = ShowOnPanic(&outcome);
                assert!(in_time, "the job outlasted {:?}", self.job.scaled_time_limit());
                assert!(outcome.reached_body(), "the ranks did not reach the job's body");
                check(&outcome);
            }
        }
    }

    /// Runs the job, and also tells whether it ended by itself.
    fn supervise(&self) -> Result<(Outcome, bool)> {
        let folder = tempfile::Builder::new().prefix("osc-test-").tempdir()?;
        let output = File::create(folder.path().join(LAUNCHER_OUTPUT))?;
        let mut command = self.launcher_command(folder.path());
        for name in CONFIG_VARIABLES {
            command.env_remove(name);
        }
        // Two `mpirun`s that start together race to make the same folder in TMPDIR. MPICH's
        // launcher can fail if it forwards the end of its input to a rank that has just exited.
        command.env("TMPDIR", folder.path()).stdin(Stdio::piped());
        let start = Instant::now();
        let mut launcher = command.stdout(output.try_clone()?).stderr(output).spawn()?;

        let in_time = wait(&mut launcher, self.job.scaled_time_limit())?;
        let status = in_time.map_or_else(|| stop(&mut launcher), Ok)?;
        Ok((Outcome::read(self, folder.path(), status, start.elapsed()), in_time.is_some()))
    }

    fn launcher_command(&self, folder: &Path) -> Command {
        let launcher = self.config.launcher;
        match launcher.mpirun(self.job.ranks) {
            Some(mut mpirun) => {
                mpirun.args(variables::words(variables::MPIRUN_ARGS)).args(&self.job.mpirun_args);
                mpirun.args(self.rank_command(folder));
                mpirun
            }
            None if launcher == Launcher::Spawner => {
                let mut spawner = command(this_test());
                spawner.envs(self.child_variables(folder));
                spawner
            }
            None => command(self.rank_command(folder)),
        }
    }

    /// The command line of a rank. It carries the variables, which not every launcher forwards.
    pub fn rank_command(&self, folder: &Path) -> Vec<OsString> {
        let settings = self.config.transport.settings().into_iter();
        let assignments = settings
            .chain([("OSC_PATH", self.config.path_name())])
            .map(|(name, value)| (name.into(), value.into()))
            .chain(self.child_variables(folder))
            .chain(self.job.env.iter().cloned())
            .map(|(name, value)| [name, value].join("=".as_ref()));

        let mut words = Vec::from(["sh", "-c", RANK_SCRIPT].map(OsString::from));
        words.extend([folder.into(), "env".into()]);
        words.extend(assignments);
        words.extend(variables::words(variables::WRAPPER).into_iter().map(OsString::from));
        words.extend(self.job.wrapper.iter().cloned());
        words.extend(this_test());
        words
    }

    fn child_variables(&self, folder: &Path) -> [(OsString, OsString); 3] {
        [
            (variables::LAUNCH.into(), self.number.to_string().into()),
            (variables::SEED.into(), seed().to_string().into()),
            (variables::FOLDER.into(), folder.into()),
        ]
    }
}

/// The command line that runs the calling test and no other.
fn this_test() -> Vec<OsString> {
    let thread = thread::current();
    let name = thread.name().expect("a job runs on its test's thread, which bears the test's name");
    let mut words = vec![env::current_exe().expect("the test binary has a path").into()];
    words.extend([name, "--exact", "--include-ignored", "--nocapture", "-q"].map(OsString::from));
    words
}

fn wait(process: &mut Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        let status = process.try_wait()?;
        if status.is_some() || start.elapsed() >= limit {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Asks the launcher to end its ranks, and kills it if it does not.
fn stop(launcher: &mut Child) -> Result<ExitStatus> {
    kill_process(Pid::from_child(launcher), Signal::TERM)?;
    if wait(launcher, TIME_TO_STOP)?.is_none() {
        launcher.kill()?;
    }
    Ok(launcher.wait()?)
}

struct ShowOnPanic<'a>(&'a Outcome);

impl Drop for ShowOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}
