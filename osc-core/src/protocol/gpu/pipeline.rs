//! Carrying out transfers whose buffers are on a device, chunk by chunk through pinned memory.
//!
//! While one chunk is copied from the device, those before it travel, and the one before those is
//! copied to the device.

#![allow(unsafe_code)]

use std::iter;

use smallvec::SmallVec;

use super::pool::{DEPTH, Lease};
use super::slot::Chunk;
use crate::Result;
use crate::completion::Pending;
use crate::memory::transfer::{Position, Transfer};
use crate::protocol::pools::Pools;
use crate::sys::gpu::Device;

/// The most bytes in a chunk: enough to hide the cost of a driver call, and still to fit a cache.
const CHUNK: usize = 256 << 10;

/// The devices that a transfer's buffers are on. `None` is the host.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Sides {
    pub source: Option<Device>,
    pub result: Option<Device>,
}

/// A chunk that is under way.
struct Flight {
    number: usize,
    /// As the caller gave it.
    part: Transfer,
    /// The same, with slots in place of device memory.
    staged: Transfer,
    request: Option<Pending>,
}

struct Pipeline {
    /// Oldest first. Declared before the lanes, so that after an error the requests end first.
    flights: SmallVec<[Flight; DEPTH]>,
    source: Option<Lease>,
    result: Option<Lease>,
}

/// Has `carry` carry out each chunk of `transfers`, in order, on host memory alone. It returns a
/// request unless it is done with that memory. On return, of an error too, no buffer is in use.
///
/// # Safety
///
/// The transfers' buffers are on the devices that `sides` names.
pub(crate) unsafe fn run(
    pools: &Pools,
    transfers: impl Iterator<Item = Transfer>,
    sides: Sides,
    mut carry: impl FnMut(Transfer) -> Result<Option<Pending>>,
) -> Result<()> {
    let lease = |side: Option<Device>| side.map(|it| Lease::take(pools, it)).transpose();
    let (source, result) = (lease(sides.source)?, lease(sides.result)?);
    let mut pipeline = Pipeline { flights: SmallVec::new(), source, result };
    for (number, part) in transfers.flat_map(chunks).enumerate() {
        if pipeline.flights.len() == DEPTH - 1 {
            pipeline.land_oldest()?;
        }
        // SAFETY: the caller vouches for the buffers, and the lanes are drained before it is back.
        let next = unsafe { pipeline.stage(number, part) }?;
        pipeline.launch_newest(&mut carry)?;
        pipeline.flights.push(next);
    }
    pipeline.launch_newest(&mut carry)?;
    while !pipeline.flights.is_empty() {
        pipeline.land_oldest()?;
    }
    pipeline.result.as_mut().map_or(Ok(()), |lane| lane.drain())
}

impl Pipeline {
    /// The chunk that had these slots has landed.
    unsafe fn stage(&mut self, number: usize, part: Transfer) -> Result<Flight> {
        let (mut staged, span) = (*part, part.target);
        if let Some(lane) = &mut self.source {
            let block = span.block * part.action.operands();
            let chunk = Chunk::Device((part.source.cast_mut(), part.source_stride));
            // SAFETY: the caller's promise.
            staged.source = unsafe { lane.slot(number).stage(chunk, block, span.count) }?;
            staged.source_stride = block as isize;
        }
        if let Some(lane) = &mut self.result {
            // SAFETY: the caller's promise.
            staged.result =
                unsafe { lane.slot(number).stage(Chunk::Blank, span.block, span.count) }?;
            staged.result_stride = span.block as isize;
        }
        // SAFETY: the slots are not reused before the chunk's request has ended.
        Ok(Flight { number, part, staged: unsafe { Transfer::new(staged) }, request: None })
    }

    fn launch_newest(
        &mut self,
        carry: impl FnOnce(Transfer) -> Result<Option<Pending>>,
    ) -> Result<()> {
        let Some(flight) = self.flights.last_mut() else { return Ok(()) };
        self.source.as_mut().map_or(Ok(()), |lane| lane.slot(flight.number).wait())?;
        flight.request = carry(flight.staged)?;
        Ok(())
    }

    fn land_oldest(&mut self) -> Result<()> {
        let Flight { number, part, request, .. } = self.flights.remove(0);
        request.map_or(Ok(()), |mut request| request.wait())?;
        let Some(lane) = &mut self.result else { return Ok(()) };
        // SAFETY: `run`'s caller vouches for the result, and the request has filled the slot.
        unsafe { lane.slot(number).upload((part.result, part.result_stride)) }
    }
}

/// Cuts a transfer into parts of whole elements, none longer than a chunk.
fn chunks(transfer: Transfer) -> impl Iterator<Item = Transfer> {
    let (span, mut at) = (transfer.target, Position::default());
    let most = CHUNK - CHUNK % transfer.action.granule();
    iter::from_fn(move || {
        let blocks_left = span.count.checked_sub(at.index).filter(|&left| left != 0)?;
        let block = most.min(span.block - at.within);
        let count = if block == span.block { blocks_left.min(most / block) } else { 1 };
        let part = transfer.part(at, block, count);
        at.advance(&part.target, span.block);
        Some(part)
    })
}
