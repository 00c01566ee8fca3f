//! Looking at processes, and stopping and ending them.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use anyhow::Result;
use osc_core::World;
use rustix::process::{Pid, Signal, getpid, kill_process};

/// The process of a rank of this job.
#[derive(Clone, Copy)]
pub struct Process(Pid);

impl Process {
    pub fn this() -> Self {
        Self(getpid())
    }

    pub fn with_id(pid: u32) -> Self {
        Self(Pid::from_raw(pid as i32).unwrap())
    }

    /// A collective.
    pub fn of_rank(world: &World, rank: usize) -> Result<Self> {
        Ok(Self::with_id(world.all_gather(&[process::id()])?[rank]))
    }

    /// Returns once none of its threads runs.
    pub fn stop(self) {
        kill_process(self.0, Signal::STOP).unwrap();
        until(|| self.all_threads_are("T"));
    }

    pub fn resume(self) {
        kill_process(self.0, Signal::CONT).unwrap();
    }

    /// Returns once it is gone.
    pub fn kill(self) {
        kill_process(self.0, Signal::KILL).unwrap();
        self.wait();
    }

    /// Waits until it is gone.
    pub fn wait(self) {
        until(|| self.all_threads_are("Z"));
    }

    fn all_threads_are(self, state: &str) -> bool {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.as_raw_pid()));
        let mut stats = threads.into_iter().flatten().flatten().map(|it| it.path().join("stat"));
        let is_other = |stat: String| !stat.contains(&format!(") {state} "));
        !stats.any(|path| fs::read_to_string(path).is_ok_and(is_other))
    }
}

/// Waits for `condition`. The job's time limit ends a wait in vain.
pub fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A barrier that needs no `World`. Each `name` serves once.
pub fn meet(name: &str, ranks: usize) {
    arrive(name);
    (0..ranks).for_each(|rank| wait_for(name, rank));
}

/// Waits until `rank` has called [`arrive`].
pub fn wait_for(name: &str, rank: usize) {
    until(|| mark(name, rank).exists());
}

/// This rank's part in [`meet`], without the wait.
pub fn arrive(name: &str) {
    fs::write(mark(name, osc_tests::rank()), "").unwrap();
}

fn mark(name: &str, rank: usize) -> PathBuf {
    env::temp_dir().join(format!("{name}-{rank}"))
}

/// Keeps a core busy outside the library.
pub fn compute_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}

/// Each open descriptor's entry in `/proc`, with what it leads to.
pub fn descriptors() -> Vec<(PathBuf, String)> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let follow = |path| Some((fs::read_link(&path).ok()?.to_str()?.to_owned(), path));
    entries.filter_map(follow).map(|(target, path)| (path, target)).collect()
}

pub fn mappings() -> Vec<String> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().map(String::from).collect()
}

/// A size in `/proc/self/status`, in bytes.
pub fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap().trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// The bytes that `malloc` has handed out, to Rust and to UCX.
pub fn heap() -> usize {
    // SAFETY: it has no preconditions.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}
