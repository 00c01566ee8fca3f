//! An operation whose buffers may be on a GPU: it is checked as a whole, and then copied by the GPU
//! or issued in parts that are staged through the host.

#![allow(unsafe_code)]

use std::iter;

use super::dispatch::{Pieces, dispatch};
use super::issue;
use super::operation::{Operation, Shape, check_elements};
use super::pieces;
use super::unfinished::{Unfinished, Until};
use crate::Result;
use crate::memory::transfer::{Descriptor, Transfer};
use crate::protocol::gpu::pipeline::{self, Sides};
use crate::protocol::select;
use crate::protocol::target::Target;
use crate::settings::Path;
use crate::sync::epochs::{Epochs, Need};
use crate::sys::gpu::classify;

/// [`issue::issue`], with its contract, for buffers of any kind.
#[inline(never)]
pub(super) unsafe fn issue<'w>(
    epochs: &'w Epochs,
    operation: Operation,
    shape: Shape<'_>,
    target: &'w Target,
    displacement: usize,
    until: Until<'_, 'w>,
) -> Result<()> {
    let Operation { action, source, result, .. } = operation;
    let (one, many, whole) = match shape {
        Shape::Contiguous(len) => {
            check_elements(action, len)?;
            let offset = target.locate(displacement, 0..len as i128)?;
            let only = Descriptor::contiguous(action, (source, result), offset, len);
            ((len != 0).then_some(only), None, offset..offset + len)
        }
        Shape::Layouts(layouts) => match layouts.place(action, target, displacement)? {
            Some((offset, whole)) => (None, Some(pieces::zip(operation, layouts, offset)), whole),
            None => (None, None, 0..0),
        },
    };
    let mut pieces = one.into_iter().chain(many.into_iter().flatten()).peekable();
    // With a layout, the buffer's own address may lie outside its memory.
    let sides = pieces.peek().map_or(Ok(Sides::default()), sides_of)?;
    let Some(device) = sides.source.or(sides.result) else {
        let operation = Operation { in_any_memory: false, ..operation };
        // SAFETY: the buffers are on the host, and the caller vouches for them.
        return unsafe {
            issue::issue(epochs, operation, shape, target, (displacement, target.unit), until)
        };
    };
    epochs.admit(target, Need::Write)?;
    // SAFETY: they have been checked, the caller vouches for their buffers, and both ways below are
    // done with those on return.
    let (transfers, targets) = (pieces.map(|it| unsafe { Transfer::new(it) }), &epochs.targets);
    if let Some(mapping) = select::for_gpu_buffer(target, action, device) {
        targets.complete(target.channels().filter(|channel| channel.sender.keeps_order()))?;
        targets.runtime.stats.count_operation(Path::Direct);
        return mapping.copy_on_device(&targets.pools, transfers);
    }
    // SAFETY: `sides` is that of these buffers. The pipeline keeps each chunk's slots until its
    // request has ended.
    unsafe {
        pipeline::run(&targets.pools, transfers, sides, |chunk| {
            let is_block = chunk.target.count == 1;
            let kind = (action, if is_block { Pieces::Block } else { Pieces::Layout });
            let issue = |until: Until<'_, 'w>| {
                dispatch(epochs, kind, iter::once(*chunk), whole.clone(), target, until)
            };
            Unfinished::request(targets, true, issue).map(Some)
        })
    }
}

fn sides_of(piece: &Descriptor) -> Result<Sides> {
    let device = |used: bool, buffer: *const u8| {
        if used { classify(buffer).map(|it| it.device()) } else { Ok(None) }
    };
    Ok(Sides {
        source: device(piece.action.operands() != 0, piece.source)?,
        result: device(piece.action.fetches(), piece.result)?,
    })
}
