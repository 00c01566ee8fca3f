//! Carrying out a transfer on memory that is mapped here, for an origin or for the receiver.

#![allow(unsafe_code)]

use super::target::Target;
use crate::Result;
use crate::error::error;
use crate::memory::control::Control;
use crate::memory::racy;
use crate::memory::reduction::Kernel;
use crate::memory::stripe::{STRIPE, Stripe};
use crate::memory::transfer::{Action, Descriptor, Position, Span, Transfer};
use crate::runtime::Runtime;
use crate::runtime::wait::Wait;
use crate::sys::fence;

/// Carries out a contiguous action on `len` bytes at `at`, which is `offset` into the window, if
/// that is quick: an update must lie in one stripe that is free. `rank` is this one, in the world.
///
/// # Safety
///
/// `at` is valid for `len` bytes, and `source` and `result` as the action needs.
#[inline(always)]
pub(crate) unsafe fn try_at_once(
    action: Action,
    (source, result): (*const u8, *mut u8),
    (at, offset, len): (*mut u8, usize, usize),
    control: impl FnOnce() -> (Control, u32),
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        match action {
            Action::Put => racy::copy(source, at, len),
            Action::Get => racy::load(at, result, len),
            Action::Update(kernel) | Action::Fetch(kernel) => {
                let (control, rank) = control();
                // If both are in another core's cache, the element then travels while the lock does.
                racy::prefetch(at);
                let stripe = control.stripes().at(offset);
                let count = if len == kernel.size() { 1 } else { len / kernel.size() };
                if offset % STRIPE + len > STRIPE
                    || count * kernel.size() != len
                    || !stripe.try_lock(rank)
                {
                    return false;
                }
                update(kernel, action.fetches().then_some(result), at, source, count);
                stripe.unlock();
            }
        }
    }
    true
}

/// Carries out a transfer that was checked against `target`, waiting for any stripe that is taken.
#[inline(never)]
pub(crate) fn issue(runtime: &Runtime, target: &Target, transfer: Transfer) -> Result<()> {
    let control = target.control.as_ref().filter(|_| !target.memory.0.is_null());
    let locker =
        (control.ok_or_else(|| error!(Flavor, "the target is not mapped"))?, target.origin);
    let mut position = Position::default();
    // SAFETY: the transfer is in the target's memory, which is mapped.
    while let Err(stripe) = unsafe { apply(&transfer, target.memory.0, locker, &mut position) } {
        let holder = || stripe.holder().into_iter().collect();
        let wait = Wait::new(runtime, "the end of an atomic update", &holder).without_doorbell();
        wait.until(|| stripe.holder().is_none())?;
    }
    Ok(())
}

/// Carries out `transfer` from `position` on, or stops at a stripe that is taken and returns it.
/// `base` is where the window's offset 0 would be.
///
/// # Safety
///
/// `base` is that of the memory that the transfer was checked against.
pub(crate) unsafe fn apply<'c>(
    transfer: &Transfer,
    base: *mut u8,
    (control, rank): (&'c Control, u32),
    position: &mut Position,
) -> Result<(), &'c Stripe> {
    let Descriptor { action, target, source, source_stride, result, result_stride } = **transfer;
    let Some(kernel) = action.kernel() else {
        let window = base.wrapping_add(target.offset);
        let (from, to) = match action {
            Action::Put => ((source, source_stride), (window, target.stride)),
            _ => ((window.cast_const(), target.stride), (result, result_stride)),
        };
        // SAFETY: the caller's promise.
        unsafe { racy::copy_strided(from, to, target.block, target.count) };
        if action.fetches() {
            fence::after_read();
        }
        return Ok(());
    };
    while position.index < target.count && target.block != 0 {
        let part = transfer.part(*position, 0, 1);
        let (offset, rest) = (part.target.offset, target.block - position.within);
        let (first, last) = (offset / STRIPE, (offset + rest - kernel.size()) / STRIPE);
        let held = control.stripes().take(first..last + 1, rank)?;
        let count = rest.min((first + held.len()) * STRIPE - offset).div_ceil(kernel.size());
        let result = action.fetches().then_some(part.result);
        // SAFETY: the part lies within the transfer, for which the caller vouches.
        unsafe { update(kernel, result, base.wrapping_add(offset), part.source, count) };
        drop(held);
        position.advance(&Span::contiguous(offset, count * kernel.size()), target.block);
    }
    Ok(())
}

/// Updates `count` elements, whose stripes are held.
#[inline(always)]
unsafe fn update(
    kernel: &Kernel,
    result: Option<*mut u8>,
    at: *mut u8,
    source: *const u8,
    count: usize,
) {
    // SAFETY: the caller vouches for `count` elements at each pointer.
    unsafe {
        if let Some(result) = result {
            racy::load(at, result, count * kernel.size());
        }
        (kernel.apply)(at, source, count);
    }
}
