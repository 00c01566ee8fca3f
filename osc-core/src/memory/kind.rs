//! The kinds of memory that a rank's part of a window can be.

use parking_lot::RwLock;

use super::regions::Regions;
use super::segment::Base;
use super::transfer::{Action, Span};
use crate::Result;

/// One rank's memory in a window.
pub(crate) enum Memory {
    /// One range that the processor can touch.
    Host { base: Base, len: usize },
    /// The regions of a dynamic window.
    Dynamic(RwLock<Regions>),
    /// One range that only a [`QueuedMemory`] can touch.
    Queued { len: usize },
}

/// Memory that is reached by asynchronous copies, as a GPU's is. Transfers are numbered from 0, and
/// take effect in that order. No method waits, but dropping it waits for the copies in progress.
pub(crate) trait QueuedMemory: Send {
    /// Queues a transfer whose span is in this memory. An update is atomic against all others.
    fn push(&mut self, action: Action, span: Span, operands: &[u8]);

    /// The number that the next transfer will have.
    fn pushed(&self) -> usize;

    /// Starts the copies that can start, and notes those that have ended.
    fn advance(&mut self) -> Result<()>;

    /// How many transfers have taken effect.
    fn completed(&self) -> usize;

    /// What a transfer that has completed found in the memory.
    fn take_fetched(&mut self, number: usize) -> Vec<u8>;
}
