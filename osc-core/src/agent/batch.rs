//! What a link carries: the [batches](codec) and replies of the aggregated protocol, several to a message.
//!
//! A window's batch goes to a handler that knows its memory. An agent's begins with a [`Head`] instead,
//! which names a region and has its key. A transfer is one or more batches in a row, and they are
//! answered in their order.

use bytemuck::{Pod, Zeroable};

use super::token::Secret;
use crate::error::error;
use crate::memory::transfer::{Action, Span};
use crate::protocol::aggregated::codec;
use crate::{Error, Result, wire};

/// The most bytes in a notification, so that its batch fits in a message of any transport.
pub(crate) const LONGEST_PAYLOAD: usize = 4096;

pub(super) mod flag {
    /// It begins a transfer.
    pub const FIRST: u16 = 1;
    /// It ends one, which has a notification if its first batch [`NOTIFIES`].
    pub const LAST: u16 = 2;
    pub const NOTIFIES: u16 = 4;
    /// The origin wants a reply.
    pub const ANSWERED: u16 = 8;
    /// The transfer changes the region.
    pub const WRITES: u16 = 16;
    /// Its operands, or what it fetches, are in a bounce buffer.
    pub const BOUNCED: u16 = 32;
    /// It asks for a bounce buffer for the region's GPU.
    pub const OFFER: u16 = 64;
}

/// A notification's payload follows it, and then the records.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    pub region: u64,
    pub secret: Secret,
    /// No piece of the whole transfer ends beyond this, so its first batch is refused if any would be.
    pub end: usize,
    pub records: u32,
    pub payload: u16,
    pub flags: u16,
    /// Which of the link's bounce buffers, and where in that its bytes start, packed.
    pub bounce: u32,
    pub within: u32,
}

impl Head {
    #[inline(always)]
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

/// The peer may still be changing its bytes, so each record is checked whenever it is read.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub head: Head,
    pub payload: &'a [u8],
    pub records: &'a [u8],
}

/// A put, a get or a fetch on one block that ends within its head's bound.
pub(super) struct Record<'a> {
    pub action: Action,
    pub span: Span,
    pub operands: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Takes the first one off `message`.
    #[inline]
    pub fn take(message: &mut &'a [u8]) -> Result<Self> {
        let head = wire::take::<Head>(message);
        let batch = head.filter(|it| usize::from(it.payload) <= LONGEST_PAYLOAD).and_then(|head| {
            let payload = message.split_off(..head.payload.into())?;
            Some(Self { head, payload, records: message.split_off(..head.records as usize)? })
        });
        batch.ok_or_else(|| garbled("part of a batch"))
    }

    /// Takes its next record, if it has one.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Record<'a>>> {
        if self.records.is_empty() {
            return Ok(None);
        }
        let (head, is_bounced) = (&self.head, self.head.has(flag::BOUNCED));
        let record = codec::pop_with(&mut self.records, &[], !is_bounced).map_err(garbled)?;
        let codec::Record::Transfer { action, span, extent, operands } = record else {
            return Err(garbled("a record that only a window takes"));
        };
        let is_allowed = match action {
            Action::Get => true,
            Action::Put => head.has(flag::WRITES),
            Action::Fetch(_) => head.has(flag::WRITES) && !is_bounced,
            Action::Update(_) => false,
        };
        match is_allowed && span.count == 1 && extent.end <= head.end {
            true => Ok(Some(Record { action, span, operands })),
            false => Err(garbled("a record that its batch's head does not cover")),
        }
    }
}

/// What a batch has fetched follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReplyHead {
    /// 0, or a [`Refusal`].
    pub refusal: u32,
    pub len: u32,
}

/// Why an owner has not carried out a batch, or any later one of its transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Revoked = 1,
    ReadOnly,
    Range,
    NotWord,
    TooManyNotifications,
    Device,
}

impl Refusal {
    /// The error that a [`ReplyHead`] stands for.
    pub fn error(code: u32) -> Error {
        match code {
            1 => error!(Token, "the region has been revoked, or the token's key is not its key"),
            2 => error!(ReadOnly, "the region is read-only"),
            3 => error!(Range, "a piece is outside the region"),
            4 => error!(Argument, "an atomic needs an aligned word of 4 or 8 bytes"),
            5 => error!(Resource, "the owner has too many notifications that it has not taken"),
            6 => error!(Device, "the owner could not reach the region's GPU"),
            _ => garbled("an unknown refusal"),
        }
    }
}

/// The error that ends a link whose peer has sent `what`.
#[cold]
pub(super) fn garbled(what: &str) -> Error {
    error!(Protocol, "sent a bad message: {what}")
}

/// A message that is being filled.
pub(super) struct Writer<'a> {
    bytes: &'a mut [u8],
    pub len: usize,
}

impl<'a> Writer<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: 0 }
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.bytes.len() - self.len
    }

    /// The most that a batch may fetch. A link's messages are as long one way as the other.
    #[inline]
    pub fn longest_reply(&self) -> usize {
        self.bytes.len() - size_of::<ReplyHead>()
    }

    /// Adds `len` bytes that there is room for, which the caller fills.
    #[inline(always)]
    pub fn extend(&mut self, len: usize) -> &mut [u8] {
        self.len += len;
        &mut self.bytes[self.len - len..self.len]
    }

    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) {
        self.extend(bytes.len()).copy_from_slice(bytes);
    }

    /// Fills bytes that have been added already.
    #[inline]
    pub fn write_at(&mut self, at: usize, head: &impl Pod) {
        self.bytes[at..][..size_of_val(head)].copy_from_slice(bytemuck::bytes_of(head));
    }
}
