//! A stream that the library uses and does not own.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use super::Device;
use super::driver::{Move, SUCCESS};
use super::handles::{COMPLETE, Event};
use crate::Result;
use crate::error::ensure;

/// A stream of the program's: a `CUstream`, `cudaStream_t` or `hipStream_t`.
///
/// An operation can start [after](crate::device::After) its work, and it can
/// [wait for](Self::wait_for) one. Both are refused while it is being captured into a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    device: Device,
    handle: usize,
}

impl Stream {
    /// The default stream of `device`, which on CUDA is the legacy one.
    pub fn default_of(device: Device) -> Self {
        Self { device, handle: 0 }
    }

    /// Wraps a driver's handle.
    ///
    /// # Safety
    ///
    /// It is a stream of `device`'s primary context, and stays so during each call that is given it.
    pub unsafe fn from_raw(device: Device, handle: *mut c_void) -> Self {
        Self { device, handle: handle.expose_provenance() }
    }

    /// The driver's handle.
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Its GPU.
    pub fn device(self) -> Device {
        self.device
    }

    /// Has this thread wait for all its work. After an error, too, none of that is running.
    pub fn synchronize(self) -> Result<()> {
        self.check_not_captured().and_then(|()| self.wait())
    }

    pub(super) fn wait(self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.device.call(COMPLETE, |calls| unsafe { (calls.wait_for_stream)(self.as_raw()) })
    }

    /// Starts a copy.
    ///
    /// # Safety
    ///
    /// Both sides stay valid until it has completed.
    pub(crate) unsafe fn copy(self, blocks: Move) -> Result<()> {
        let (current, Move { from, to, block, count }) = (self.device.enter()?, blocks);
        // SAFETY: the device is current, and the caller vouches for both sides.
        let start = |blocks| unsafe { current.driver.copy(blocks, self.as_raw()) };
        // A driver takes rows that ascend without overlapping, up to some pitch of its own.
        if count > 1 && from.1.min(to.1) >= block as isize && start(blocks) == SUCCESS {
            return Ok(());
        }
        (0..count as isize).try_for_each(|index| {
            let [from, to] =
                [from, to].map(|(first, stride)| first.wrapping_offset(index * stride));
            current.check("start a copy", start(Move::block(from, to, block)))
        })
    }

    /// Starts to fill `len` bytes with zeros.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub(crate) unsafe fn zero(self, memory: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.call("clear memory", |it| unsafe { (it.fill)(memory, 0, len, self.as_raw()) })
    }

    /// An event that follows the work that it has now.
    pub(crate) fn end(self) -> Result<Event> {
        self.check_not_captured()?;
        let event = Event::new(self.device)?;
        event.record(self).map(|()| event)
    }

    /// Asking leaves a capture intact, whatever the answer.
    pub(crate) fn check_not_captured(self) -> Result<()> {
        let (device, mut status) = (self.device, 0);
        // SAFETY: the stream is alive, and the result valid.
        device.call("use a stream", |it| unsafe {
            (it.capture_status)(self.as_raw(), &mut status)
        })?;
        ensure!(
            status == 0,
            Device,
            "the stream of {device} is being captured, and a graph cannot hold a transfer"
        );
        Ok(())
    }
}
