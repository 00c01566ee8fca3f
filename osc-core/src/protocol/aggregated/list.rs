//! Index lists in batches. A record is a head, the indices, and then the operands, each packed.

#![allow(unsafe_code)]

use super::codec::{self, Flaw};
use super::reply::Fetch;
use super::sender::Sender;
use crate::Result;
use crate::memory::list::{self, Index, List, ListDescriptor};
use crate::memory::racy;
use crate::memory::transfer::Action;
#[cfg(any(test, fuzzing))]
use crate::memory::transfer::Span;
use crate::protocol::channel::Issuer;

/// The longest element of a list record, so that any batch has room for one.
pub(crate) const LONGEST_ELEMENT: usize = 256;

bitflags::bitflags! {
    /// How a list is packed.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Form: u8 {
        /// An index has 8 bytes, and not 4.
        const WIDE = 1;
        /// One operand serves all elements.
        const ONE_OPERAND = 2;
    }
}

impl Form {
    fn index_len(self) -> usize {
        if self.contains(Self::WIDE) { 8 } else { 4 }
    }

    /// How many operands `count` elements have.
    fn operands(self, action: Action, count: usize) -> usize {
        action.operands() * if self.contains(Self::ONE_OPERAND) { 1 } else { count }
    }
}

/// A list in a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packed<'a> {
    action: Action,
    form: Form,
    size: usize,
    indices: &'a [u8],
    operands: &'a [u8],
}

impl<'a> Packed<'a> {
    /// Takes what follows the head off `batch`, checking all that does not depend on the window.
    #[inline(never)]
    pub(super) fn take(
        batch: &mut &'a [u8],
        action: Action,
        form: Form,
        (count, size): (usize, usize),
    ) -> Result<Self, Flaw> {
        let is_element = action.kernel().is_none_or(|it| it.size() == size && it.operands < 2);
        if !(is_element && (1..=LONGEST_ELEMENT).contains(&size)) {
            return Err("a list is not of single elements");
        }
        let mut take = |len| batch.split_off(..len).ok_or("a list is cut short");
        let indices = take(count.saturating_mul(form.index_len()))?;
        let operands = take(form.operands(action, count) * size)?;
        Ok(Self { action, form, size, indices, operands })
    }

    pub fn is_wide(&self) -> bool {
        self.form.contains(Form::WIDE)
    }

    /// The bytes that it adds to the reply.
    pub fn fetched(&self) -> usize {
        usize::from(self.action.fetches()) * self.indices.len() / self.form.index_len() * self.size
    }

    /// Whether every element is in a window of `len` bytes.
    pub fn lies_within(&self, len: usize) -> bool {
        match self.is_wide() {
            true => list::are_below(self.indices.as_chunks::<8>().0, len / self.size),
            false => list::are_below(self.indices.as_chunks::<4>().0, len / self.size),
        }
    }

    /// Each element as a transfer with its operand, for the model.
    #[cfg(any(test, fuzzing))]
    pub(super) fn elements(self) -> impl Iterator<Item = (Action, Span, &'a [u8])> {
        let Self { action, form, size, indices, operands } = self;
        indices.chunks(form.index_len()).enumerate().map(move |(place, index)| {
            let index = index.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte));
            let skip = form.operands(action, place + 1).saturating_sub(1) * size;
            (action, Span::contiguous(index * size, size), &operands[skip..])
        })
    }

    /// # Safety
    ///
    /// `I` is as wide as its indices, it [lies within](Self::lies_within) the window that it is
    /// applied to, and `result` is valid for what it [fetches](Self::fetched).
    pub unsafe fn unpack<I: Index>(self, result: *mut u8) -> List<'a, I> {
        let Self { action, form, size, indices, operands } = self;
        let source_stride = if form.contains(Form::ONE_OPERAND) { 0 } else { size };
        let (indices, source) = (bytemuck::cast_slice(indices), operands.as_ptr());
        // SAFETY: the caller's promise, and `take` has found the operands.
        unsafe {
            List::new(ListDescriptor { action, size, indices, source, source_stride, result })
        }
    }
}

/// Adds a list to a channel's batches. The target's part has `len` bytes. The source is free on return.
pub(crate) fn append(
    sender: &Sender,
    mut list: List<'_, usize>,
    len: usize,
    issuer: Issuer,
) -> Result<()> {
    let (action, size, mut form) = (list.action, list.size, Form::empty());
    form.set(Form::WIDE, len / size > u32::MAX as usize);
    form.set(Form::ONE_OPERAND, list.source_stride == 0);
    let sent = form.index_len() + action.operands() * list.source_stride;
    let each = sent.max(usize::from(action.fetches()) * size);
    while !list.indices.is_empty() {
        let mut open = sender.open_batch(issuer)?;
        let (state, fetches) = open.parts();
        state.batch.grow(
            &sender.link.pools,
            size + each * list.indices.len(),
            sender.sizes.capacity,
        );
        let part = list.take(state.batch.room().saturating_sub(size) / each);
        let count = part.indices.len();
        if count != 0 {
            push(state.batch.end_record(), part, form);
            if action.fetches() {
                state.batch.fetched += count * size;
                fetches.push(Fetch::of_list(&part));
                sender.note_fetch();
            }
        }
        list = list.skip(count);
        if !list.indices.is_empty() {
            sender.transmit(&mut open, false);
        }
    }
    Ok(())
}

pub(super) fn push(batch: &mut Vec<u8>, list: List<'_, usize>, form: Form) {
    let count = list.indices.len();
    codec::push_list_head(batch, list.action, form, (count, list.size));
    match form.contains(Form::WIDE) {
        true => batch.extend_from_slice(bytemuck::cast_slice(list.indices)),
        false => batch.extend(list.indices.iter().flat_map(|&index| (index as u32).to_ne_bytes())),
    }
    let len = form.operands(list.action, count) * list.size;
    batch.reserve(len);
    // SAFETY: a list's source holds its operands. The room was reserved, and this fills it.
    unsafe {
        racy::copy(list.source, batch.spare_capacity_mut().as_mut_ptr().cast(), len);
        batch.set_len(batch.len() + len);
    }
}
