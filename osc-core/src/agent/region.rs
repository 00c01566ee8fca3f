//! Registered memory, and the one way to touch it.
//!
//! 1. The memory is valid until [`Region::revoke`] returns.
//! 2. Every access holds `is_open` for reading, for the copy of one frame, and waits for nothing.
//! 3. Every access checks its own bounds, whatever has been checked before.
//! 4. On a GPU, an access only starts its copy, and a revocation waits for those that have started.

#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::RwLock;

use super::cursor::{Cursor, Entry};
use super::frame::{Refusal, Span};
use super::gpu::{Flow, Gpu};
use super::token::Key;
use crate::Error;
use crate::memory::reduction::Kernel;
use crate::memory::segment::Base;
use crate::memory::{lock_free, racy};

pub(crate) struct Region {
    pub key: Key,
    base: Base,
    pub gpu: Option<Arc<Gpu>>,
    is_open: RwLock<bool>,
}

/// How far a transfer has come with a region.
#[derive(Default)]
pub(super) struct Progress {
    cursor: Cursor,
    flow: Flow,
}

impl Region {
    /// # Safety
    ///
    /// Until it is revoked, `key.len` bytes at `base` are valid, for writing too if the key says so.
    /// They are on `gpu`, or else on the host.
    pub unsafe fn new(base: *mut u8, key: Key, gpu: Option<Arc<Gpu>>) -> Self {
        Self { key, gpu, base: Base(base), is_open: RwLock::new(true) }
    }

    pub fn is_writable(&self) -> bool {
        self.key.is_writable != 0
    }

    /// Waits for the copies that are under way, and lets no other begin.
    pub fn revoke(&self) {
        *self.is_open.write() = false;
        self.settle();
    }

    /// The same for regions whose copies keep their order among themselves, and 0 on the host.
    pub fn stream(&self) -> usize {
        self.gpu.as_ref().map_or(0, |gpu| Arc::as_ptr(gpu).addr())
    }

    /// Waits for the copies that a GPU has been given.
    pub(super) fn settle(&self) {
        self.gpu.as_ref().inspect(|gpu| gpu.settle());
    }

    /// Why an access has failed, if not for a revocation.
    pub(super) fn failure(&self) -> Option<Error> {
        self.gpu.as_ref().filter(|_| *self.is_open.read())?.failure()
    }

    pub(super) fn refusal(&self) -> Refusal {
        self.failure().map_or(Refusal::Revoked, |_| Refusal::Device)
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

    fn walk<'a>(
        &'a self,
        (list, cursor): (&'a [impl Entry], &'a mut Cursor),
    ) -> impl FnMut(usize, &mut dyn FnMut(*mut u8, usize)) + 'a {
        move |len, each| cursor.advance(list, len, |span, _| each(self.at(span), span.len))
    }

    /// How many of the `left` bytes of `list` can be gathered now. A GPU has to pack them first.
    #[inline]
    pub(super) fn prepare(
        &self,
        (list, Progress { cursor, flow }): (&[impl Entry], &mut Progress),
        left: usize,
    ) -> Option<usize> {
        let Some(gpu) = &self.gpu else { return Some(left) };
        let is_open = self.is_open.read();
        // SAFETY: the spans are in the region, which is open, and a revocation settles.
        is_open.then(|| unsafe { gpu.pack(flow, left, &mut self.walk((list, cursor))) })?
    }

    /// Whether all that has been scattered is in the region.
    #[inline]
    pub(super) fn has_landed(&self, progress: &Progress) -> Option<bool> {
        self.gpu.as_ref().map_or(Some(true), |gpu| gpu.has_unpacked(&progress.flow))
    }

    /// Fills `into` with the next bytes of `list`, which are prepared, unless it is revoked.
    pub(super) fn gather(
        &self,
        (list, Progress { cursor, flow }): (&[impl Entry], &mut Progress),
        mut into: &mut [u8],
    ) -> Option<()> {
        let is_open = self.is_open.read();
        if let Some(gpu) = self.gpu.as_ref() {
            return is_open.then(|| gpu.take(flow, into))?;
        }
        is_open.then(|| {
            cursor.advance(list, into.len(), |span, later| {
                racy::prefetch_to_read(self.base.0.wrapping_add(later));
                let to = into.split_off_mut(..span.len).unwrap_or_default();
                // SAFETY: the span is in the region, which is open, and `to` is no longer.
                unsafe { racy::load(self.at(span), to.as_mut_ptr(), to.len()) };
            });
        })
    }

    /// The reverse, for a region that is writable. The list has `rest` more bytes after `data`.
    pub(super) fn scatter(
        &self,
        (list, Progress { cursor, flow }): (&[impl Entry], &mut Progress),
        (mut data, rest): (&[u8], usize),
    ) -> Option<()> {
        let is_open = self.is_open.read();
        let may_write = *is_open && self.is_writable();
        if let Some(gpu) = self.gpu.as_ref() {
            // SAFETY: the spans are in the region, which is open and writable, and a revocation settles.
            return may_write.then(|| unsafe {
                gpu.unpack(flow, (data, rest), &mut self.walk((list, cursor)))
            })?;
        }
        may_write.then(|| {
            cursor.advance(list, data.len(), |span, later| {
                racy::prefetch(self.base.0.wrapping_add(later));
                let from = data.split_off(..span.len).unwrap_or_default();
                // SAFETY: the span is in the region, which is open and writable, and `from` is no longer.
                unsafe { racy::store(from.as_ptr(), self.at(span), from.len()) };
            });
        })
    }

    /// Updates the word at `span` and returns its old value. On the host that is by the processor's atomics.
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
        if let Some(gpu) = &self.gpu {
            // SAFETY: it is a word of the region, which is open and writable.
            return unsafe { gpu.update(kernel, at, operands) }.ok_or(Refusal::Device);
        }
        // SAFETY: it is a word of the region, which is open and writable. A kernel for a word has
        // at most two operands, of at most 8 bytes.
        unsafe { lock_free::update(kernel, Some(old.as_mut_ptr()), at, operands.as_ptr()) };
        Ok(old)
    }
}
