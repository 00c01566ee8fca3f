//! An operation whose buffers may be on a device, from its checks to its choice of way.

use super::pipeline::{self, Sides};
use super::{Device, classify};
use crate::path::transfer::Transfer;
use crate::raw::target::Target;
use crate::raw::{Completion, Need, Operation, Shape, Window};
use crate::{Path, Result};

impl Operation {
    /// Lets the operation's buffers be memory of any kind, which the call that issues it finds out
    /// by [`classify`]. Each buffer is of one kind throughout.
    ///
    /// If one is on a device, that call returns only when it is done with them all. If none is, the
    /// operation goes on as if it had not been marked.
    #[inline]
    #[must_use]
    pub fn in_any_memory(self) -> Self {
        Self { in_any_memory: true, ..self }
    }
}

impl Window {
    /// [`perform`](Self::perform), with its contract, for buffers of any kind.
    #[inline(never)]
    pub(crate) unsafe fn perform_in_any_memory<'w>(
        &'w self,
        operation: Operation,
        shape: Shape<'_>,
        target: &'w Target,
        place @ (displacement, _): (usize, usize),
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let (transfers, whole) = target.transfers(operation, shape, displacement)?;
        let mut transfers = transfers.peekable();
        // With a layout, the buffer's own address may lie outside its memory.
        let first = transfers.peek().copied();
        let sides = first.as_ref().map_or(Ok(Sides::default()), sides_of)?;
        let Some((first, device)) = first.zip(sides.source.or(sides.result)) else {
            let operation = Operation { in_any_memory: false, ..operation };
            // SAFETY: the buffers are on the host, and the caller vouches for them.
            return unsafe { self.perform(operation, shape, target, place, completion) };
        };
        self.admit(target, Need::Write)?;
        let remote = target.route.device.as_ref().filter(|_| first.action.kernel().is_none());
        if let Some(mapping) = remote.and_then(|remote| remote.mapping(device)) {
            self.runtime.stats.count_operation(Path::Direct);
            // SAFETY: the transfers have been checked, and the caller vouches for their buffer.
            return unsafe { mapping.copy_on_device(&self.runtime, transfers) };
        }
        // SAFETY: as above, and the pipeline keeps each chunk's slots until its request has ended.
        unsafe {
            pipeline::run(&self.runtime, transfers, sides, |chunk| {
                self.request_part(chunk, whole.clone(), target).map(Some)
            })
        }
    }
}

fn sides_of(transfer: &Transfer) -> Result<Sides> {
    let device = |used: bool, buffer: *const u8| -> Result<Option<Device>> {
        if used { Ok(classify(buffer)?.device()) } else { Ok(None) }
    };
    Ok(Sides {
        source: device(transfer.action.operands() != 0, transfer.source)?,
        result: device(transfer.action.fetches(), transfer.result)?,
    })
}
