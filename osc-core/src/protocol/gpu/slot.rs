//! A staging buffer, and the one rule about it: it is not rewritten, resized or freed while a copy
//! uses it. The slot itself knows of that copy, so the rule holds whichever thread has it next.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::Result;
use crate::completion::{Mark, Source, Token};
use crate::memory::racy;
use crate::runtime::Runtime;
use crate::runtime::worker::Worker;
use crate::sys::gpu::handles::{Event, Memory, Stream};
use crate::sys::gpu::{Move, Rows};

/// What a slot starts with. It holds any batch, so that a window's owner never has to grow one.
const FIRST_CAPACITY: usize = 64 << 10;

/// Where a chunk comes from.
#[derive(Clone, Copy)]
pub(super) enum Chunk {
    /// Host memory, which is copied at once.
    Host(Rows),
    /// Device memory, which has arrived once the slot is idle.
    Device(Rows),
    /// Nowhere yet: the caller will fill the buffer.
    Blank,
}

/// An event that follows a slot's latest copy. Every mark stands for that.
struct LatestCopy(Event, Arc<Runtime>);

impl Source for LatestCopy {
    fn runtime(&self) -> &Arc<Runtime> {
        &self.1
    }

    fn peer(&self) -> Option<(&Worker, usize)> {
        None
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        self.0.has_passed()
    }

    fn wait(&self, _: Mark) -> Result<()> {
        self.0.wait()
    }
}

pub(super) struct Slot {
    buffer: Memory,
    capacity: usize,
    /// The bytes in a block of the chunk that is staged, and how many it has, packed.
    shape: (usize, usize),
    event: Arc<LatestCopy>,
    /// The copy to or from the buffer, until it has been seen to complete.
    copy: Option<Token>,
    stream: Arc<Stream>,
}

impl Slot {
    pub fn new(runtime: &Arc<Runtime>, stream: Arc<Stream>) -> Result<Self> {
        let (device, capacity) = (stream.device(), FIRST_CAPACITY);
        let (buffer, event) = (
            Memory::pinned(device, capacity)?,
            Arc::new(LatestCopy(Event::new(device)?, runtime.clone())),
        );
        Ok(Self { buffer, capacity, shape: (0, 0), event, copy: None, stream })
    }

    /// Stages a chunk of `count` blocks of `block` bytes in place of the last, and returns where
    /// they are, packed. It is the only way to the buffer's memory and the only place that grows it.
    ///
    /// # Safety
    ///
    /// The chunk is valid, and on a device stays so until the slot is idle. Whoever had the pointer
    /// to the last chunk is done with it.
    pub unsafe fn stage(&mut self, chunk: Chunk, block: usize, count: usize) -> Result<*mut u8> {
        self.wait()?;
        if block * count > self.capacity {
            let capacity = (block * count).next_power_of_two();
            (self.buffer, self.capacity) =
                (Memory::pinned(self.stream.device(), capacity)?, capacity);
        }
        self.shape = (block, count);
        // SAFETY: the caller vouches for the chunk, and the buffer is idle and large enough.
        unsafe {
            match chunk {
                Chunk::Host((from, stride)) => {
                    racy::copy_strided((from, stride), self.packed(), block, count)
                }
                Chunk::Device(from) => self.start(from, self.packed())?,
                Chunk::Blank => {}
            }
        }
        Ok(self.buffer.base())
    }

    /// Starts to copy the staged chunk to device memory.
    ///
    /// # Safety
    ///
    /// `to` is valid until the slot is idle, and nothing writes the chunk any more.
    pub unsafe fn upload(&mut self, to: Rows) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(self.packed(), to) }
    }

    /// Whether its copy has completed, without waiting.
    pub fn is_idle(&mut self) -> Result<bool> {
        if self.copy.as_ref().map_or(Ok(false), Token::is_complete)? {
            self.copy = None;
        }
        Ok(self.copy.is_none())
    }

    /// Waits until it is idle, as it also is after an error.
    pub fn wait(&mut self) -> Result<()> {
        self.copy.take().map_or(Ok(()), |copy| copy.wait())
    }

    fn packed(&self) -> Rows {
        (self.buffer.base(), self.shape.0 as isize)
    }

    unsafe fn start(&mut self, from: Rows, to: Rows) -> Result<()> {
        let (block, count) = self.shape;
        // SAFETY: the caller vouches for one side, and the buffer stays until the slot is idle.
        unsafe { self.stream.copy(Move { from, to, block, count }) }?;
        self.event.0.record(&self.stream)?;
        self.copy = Some(Token::new(self.event.clone(), Mark::default()));
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
