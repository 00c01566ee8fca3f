//! The transfers that wait for a window's device, which start and complete in the order pushed.
//!
//! An atomic is a copy from the device, the kernel on the staged bytes, and a copy back. All copies
//! share one stream, and none that overlaps an atomic starts between its two. That makes it atomic.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use rustc_hash::FxHashMap;

use super::pool::{DEPTH, Lease};
use super::slot::Chunk;
use crate::Result;
use crate::memory::kind::QueuedMemory;
use crate::memory::transfer::{Action, Span};
use crate::sys::gpu::Rows;

pub(super) struct Queue {
    lane: Lease,
    base: *mut u8,
    /// Those not yet complete. The first has the number `completed`, and `started` have a slot.
    jobs: VecDeque<Job>,
    completed: usize,
    started: usize,
    /// By the number of the transfer.
    fetched: FxHashMap<usize, Vec<u8>>,
}

// SAFETY: the pointers are to device memory, which any thread may use, and to the lane's slots.
unsafe impl Send for Queue {}

struct Job {
    action: Action,
    span: Span,
    operands: Vec<u8>,
    /// Where its slot receives the window's bytes, until they have been dealt with.
    reading: Option<*mut u8>,
}

impl Job {
    fn rows(&self, base: *mut u8) -> Rows {
        (base.wrapping_add(self.span.offset), self.span.stride)
    }

    fn extent(&self) -> Range<usize> {
        self.span.extent().unwrap_or(0..usize::MAX)
    }

    /// Whether it has yet to write back bytes that `other` may touch.
    fn holds_up(&self, other: &Self) -> bool {
        let (own, other) = (self.extent(), other.extent());
        let will_write = self.reading.is_some() && !self.operands.is_empty();
        will_write && own.start < other.end && other.start < own.end
    }
}

impl Queue {
    /// # Safety
    ///
    /// Every span that is pushed is valid from `base`, on the lane's device, while the queue lives.
    pub unsafe fn new(lane: Lease, base: *mut u8) -> Self {
        let (jobs, fetched) = Default::default();
        Self { lane, base, jobs, completed: 0, started: 0, fetched }
    }
}

impl QueuedMemory for Queue {
    fn push(&mut self, action: Action, span: Span, operands: &[u8]) {
        assert_eq!(operands.len(), span.bytes() * action.operands());
        self.jobs.push_back(Job { action, span, operands: operands.to_vec(), reading: None });
    }

    fn pushed(&self) -> usize {
        self.completed + self.jobs.len()
    }

    fn completed(&self) -> usize {
        self.completed
    }

    fn take_fetched(&mut self, number: usize) -> Vec<u8> {
        self.fetched.remove(&number).unwrap_or_default()
    }

    fn advance(&mut self) -> Result<()> {
        for index in 0..self.started {
            let Some(staged) = self.jobs[index].reading else { continue };
            if !self.lane.slot(self.completed + index).is_idle()? {
                break;
            }
            self.finish_reading(index, staged)?;
        }
        while self.started != 0
            && self.jobs[0].reading.is_none()
            && self.lane.slot(self.completed).is_idle()?
        {
            self.jobs.pop_front();
            (self.completed, self.started) = (self.completed + 1, self.started - 1);
        }
        while self.started < DEPTH
            && let Some(next) = self.jobs.get(self.started)
            && !self.jobs.range(..self.started).any(|job| job.holds_up(next))
        {
            self.start_next()?;
        }
        Ok(())
    }
}

impl Queue {
    fn start_next(&mut self) -> Result<()> {
        let job = &mut self.jobs[self.started];
        let slot = self.lane.slot(self.completed + self.started);
        let (window, Span { block, count, .. }) = (job.rows(self.base), job.span);
        // SAFETY: the span is valid, a put's operands are its blocks, packed, and the job that had
        // the slot has completed.
        unsafe {
            if let Action::Put = job.action {
                slot.stage(Chunk::Host((job.operands.as_mut_ptr(), block as isize)), block, count)?;
                slot.upload(window)?;
            } else {
                job.reading = Some(slot.stage(Chunk::Device(window), block, count)?);
            }
        }
        self.started += 1;
        Ok(())
    }

    /// Fetches and updates the bytes that have arrived at `staged`.
    fn finish_reading(&mut self, index: usize, staged: *mut u8) -> Result<()> {
        let (job, number) = (&mut self.jobs[index], self.completed + index);
        let len = job.span.bytes();
        job.reading = None;
        if job.action.fetches() {
            // SAFETY: the slot is idle, and holds the span, packed.
            self.fetched.insert(number, unsafe { slice::from_raw_parts(staged, len) }.to_vec());
        }
        let Some(kernel) = job.action.kernel().filter(|_| !job.operands.is_empty()) else {
            return Ok(());
        };
        // SAFETY: as above. The blocks are whole elements, each with its operands.
        unsafe {
            (kernel.apply)(staged, job.operands.as_ptr(), len / kernel.size());
            self.lane.slot(number).upload(job.rows(self.base))
        }
    }
}
