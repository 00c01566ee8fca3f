//! The drivers that a test runs on.

use std::env;
use std::path::Path;

use anyhow::Result;
use osc_core::World;
use osc_core::device::{Backend, Device};
use osc_tests::Job;

use crate::stand_ins;

#[derive(Clone, Copy, Debug)]
pub struct Platform {
    pub backend: Backend,
    pub is_real: bool,
}

/// Each back end, with the file that a machine has if it has such a GPU.
const BACKENDS: [(Backend, &str); 2] =
    [(Backend::Cuda, "/dev/nvidiactl"), (Backend::Rocm, "/dev/kfd")];

impl Platform {
    /// The stand-ins, and then the real drivers that have a GPU.
    pub fn all() -> impl Iterator<Item = Self> {
        let present = BACKENDS.into_iter().filter(|(_, file)| Path::new(file).exists());
        let real: Vec<_> = present.map(|(backend, _)| Self { backend, is_real: true }).collect();
        assert!(!only_real() || !real.is_empty(), "OSC_TEST_GPU=real, but there is no GPU");
        Self::stand_ins().chain(real)
    }

    pub fn stand_ins() -> impl Iterator<Item = Self> {
        let all = BACKENDS.map(|(backend, _)| Self { backend, is_real: false });
        all.into_iter().filter(|_| !only_real())
    }

    /// Has the dynamic loader of the job's ranks find this driver.
    pub fn adopt(self, job: &Job) -> Job {
        if !is_rank() {
            eprintln!("on {self:?}");
        }
        if self.is_real {
            return job.clone();
        }
        if !is_rank() {
            stand_ins::build(Path::new(env!("CARGO_MANIFEST_DIR")));
        }
        search_first(job.clone(), &stand_ins::folder(&self.backend.to_string().to_lowercase()))
    }

    /// The calling rank's GPU. Neighbours have different ones, if there are several.
    pub fn device(self) -> Result<Device> {
        Ok(Device::new(self.backend, osc_tests::rank() % self.backend.device_count()?)?)
    }

    /// Runs `body` on every rank of `job`, in each of its configurations.
    #[track_caller]
    pub fn run(self, job: &Job, body: impl Fn(&World, Device) -> Result<()>) {
        self.adopt(job).run(|world| body(world, self.device()?));
    }
}

/// [`Platform::run`] on them all.
#[track_caller]
pub fn on_every_gpu(job: Job, body: impl Fn(&World, Device) -> Result<()>) {
    Platform::all().for_each(|platform| platform.run(&job, &body));
}

/// Has the job's ranks look for libraries in `folder` before anywhere else.
pub fn search_first(job: Job, folder: &Path) -> Job {
    let rest = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [folder.to_owned()].into_iter().chain(env::split_paths(&rest));
    let folders = folders.filter(|folder| !folder.as_os_str().is_empty());
    job.env("LD_LIBRARY_PATH", env::join_paths(folders).expect("a folder's name has a colon"))
}

fn only_real() -> bool {
    env::var_os("OSC_TEST_GPU").is_some_and(|which| which == "real")
}

fn is_rank() -> bool {
    env::var_os("OSC_TEST_LAUNCH").is_some()
}
