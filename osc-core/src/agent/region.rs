//! Registered memory, and the one way to touch it.
//!
//! 1. The memory is valid until [`Region::revoke`] returns.
//! 2. Every access holds `is_open` for reading, for the copy of one frame, and waits for nothing.
//! 3. Every access checks its own bounds, whatever has been checked before.

#![allow(unsafe_code)]

use parking_lot::RwLock;

use super::cursor::{Cursor, Entry};
use super::frame::{Refusal, Span};
use super::token::Key;
use crate::memory::reduction::Kernel;
use crate::memory::segment::Base;
use crate::memory::{lock_free, racy};

pub(crate) struct Region {
    pub key: Key,
    base: Base,
    is_open: RwLock<bool>,
}

impl Region {
    /// # Safety
    ///
    /// Until it is revoked, `key.len` bytes at `base` are valid, for writing too if the key says so.
    pub unsafe fn new(base: *mut u8, key: Key) -> Self {
        Self { key, base: Base(base), is_open: RwLock::new(true) }
    }

    pub fn is_writable(&self) -> bool {
        self.key.is_writable != 0
    }

    /// Waits for the copies that are under way, and lets no other begin.
    pub fn revoke(&self) {
        *self.is_open.write() = false;
    }

    #[inline(always)]
    pub(super) fn contains(&self, span: Span) -> bool {
        self.key.len.checked_sub(span.len).is_some_and(|last| span.offset <= last)
    }

    #[inline(always)]
    fn at(&self, span: Span) -> *mut u8 {
        assert!(self.contains(span), "a list is checked before it is used");
        self.base.0.wrapping_add(span.offset)
    }

    /// Fills `into` with the next bytes of `list`, unless it is revoked.
    pub(super) fn gather(
        &self,
        (list, cursor): (&[impl Entry], &mut Cursor),
        mut into: &mut [u8],
    ) -> Option<()> {
        let is_open = self.is_open.read();
        is_open.then(|| {
            cursor.advance(list, into.len(), |span, later| {
                racy::prefetch_to_read(self.base.0.wrapping_add(later));
                let to = into.split_off_mut(..span.len).unwrap_or_default();
                // SAFETY: the span is in the region, which is open, and `to` is no longer.
                unsafe { racy::load(self.at(span), to.as_mut_ptr(), to.len()) };
            });
        })
    }

    /// The reverse, for a region that is writable.
    pub(super) fn scatter(
        &self,
        (list, cursor): (&[impl Entry], &mut Cursor),
        mut data: &[u8],
    ) -> Option<()> {
        let is_open = self.is_open.read();
        (*is_open && self.is_writable()).then(|| {
            cursor.advance(list, data.len(), |span, later| {
                racy::prefetch(self.base.0.wrapping_add(later));
                let from = data.split_off(..span.len).unwrap_or_default();
                // SAFETY: the span is in the region, which is open and writable, and `from` is no longer.
                unsafe { racy::store(from.as_ptr(), self.at(span), from.len()) };
            });
        })
    }

    /// Updates the word at `span` with the processor's own atomics, and returns its old value.
    pub(super) fn update(
        &self,
        kernel: &Kernel,
        span: Span,
        operands: &[u8; 16],
    ) -> Result<[u8; 8], Refusal> {
        let (is_open, at, mut old) = (self.is_open.read(), self.at(span), [0; 8]);
        if !(*is_open && self.is_writable()) {
            return Err(Refusal::Revoked);
        }
        if span.len != kernel.size() || !lock_free::is_word(kernel, at) {
            return Err(Refusal::NotWord);
        }
        // SAFETY: it is a word of the region, which is open and writable. A kernel for a word has
        // at most two operands, of at most 8 bytes.
        unsafe { lock_free::update(kernel, Some(old.as_mut_ptr()), at, operands.as_ptr()) };
        Ok(old)
    }
}
