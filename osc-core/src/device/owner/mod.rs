//! This rank's part of a device window: it carries out the transfers that batches bring.
//!
//! Like all of the handler it never waits. A batch's transfers join a [`Queue`], and its reply is
//! held back until they are in device memory, while the next batches go ahead. A signal parks its
//! batch until all before it have completed.

mod queue;

use std::collections::VecDeque;
use std::ptr;

use parking_lot::Mutex;

use self::queue::Queue;
use super::pool::Lease;
use super::remote::Advert;
use super::{Device, classify, handles};
use crate::Result;
use crate::error::ensure;
use crate::path::transfer::{Action, Span};
use crate::runtime::message::{Address, Envelope};
use crate::runtime::port::Port;
use crate::runtime::{Cause, Runtime};

pub(crate) struct Owner {
    device: Device,
    address: usize,
    /// The start of the allocation, if that can give an IPC handle.
    allocation: Option<usize>,
    /// Locked only under the receive worker's lock. `None` once closed, or after a failure.
    work: Mutex<Option<Work>>,
}

struct Work {
    queue: Queue,
    replies: VecDeque<Reply>,
}

/// What a batch has left in the queue.
#[derive(Default)]
pub(crate) struct Backlog {
    /// The number of each transfer that fetches, and where its bytes go in the reply.
    fetches: Vec<(usize, usize)>,
    /// How many transfers must have completed before the signal that the batch has stopped at.
    before_signal: Option<usize>,
}

struct Reply {
    /// How many transfers must have completed before it is sent.
    after: usize,
    to: (Address, Envelope),
    bytes: Vec<u8>,
    backlog: Backlog,
}

impl Owner {
    /// The owner of `len` bytes at `base`, if they are on a device.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the owner is closed or dropped.
    pub unsafe fn of(runtime: &Runtime, base: *mut u8, len: usize) -> Result<Option<Self>> {
        let info = if len == 0 { return Ok(None) } else { classify(base)? };
        let Some(device) = info.device else { return Ok(None) };
        let address = base.expose_provenance();
        if let Some((start, size)) = info.allocation {
            let rest = size - (address - start);
            ensure!(len <= rest, Argument, "{device} has {rest} bytes at {base:p}, not {len}");
        }
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::new(Lease::take(runtime, device)?, base) };
        let work = Mutex::new(Some(Work { queue, replies: VecDeque::new() }));
        Ok(Some(Self { device, address, allocation: info.allocation.map(|it| it.0), work }))
    }

    pub(super) fn place(&self) -> (Device, usize) {
        (self.device, self.address)
    }

    /// What other ranks map the memory by, if it is `wanted` and the driver allows it.
    pub fn advert(&self, wanted: bool) -> Vec<u8> {
        let advert = self.allocation.filter(|_| wanted).and_then(|start| {
            let handle = handles::export(self.device, ptr::with_exposed_provenance_mut(start))
                .inspect_err(|why| tracing::debug!("staging through the host, since {why}"))
                .ok()?;
            let (offset, backend) = ((self.address - start) as u64, self.device.backend() as u64);
            Some(bytemuck::bytes_of(&Advert { handle, offset, backend }).to_vec())
        });
        advert.unwrap_or_default()
    }

    /// Takes a record that has been checked. What it fetches belongs at `fetch_at` in the reply.
    pub fn push(
        &self,
        (action, span): (Action, Span),
        operands: &[u8],
        fetch_at: usize,
        backlog: &mut Backlog,
    ) {
        let Some(Work { queue, .. }) = &mut *self.work.lock() else { return };
        // Blocks that overlap must each see the update of the one before.
        let one_by_one = action.kernel().is_some() && span.stride.unsigned_abs() < span.block;
        let (parts, count) = if one_by_one { (span.count, 1) } else { (1, span.count) };
        let each = operands.len() / parts;
        for index in 0..parts {
            if action.fetches() {
                backlog.fetches.push((queue.pushed(), fetch_at + index * span.block));
            }
            let offset = span.offset.wrapping_add_signed(span.stride * index as isize);
            queue.push(action, Span { offset, count, ..span }, &operands[index * each..][..each]);
        }
    }

    /// Whether all that was queued when the batch came to its signal has completed.
    pub fn has_caught_up(&self, backlog: &mut Backlog) -> bool {
        let Some(Work { queue, .. }) = &*self.work.lock() else { return false };
        let before = backlog.before_signal.take().unwrap_or(queue.pushed());
        backlog.before_signal = (queue.completed() < before).then_some(before);
        backlog.before_signal.is_none()
    }

    /// Sends the reply to a batch, once the batch's transfers have completed.
    pub fn answer(&self, port: &Port, to: (Address, Envelope), bytes: Vec<u8>, backlog: Backlog) {
        if let Some(Work { queue, replies }) = &mut *self.work.lock() {
            replies.push_back(Reply { after: queue.pushed(), to, bytes, backlog });
        }
        self.advance(port);
    }

    /// Starts the copies that can start, and sends the replies that are due. The origins cannot be
    /// told which of their operations a failing device has lost, so that ends the job.
    pub fn advance(&self, port: &Port) {
        let mut work = self.work.lock();
        let Some(Work { queue, replies }) = &mut *work else { return };
        if let Err(error) = queue.advance() {
            port.runtime.fail(port.runtime.topology.rank, Cause::Device, &error.to_string());
            *work = None;
            return;
        }
        while replies.front().is_some_and(|reply| reply.after <= queue.completed())
            && let Some(Reply { to: (to, envelope), mut bytes, backlog, .. }) = replies.pop_front()
        {
            for (number, at) in backlog.fetches {
                let fetched = queue.take_fetched(number);
                bytes[at..][..fetched.len()].copy_from_slice(&fetched);
            }
            if envelope.wants_answer() {
                port.send(to, envelope, &mut bytes);
            }
            port.recycle(bytes);
        }
    }

    /// Whether [`advance`](Self::advance) has more to do. No message will say when.
    pub fn is_busy(&self) -> bool {
        self.work.lock().as_ref().is_some_and(|it| it.queue.completed() < it.queue.pushed())
    }

    /// Waits for the copies that have started, and starts no more.
    pub fn close(&self) {
        self.work.lock().take();
    }
}
