//! Zeroed mappings, private or shared among the processes of one node.
//!
//! A shared one is a nameless file that the others open through `/proc`. Only its user can, and it
//! ends with its last mapping, so nothing outlives a job however the job ends.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use rustix::fs::{FlockOperation, MemfdFlags, Mode};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Flock, FlockType, Resource};

use crate::Result;
use crate::error::{ensure, error};

/// Sizes from here up are checked against the memory that is free.
const LARGE: usize = 64 << 20;

/// The file behind a shared [`Segment`].
pub(crate) struct SharedFile(File);

impl SharedFile {
    pub fn create() -> Result<Self> {
        let made = rustix::fs::memfd_create("osc", MemfdFlags::CLOEXEC)
            .and_then(|file| rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR).map(|()| file));
        let file = made.map_err(|why| error!(Resource, "cannot make shared memory: {why}"))?;
        Ok(Self(file.into()))
    }

    /// Opens the file that process `pid` holds as `descriptor`.
    pub fn open(pid: u32, descriptor: i32) -> Result<Self> {
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(&path);
        file.map(Self).map_err(|why| error!(Resource, "cannot open shared memory {path}: {why}"))
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    /// Sets the file's length, on which all its users must agree, and maps it.
    pub fn map(&self, len: usize) -> Result<Segment> {
        check_room(len)?;
        // Past this limit the kernel answers with a fatal signal, not an error.
        let limit = rustix::process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        ensure!(len as u64 <= limit, Resource, "{len} bytes of shared memory exceed ulimit -f");
        let sized = self.0.set_len(len as u64);
        sized.map_err(|why| error!(Resource, "cannot make {len} bytes of shared memory: {why}"))?;
        // SAFETY: the kernel picks the address, so no existing mapping changes.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, &self.0, 0) };
        Segment::new(base, len)
    }

    /// Marks the file as held until this process ends or closes it. A child does not inherit that.
    pub fn hold(&self) -> Result<()> {
        rustix::fs::fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive)
            .map_err(|why| error!(Resource, "cannot lock shared memory: {why}"))
    }

    /// Whether the process that called [`hold`](Self::hold) has ended.
    pub fn is_abandoned(&self) -> bool {
        let holder = rustix::process::fcntl_getlk(&self.0, &Flock::from(FlockType::WriteLock));
        matches!(holder, Ok(None))
    }
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A page-aligned mapping.
pub(crate) struct Segment {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a segment only owns the mapping; those who use its pointer answer for the contents.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    pub fn private(len: usize) -> Result<Self> {
        check_room(len)?;
        // SAFETY: the kernel picks the address, so no existing mapping changes.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Self::new(base, len)
    }

    fn new(mapped: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let base = mapped.map_err(|why| error!(Resource, "cannot map {len} bytes: {why}"))?;
        let base = NonNull::new(base.cast()).ok_or_else(|| error!(Resource, "mapped at null"))?;
        Ok(Self { base, len })
    }

    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever points into it is dropped with its owner.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Refuses what could be mapped but never filled: pages are taken when first touched, and by then
/// the kernel's only answer is to kill a process.
fn check_room(len: usize) -> Result<()> {
    if len >= LARGE
        && let Some(free) = available_memory()
    {
        ensure!(
            len <= free,
            Resource,
            "{len} bytes are wanted, but this node has {free} available"
        );
    }
    Ok(())
}

fn available_memory() -> Option<usize> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |name: &str| -> Option<usize> {
        info.lines()
            .find_map(|line| line.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) * 1024)
}
