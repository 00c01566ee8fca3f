//! What the origin's side of an operation can be.

use super::Element;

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
        fn mark(&self, operation: Operation) -> Operation {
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
