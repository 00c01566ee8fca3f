//! What a link's two sides say to each other. A message holds whole frames, each a head and a body.
//!
//! | from the origin, for each transfer in turn | from the owner, in the same order |
//! |---|---|
//! | `Begin`, with the notification's payload | |
//! | `List`s of spans, until there are as many as it said | |
//! | for a write, `Data` until the spans are full | for a read, `Data` |
//! | or, in place of the rest, `Cancel` | `Done` |

use bytemuck::{Pod, Zeroable};

use super::token::Secret;
use crate::error::error;
use crate::{Error, Result, wire};

/// The most pieces in a transfer. The owner keeps a whole list, in order to check it first.
pub(crate) const MOST_PIECES: usize = 1 << 22;
/// The most bytes in a notification, so that its frame fits in a message of any transport.
pub(crate) const LONGEST_PAYLOAD: usize = 4096;

pub(super) mod kind {
    pub const BEGIN: u32 = 1;
    pub const LIST: u32 = 2;
    pub const DATA: u32 = 3;
    pub const CANCEL: u32 = 4;
    pub const DONE: u32 = 5;
}

pub(super) mod action {
    pub const WRITE: u16 = 1;
    pub const READ: u16 = 2;
    /// It has one span, which is its word.
    pub const UPDATE: u16 = 3;
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Begin {
    pub region: u64,
    pub secret: Secret,
    pub spans: u32,
    pub action: u16,
    pub kernel: u16,
    pub notifies: u64,
    pub operands: [u8; 16],
}

/// Some bytes of a region.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Done {
    /// 0, or a [`Refusal`].
    pub refusal: u64,
    /// What an update found.
    pub old: [u8; 8],
}

/// Why an owner has not carried out a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Revoked = 1,
    ReadOnly,
    Range,
    NotWord,
    TooManyNotifications,
    Cancelled,
    Device,
}

impl Refusal {
    /// The error that a [`Done`] stands for.
    pub fn error(code: u64) -> Error {
        match code {
            1 => error!(Token, "the region has been revoked, or the token's key is not its key"),
            2 => error!(ReadOnly, "the region is read-only"),
            3 => error!(Range, "a piece is outside the region"),
            4 => error!(Argument, "an atomic needs an aligned word of 4 or 8 bytes"),
            5 => error!(Resource, "the owner has too many notifications that it has not taken"),
            6 => error!(Cancelled, "the transfer was cancelled"),
            7 => error!(Device, "the owner could not reach the region's GPU"),
            _ => garbled("an unknown refusal"),
        }
    }
}

/// The error that ends a link whose peer has sent `what`.
#[cold]
pub(super) fn garbled(what: &str) -> Error {
    error!(Protocol, "sent {what}")
}

const HEAD: usize = size_of::<[u32; 2]>();

/// Takes the first frame off `message`, and returns its kind and its body.
#[inline]
pub(super) fn take<'a>(message: &mut &'a [u8]) -> Result<(u32, &'a [u8])> {
    let head = wire::take::<[u32; 2]>(message);
    head.and_then(|[kind, len]| Some((kind, message.split_off(..len as usize)?)))
        .ok_or_else(|| garbled("part of a frame"))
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

    /// The longest body that there is room for, if there is room for a frame.
    #[inline]
    pub fn room(&self) -> Option<usize> {
        (self.bytes.len() - self.len).checked_sub(HEAD)
    }

    /// Adds a frame that there is room for, unless `fill` fails to give it a body of `len` bytes.
    #[inline]
    pub fn frame(
        &mut self,
        (kind, len): (u32, usize),
        fill: impl FnOnce(&mut [u8]) -> Option<()>,
    ) -> Option<()> {
        let (head, body) = self.bytes[self.len..][..HEAD + len].split_at_mut(HEAD);
        head.copy_from_slice(bytemuck::bytes_of(&[kind, len as u32]));
        fill(body).map(|()| self.len += HEAD + len)
    }

    /// Adds a frame of a `head` and a `tail`, if there is room.
    #[inline]
    pub fn push(&mut self, kind: u32, head: &impl Pod, tail: &[u8]) -> Option<()> {
        let len = size_of_val(head) + tail.len();
        self.room().filter(|&room| room >= len)?;
        self.frame((kind, len), |body| {
            let (front, back) = body.split_at_mut(size_of_val(head));
            front.copy_from_slice(bytemuck::bytes_of(head));
            back.copy_from_slice(tail);
            Some(())
        })
    }
}
