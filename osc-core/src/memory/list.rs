//! An index list: one action on single elements anywhere in a window.

#![allow(unsafe_code)]

use bytemuck::Pod;

use super::transfer::{Action, Descriptor, Transfer};

/// An index as a program gives it, or as a batch holds it.
pub(crate) trait Index: Pod {
    fn get(self) -> usize;
}

impl Index for usize {
    #[inline(always)]
    fn get(self) -> usize {
        self
    }
}

impl Index for [u8; 4] {
    #[inline(always)]
    fn get(self) -> usize {
        u32::from_ne_bytes(self) as usize
    }
}

impl Index for [u8; 8] {
    #[inline(always)]
    fn get(self) -> usize {
        usize::from_ne_bytes(self)
    }
}

/// An action on the elements, of `size` bytes, that `indices` number.
#[derive(Clone, Copy)]
pub(crate) struct ListDescriptor<'i, I> {
    pub action: Action,
    pub size: usize,
    pub indices: &'i [I],
    /// One operand for each index, a stride of `size` apart, or with a stride of 0 one for all.
    pub source: *const u8,
    pub source_stride: usize,
    pub result: *mut u8,
}

/// A [`ListDescriptor`] that has been checked.
#[derive(Clone, Copy, derive_more::Deref)]
pub(crate) struct List<'i, I>(ListDescriptor<'i, I>);

impl<'i, I: Index> List<'i, I> {
    /// # Safety
    ///
    /// Each element is as [`Transfer::new`] requires, and takes at most one operand.
    #[inline]
    pub unsafe fn new(descriptor: ListDescriptor<'i, I>) -> Self {
        Self(descriptor)
    }

    /// All but the first `count` elements.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        Self(ListDescriptor {
            indices: &self.0.indices[count..],
            source: self.source.wrapping_add(count * self.source_stride),
            result: self.result.wrapping_add(count * self.size),
            ..self.0
        })
    }

    /// The first `count` elements, or all if it has no more.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self(ListDescriptor { indices: &self.0.indices[..count.min(self.indices.len())], ..self.0 })
    }

    /// A transfer for each element from the one numbered `first` on.
    #[inline]
    pub fn transfers(self, first: usize) -> impl Iterator<Item = Transfer> + use<'i, I> {
        (first..self.indices.len()).map(move |at| {
            let ListDescriptor { action, size, indices, source, result, .. } = self.skip(at).0;
            let element =
                Descriptor::contiguous(action, (source, result), indices[0].get() * size, size);
            // SAFETY: `new`'s caller vouches for each element.
            unsafe { Transfer::new(element) }
        })
    }
}

/// Whether all `indices` are below `len`. It has no branch, so that it vectorises.
#[inline]
pub(crate) fn are_below<I: Index>(indices: &[I], len: usize) -> bool {
    // Below 2^63, which `len` is, an index is less exactly if the difference is negative.
    let signs =
        indices.iter().fold(usize::MAX, |all, it| all & it.get().wrapping_sub(len) & !it.get());
    (signs as isize) < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_index_at_or_past_the_end_is_found_whatever_its_size() {
        let most = isize::MAX as usize;
        for len in [0, 1, 100, most] {
            for index in [0, 1, 99, 100, most - 1, most, most + 1, most + 50, usize::MAX] {
                assert_eq!(are_below(&[index], len), index < len, "{index} of {len}");
                assert_eq!(are_below(&[0, index, 0], len), index < len, "{index} of {len}");
            }
        }
    }
}
