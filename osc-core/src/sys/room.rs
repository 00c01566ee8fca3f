//! How much more memory can be filled before the kernel kills a process for it.
//!
//! Pages are taken when they are first touched, long after a mapping has succeeded.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The files and fields of one version of the memory controller.
struct Controller {
    /// Its name in `/proc/self/cgroup`, and its folder in `/sys/fs/cgroup`.
    name: &'static str,
    limit: &'static str,
    /// The fields of `memory.stat` that the kernel cannot reclaim, as it can its caches.
    in_use: [&'static str; 2],
    /// The limit on swap, or in version 1 on memory and swap together.
    swap_limit: &'static str,
}

static CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        limit: "memory.max",
        in_use: ["anon ", "shmem "],
        swap_limit: "memory.swap.max",
    },
    Controller {
        name: "memory",
        limit: "memory.limit_in_bytes",
        in_use: ["total_rss ", "total_shmem "],
        swap_limit: "memory.memsw.limit_in_bytes",
    },
];

/// Version 1 writes "no limit" as a number above this.
const UNLIMITED: usize = 1 << 62;

/// The control groups that limit this process's memory, the tightest first.
pub(crate) struct Cgroups(Vec<(usize, &'static Controller, PathBuf)>);

impl Cgroups {
    pub fn of_process() -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::find(Path::new("/sys/fs/cgroup"), &memberships)
    }

    /// A container may have its own group mounted as the root, whose path then leads nowhere.
    fn find(root: &Path, memberships: &str) -> Self {
        let mut limited = Vec::new();
        for line in memberships.lines() {
            let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            for controller in CONTROLLERS.iter().filter(|it| names.split(',').any(|n| n == it.name))
            {
                let groups = Path::new(path.trim_start_matches('/')).ancestors();
                for folder in groups.map(|group| root.join(controller.name).join(group)) {
                    let limit = number(&folder, controller.limit).filter(|&it| it < UNLIMITED);
                    limited.extend(limit.map(|limit| (limit, controller, folder)));
                }
            }
        }
        limited.sort_by_key(|group| group.0);
        Self(limited)
    }

    /// The tightest limit, as it was when they were found.
    pub fn limit(&self) -> Option<usize> {
        self.0.first().map(|group| group.0)
    }

    /// Equal for the processes of a machine that share the tightest limit. It is 0 without one.
    pub fn id(&self) -> u64 {
        self.0.first().and_then(|(.., folder)| fs::metadata(folder).ok()).map_or(0, |it| it.ino())
    }

    /// The bytes that are left under the limits, if there are any.
    pub fn room(&self) -> Option<usize> {
        let room_in = |(_, controller, folder): &(usize, &Controller, PathBuf)| {
            let limit = number(folder, controller.limit)?;
            let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
            let in_use: usize = controller.in_use.iter().filter_map(|it| field(&stat, it)).sum();
            let swap_limit = number(folder, controller.swap_limit).unwrap_or(usize::MAX);
            let swap_limit =
                swap_limit.saturating_sub(if controller.name.is_empty() { 0 } else { limit });
            let swap = swap_limit.min(meminfo(["SwapFree:"]).unwrap_or(0));
            Some((limit + swap).saturating_sub(in_use))
        };
        self.0.iter().filter_map(room_in).min()
    }
}

/// The bytes that this machine has available.
pub(crate) fn on_machine() -> Option<usize> {
    meminfo(["MemAvailable:", "SwapFree:"])
}

/// The sum of these fields, in bytes.
fn meminfo<const N: usize>(names: [&str; N]) -> Option<usize> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    names.into_iter().map(|name| Some(field(&info, name)? << 10)).sum()
}

/// The number after `name`, on the line that starts with it.
pub(super) fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

fn number(folder: &Path, file: &str) -> Option<usize> {
    field(&fs::read_to_string(folder.join(file)).ok()?, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(memberships: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Cgroups::find(root.path(), memberships).room()
    }

    #[test]
    fn the_limit_of_a_job_counts_for_its_tasks_and_the_page_cache_does_not() {
        let files = [
            ("job/task/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.swap.max", "0\n"),
            ("job/memory.stat", "anon 450\nfile 400\nshmem 50\n"),
        ];
        assert_eq!(room("0::/job/task\n", &files), Some(500));
        assert_eq!(room("0::/another\n", &files), None);
    }

    #[test]
    fn a_container_under_version_1_finds_its_limit_at_the_root() {
        let mut files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.memsw.limit_in_bytes", "1000\n"),
            ("memory/memory.stat", "rss 1\ntotal_cache 100\ntotal_rss 200\n"),
        ];
        let memberships = "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/\n";
        assert_eq!(room(memberships, &files), Some(800));
        files[0].1 = "9223372036854771712\n";
        assert_eq!(room(memberships, &files), None);
    }
}
