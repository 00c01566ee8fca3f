//! What the origin's side of an operation can be, and the checks of its length.

use super::Element;
use crate::error::ensure;
use crate::raw::{Layouts, Operation};
use crate::{Layout, Result};

/// A buffer that an operation can read: a slice, array, `Vec` or boxed slice of `T`, or with the
/// `device` feature a GPU's.
pub trait Source<T>: sealed::Readable<T> {}

/// A buffer that an operation can write.
pub trait Destination<T>: Source<T> + sealed::Writable<T> {}

/// A buffer that a [`Request`](crate::Request) can own, because its contents stay where they are
/// when it moves: a `Vec<T>`, or a GPU's buffer.
pub trait OwnedBuffer<T>: Destination<T> + Send + 'static {}

pub(crate) mod sealed {
    use crate::raw::Operation;

    pub trait Readable<T> {
        fn elements(&self) -> *const [T];

        /// Says of an operation on these elements what kind of memory they are.
        #[inline(always)]
        fn mark(operation: Operation) -> Operation {
            operation
        }
    }

    pub trait Writable<T> {
        fn elements_mut(&mut self) -> *mut [T];
    }
}

macro_rules! readable {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Source<T> for $type {}

        impl<T: Element, $($generics)*> sealed::Readable<T> for $type {
            #[inline(always)]
            fn elements(&self) -> *const [T] {
                &self[..]
            }
        }
    )*};
}

macro_rules! writable {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        readable!([$($generics)*] $type);

        impl<T: Element, $($generics)*> Destination<T> for $type {}

        impl<T: Element, $($generics)*> sealed::Writable<T> for $type {
            #[inline(always)]
            fn elements_mut(&mut self) -> *mut [T] {
                &mut self[..]
            }
        }
    )*};
}

readable!([] & [T]);
writable!([] [T], [const N: usize] [T; N], [] Vec<T>, [] Box<[T]>, [] &mut [T]);

impl<T: Element> OwnedBuffer<T> for Vec<T> {}

/// A put from `data`, and the elements that it may read.
#[inline(always)]
pub(super) fn put_from<T, B: Source<T> + ?Sized>(data: &B) -> (Operation, *const [T]) {
    let elements = data.elements();
    (B::mark(Operation::put(elements.cast())), elements)
}

/// A get into `into`, and the elements that it may write.
#[inline(always)]
pub(super) fn get_into<T, B: Destination<T> + ?Sized>(into: &mut B) -> (Operation, *const [T]) {
    let elements = into.elements_mut();
    (B::mark(Operation::get(elements.cast())), elements)
}

#[inline(always)]
pub(super) fn bytes<T>(elements: *const [T]) -> usize {
    elements.len() * size_of::<T>()
}

/// The layouts of an operation on `buffer`, if `origin` lies within it.
pub(super) fn layouts<'a, T>(
    buffer: *const [T],
    origin: &'a Layout,
    target: &'a Layout,
) -> Result<Layouts<'a>> {
    let (bounds, len) = (origin.bounds(1), buffer.len());
    ensure!(
        bounds.start >= 0 && bounds.end <= len as i128,
        Range,
        "elements {bounds:?} are outside a buffer of {len}"
    );
    Ok(Layouts::new(origin, target).in_units_of(size_of::<T>()))
}

#[inline]
pub(super) fn check_same_len<T>(data: *const [T], old: *const [T]) -> Result<()> {
    let (data, old) = (data.len(), old.len());
    ensure!(data == old, Argument, "{data} operands cannot give {old} old values");
    Ok(())
}
