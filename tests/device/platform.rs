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
    pub has_kernels: bool,
}

/// Each back end, with the file that a machine has if it has such a GPU.
const BACKENDS: [(Backend, &str); 2] =
    [(Backend::Cuda, "/dev/nvidiactl"), (Backend::Rocm, "/dev/kfd")];

impl Platform {
    /// The stand-ins, and then the real drivers that have a GPU: CUDA's without kernels and with.
    pub fn all() -> impl Iterator<Item = Self> {
        let present = BACKENDS.into_iter().filter(|(_, file)| Path::new(file).exists());
        let both = |(backend, _)| {
            [false, true].map(|has_kernels| Self { backend, is_real: true, has_kernels })
        };
        let real = Vec::from_iter(
            present.flat_map(both).filter(|it| !it.has_kernels || it.backend == Backend::Cuda),
        );
        assert!(!only_real() || !real.is_empty(), "OSC_TEST_GPU=real, but there is no GPU");
        Self::stand_ins().chain(real)
    }

    /// CUDA's has the kernels, and ROCm's does without.
    pub fn stand_ins() -> impl Iterator<Item = Self> {
        let all = BACKENDS.map(|(backend, _)| Self {
            backend,
            is_real: false,
            has_kernels: backend == Backend::Cuda,
        });
        all.into_iter().filter(|_| !only_real())
    }

    pub fn cuda_stand_in() -> impl Iterator<Item = Self> {
        Self::stand_ins().filter(|it| it.backend == Backend::Cuda)
    }

    /// Has the dynamic loader of the job's ranks find this driver.
    pub fn adopt(self, job: &Job) -> Job {
        if !is_rank() {
            eprintln!("on {self:?}");
        }
        let job = job.clone().env("OSC_GPU_KERNELS", if self.has_kernels { "1" } else { "" });
        if self.is_real {
            return job;
        }
        if !is_rank() {
            stand_ins::build(Path::new(env!("CARGO_MANIFEST_DIR")));
        }
        search_first(job, &stand_ins::folder(&self.backend.to_string().to_lowercase()))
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

/// The same on the stand-ins alone, for a test that needs their counts or their faults.
#[track_caller]
pub fn on_stand_ins(job: Job, body: impl Fn(&World, Device) -> Result<()>) {
    Platform::stand_ins().for_each(|platform| platform.run(&job, &body));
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
