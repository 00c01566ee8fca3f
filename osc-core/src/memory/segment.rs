//! Zeroed mappings, private or shared among the processes of one node.
//!
//! A shared one is a nameless file that the others open through `/proc`. Only its user can, and it
//! ends with its last mapping, so nothing outlives a job however the job ends.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FlockOperation, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Flock, FlockType, Resource};

use crate::Result;
use crate::error::{ensure, error};

/// The file behind a shared [`Segment`].
pub(crate) struct SharedFile(File);

/// What another process needs to find a [`SharedFile`], and to know that it has.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FileId {
    pub pid: u32,
    descriptor: RawFd,
    device: u64,
    inode: u64,
}

/// A process that has proved to be a rank, and its folder of descriptors, which no later process
/// with its id inherits. Not having to look first takes a tenth off the time to make a window.
pub(crate) struct KnownProcess {
    pid: u32,
    descriptors: OwnedFd,
}

impl SharedFile {
    pub fn create() -> Result<(Self, FileId)> {
        let create = || -> io::Result<_> {
            let file = File::from(rustix::fs::memfd_create("osc", MemfdFlags::CLOEXEC)?);
            rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
            let (facts, pid, descriptor) = (file.metadata()?, std::process::id(), file.as_raw_fd());
            Ok((Self(file), FileId { pid, descriptor, device: facts.dev(), inode: facts.ino() }))
        };
        create().map_err(|why| error!(Resource, "cannot make shared memory: {why}"))
    }

    /// One to hand to a process that need not trust this one. It can never shrink.
    pub fn sealed() -> Result<Self> {
        let file = rustix::fs::memfd_create("osc", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .and_then(|file| rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file));
        file.map(|it| Self(it.into()))
            .map_err(|why| error!(Resource, "cannot make shared memory: {why}"))
    }

    /// Takes such a file, and no other: one that shrank would be the end of whoever has mapped it.
    pub fn from_sealed(file: OwnedFd) -> Option<Self> {
        rustix::fs::fcntl_get_seals(&file)
            .ok()?
            .contains(SealFlags::SHRINK)
            .then(|| Self(file.into()))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Opens another process's file. In a container, `/proc` may give that process's id to a
    /// stranger, and even opening a stranger's file can disturb it. So this looks first, unless the
    /// process is the one that is `known`, which it is afterwards.
    pub fn open(id: FileId, known: &mut Option<KnownProcess>) -> Result<Self> {
        let (folder, name) = (format!("/proc/{}/fd", id.pid), id.descriptor.to_string());
        let open_in = |folder: &OwnedFd, access: OFlags| {
            let file = rustix::fs::openat(folder, &name, access | OFlags::CLOEXEC, Mode::empty())?;
            let facts = rustix::fs::fstat(&file)?;
            let is_it = (facts.st_dev, facts.st_ino) == (id.device, id.inode);
            is_it
                .then(|| File::from(file))
                .ok_or_else(|| io::Error::other("it is another process's file"))
        };
        let mut open = || {
            if let Some(it) = known.as_ref().filter(|it| it.pid == id.pid) {
                return open_in(&it.descriptors, OFlags::RDWR);
            }
            let descriptors =
                rustix::fs::open(&folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            open_in(&descriptors, OFlags::PATH)?;
            open_in(
                &known.insert(KnownProcess { pid: id.pid, descriptors }).descriptors,
                OFlags::RDWR,
            )
        };
        open()
            .map(Self)
            .map_err(|why| error!(Resource, "cannot open shared memory {folder}/{name}: {why}"))
    }

    /// Sets the file's length, on which all its users must agree, and maps it.
    pub fn map(&self, len: usize) -> Result<Segment> {
        // Past this limit the kernel answers with a fatal signal, not an error.
        let limit = rustix::process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        ensure!(len as u64 <= limit, Resource, "{len} bytes of shared memory exceed ulimit -f");
        let sized = self.0.set_len(len as u64);
        sized.map_err(|why| error!(Resource, "cannot make {len} bytes of shared memory: {why}"))?;
        Segment::new(len, |options| options.map_raw(&self.0))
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

/// A page-aligned mapping.
///
/// It comes and goes through the C library, which memmap2 calls, never by a system call of our own. UCX hooks those
/// functions, and would otherwise go on using the old pages' registration for the next mapping at
/// this address.
pub(crate) struct Segment(MmapRaw);

impl Segment {
    pub fn private(len: usize) -> Result<Self> {
        Self::new(len, |options| options.map_anon().map(MmapRaw::from))
    }

    fn new(len: usize, map: impl FnOnce(&MmapOptions) -> io::Result<MmapRaw>) -> Result<Self> {
        map(MmapOptions::new().len(len)).map(Self).map_err(|why| {
            error!(Resource, "cannot map {len} bytes of memory (check ulimit -v): {why}")
        })
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}

/// Where some window memory starts.
#[derive(Clone, Copy)]
pub(crate) struct Base(pub *mut u8);

// SAFETY: it is only an address, and window memory may be used from any thread.
unsafe impl Send for Base {}
// SAFETY: as above.
unsafe impl Sync for Base {}

/// A `T` that fills a [`SharedFile`].
pub(crate) struct Mapped<T>(Segment, PhantomData<T>);

impl<T: Zeroable + Sync> Mapped<T> {
    pub fn new(file: &SharedFile) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "a mapping is aligned only to a page") };
        Ok(Self(file.map(size_of::<T>())?, PhantomData))
    }

    #[inline]
    pub fn get(&self) -> &T {
        // SAFETY: the segment is aligned, large enough, and began as zeros.
        unsafe { &*self.0.base().cast() }
    }
}
