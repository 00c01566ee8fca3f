//! Sharing memory from `cuMemCreate`, such as PyTorch's expandable segments. A range of it may span
//! many allocations, each of which has a file descriptor.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process;

use super::Device;
use super::driver::{Access, Allocation, CudaCalls, SUCCESS, Status};
use crate::Result;
use crate::error::ensure;

const POSIX_FILE_DESCRIPTOR: u32 = 1;
const LOCATION_DEVICE: i32 = 1;
const READ_WRITE: i32 = 3;

/// Allocates `len` bytes, a multiple of 2 MiB. They last for as long as any process has the file or
/// a mapping of it, whatever becomes of the others.
pub(crate) fn create(device: Device, len: usize) -> Result<OwnedFd> {
    const PINNED: u32 = 1;
    let wanted = Allocation {
        kind: PINNED,
        handle_types: POSIX_FILE_DESCRIPTOR,
        location: [LOCATION_DEVICE, device.ordinal() as i32],
        ..Allocation::default()
    };
    let mut file = -1;
    // SAFETY: the results are valid, and the handle is live.
    device.call_cuda("allocate memory that has an exportable handle", |it| unsafe {
        with_handle(
            it,
            |handle| (it.create)(handle, len, &wanted, 0),
            |handle| (it.export)(&mut file, handle, POSIX_FILE_DESCRIPTOR, 0),
        )
    })?;
    // SAFETY: the driver has just opened it for the caller.
    Ok(unsafe { OwnedFd::from_raw_fd(file) })
}

/// The allocations that `range` lies in, which follow each other, and where it starts in the first.
pub(crate) fn export(
    device: Device,
    range: Range<usize>,
    has_descriptors: impl Fn() -> bool,
) -> Result<(Vec<(OwnedFd, usize)>, usize)> {
    let (mut files, mut at, mut offset) = (Vec::new(), range.start, None);
    while at < range.end {
        ensure!(
            has_descriptors(),
            Resource,
            "there are too few file descriptors to share all its allocations"
        );
        let (mut start, mut len, mut file) = (0, 0, -1);
        // SAFETY: the results are valid, the address is only looked up, and the handle is live.
        device.call_cuda("give an exportable handle for it", |it| unsafe {
            with_handle(
                it,
                |handle| (it.retain)(handle, at),
                |handle| match (it.mapping_at)(&mut start, &mut len, at) {
                    SUCCESS => (it.export)(&mut file, handle, POSIX_FILE_DESCRIPTOR, 0),
                    status => status,
                },
            )
        })?;
        // SAFETY: the driver has just opened it for the caller.
        files.push((unsafe { OwnedFd::from_raw_fd(file) }, len));
        ensure!(
            (start..start + len).contains(&at),
            Device,
            "{device} does not know where its allocation ends"
        );
        offset.get_or_insert(at - start);
        at = start + len;
    }
    Ok((files, offset.unwrap_or(0)))
}

/// Another process's allocations, one after another. They last for as long as this does.
pub(crate) struct Imported {
    device: Device,
    /// A forked child has a copy, which it must not release.
    process: u32,
    reserved: Range<usize>,
    /// The address and length of each that is mapped.
    mapped: Vec<(usize, usize)>,
}

impl Imported {
    /// Maps each of `files`, which have `len` bytes in all.
    pub fn new(
        device: Device,
        len: usize,
        files: impl Iterator<Item = Result<(OwnedFd, usize)>>,
    ) -> Result<Self> {
        const DOING: &str = "map a peer's memory";
        let mut start = 0;
        // SAFETY: the result is valid.
        device.call_cuda(DOING, |it| unsafe { (it.reserve)(&mut start, len, 0, 0, 0) })?;
        let mut this = Self {
            device,
            process: process::id(),
            reserved: start..start + len,
            mapped: Vec::new(),
        };
        let mut at = start;
        for file in files {
            let (file, len) = file?;
            // SAFETY: the file is open, and the driver checks it and that the range is reserved.
            device.call_cuda(DOING, |it| unsafe {
                let import =
                    |handle| (it.import)(handle, file.as_raw_fd() as usize, POSIX_FILE_DESCRIPTOR);
                with_handle(it, import, |handle| (it.map)(at, len, 0, handle, 0))
            })?;
            this.mapped.push((at, len));
            at += len;
        }
        let access: Access = [LOCATION_DEVICE, device.ordinal() as i32, READ_WRITE];
        // SAFETY: there is one description.
        device.call_cuda(DOING, |it| unsafe { (it.set_access)(start, len, &access, 1) })?;
        Ok(this)
    }

    pub fn address(&self) -> usize {
        self.reserved.start
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: these were mapped and reserved above, and whoever drops it has seen its copies end.
        let release = |it: &CudaCalls| unsafe {
            self.mapped.iter().for_each(|&(at, len)| _ = (it.unmap)(at, len));
            (it.unreserve)(self.reserved.start, self.reserved.len())
        };
        if self.process == process::id() {
            let _ = self.device.call_cuda("release something", release);
        }
    }
}

/// Has `get` make a handle, `work` with it, and releases it.
///
/// # Safety
///
/// If `get` succeeds, it has stored a handle that is the caller's to release.
unsafe fn with_handle(
    calls: &CudaCalls,
    get: impl FnOnce(*mut u64) -> Status,
    work: impl FnOnce(u64) -> Status,
) -> Status {
    let mut handle = 0;
    match get(&mut handle) {
        SUCCESS => {
            let status = work(handle);
            // SAFETY: the caller's promise.
            unsafe { (calls.release)(handle) };
            status
        }
        status => status,
    }
}
