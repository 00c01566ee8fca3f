//! Building the stand-in drivers, for these tests and for osc-bench's.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Once;
use std::{fs, io};

/// Each one, with its sources and the file names that the library looks for first.
const STAND_INS: [(&str, &[&str], &[&str]); 3] = [
    ("cuda", &["gpu.c", "cuda.c", "cuda_kernels.c", "cuda_virtual.c"], &["libcuda.so.1"]),
    ("rocm", &["gpu.c", "rocm.c"], &["libamdhip64.so.7", "libhsa-runtime64.so.1"]),
    ("ucx", &["ucx.c"], &["preload.so"]),
];

/// Where the dynamic loader finds `cuda`, `rocm` or `ucx`, once they are built.
pub fn folder(backend: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins").join(backend)
}

/// Builds them, once in each process. `root` is that of the repository.
pub fn build(root: &Path) {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        for (backend, sources, names) in STAND_INS {
            let sources = sources.iter().map(|it| root.join("tests/device/drivers").join(it));
            build_one(sources, backend, names).expect(backend);
        }
    });
}

fn build_one(
    sources: impl Iterator<Item = PathBuf>,
    backend: &str,
    names: &[&str],
) -> io::Result<()> {
    // Another run's ranks may have the last build loaded, so it is replaced and not rewritten.
    let (folder, scratch) = (folder(backend), folder(backend).join(process::id().to_string()));
    fs::create_dir_all(&scratch)?;
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-pthread", "-O1", "-g", "-Wall", "-Wextra", "-Werror"]);
    cc.args(sources);
    let output = cc.arg("-o").arg(scratch.join(names[0])).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    names[1..].iter().try_for_each(|alias| symlink(names[0], scratch.join(alias)))?;
    names.iter().try_for_each(|name| fs::rename(scratch.join(name), folder.join(name)))?;
    fs::remove_dir(scratch)
}
