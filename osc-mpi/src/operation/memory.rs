//! Where the origin's buffers may be: on the host, or with the `device` feature on a GPU too.

use osc_core::Result;
use osc_core::raw::Operation;

#[inline(always)]
pub fn anywhere(operation: Operation) -> Operation {
    #[cfg(feature = "device")]
    let operation = operation.overlapping();
    operation
}

/// Fills `to` from one of the origin's buffers.
///
/// # Safety
///
/// `from` is valid for as many bytes.
#[inline(always)]
pub unsafe fn read(from: *const u8, to: &mut [u8]) -> Result<()> {
    #[cfg(feature = "device")]
    if osc_core::device::classify(from)?.device().is_some() {
        // SAFETY: the caller's promise.
        return unsafe { osc_core::device::DeviceSlice::from_raw_parts(from, to.len()) }
            .read(0, to);
    }
    // SAFETY: the caller's promise. A fixed size needs no call.
    unsafe {
        match to.len() {
            8 => from.copy_to_nonoverlapping(to.as_mut_ptr(), 8),
            len => from.copy_to_nonoverlapping(to.as_mut_ptr(), len),
        }
    }
    Ok(())
}

/// Stores `from` in one of the origin's buffers.
///
/// # Safety
///
/// `to` is valid for as many bytes.
pub unsafe fn write(from: &[u8], to: *mut u8) -> Result<()> {
    #[cfg(feature = "device")]
    if osc_core::device::classify(to)?.device().is_some() {
        // SAFETY: the caller's promise.
        return unsafe { osc_core::device::DeviceSlice::from_raw_parts_mut(to, from.len()) }
            .write(0, from);
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    Ok(())
}
