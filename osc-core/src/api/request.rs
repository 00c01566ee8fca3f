//! Operations that overlap, on buffers that they own.

use super::buffer::{bytes, layouts};
use super::epoch::{fetching, fetching_layout};
use super::{Element, Epoch, Number, OwnedBuffer};
use crate::raw::{self, Operation, Shape};
use crate::{Layout, Op, Refused, Result};

/// An operation that has been sent and owns its buffer until it is done with it.
///
/// It may outlive its epoch and move to another thread. That it is done says, for an update, only
/// that the buffer is free: a flush says that it has reached the target. Dropping it waits.
#[doc(alias = "MPI_Request")]
#[derive(Debug)]
#[must_use = "dropping a request waits for it and drops its buffer"]
pub struct Request<B> {
    /// Declared first, so that it has waited before the buffer is dropped.
    raw: raw::Request,
    buffer: B,
}

impl<B> Request<B> {
    /// Whether [`wait`](Self::wait) would give the buffer back at once.
    #[doc(alias = "MPI_Test")]
    pub fn test(&mut self) -> Result<bool> {
        self.raw.test()
    }

    /// Waits for the operation and gives its buffer back.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(mut self) -> Result<B, Refused<B>> {
        match self.raw.wait() {
            Ok(()) => Ok(self.buffer),
            Err(error) => Err(Refused::new(error, self.buffer)),
        }
    }

    /// Waits for one of `requests`, removes it, and returns the index that it had and its buffer.
    /// Returns `None` if there is none.
    #[doc(alias = "MPI_Waitany")]
    pub fn wait_any(requests: &mut Vec<Self>) -> Result<Option<(usize, B)>, Refused<B>> {
        let index = raw::Request::wait_any(requests.iter().map(|request| &request.raw));
        index.map(|index| Ok((index, requests.remove(index).wait()?))).transpose()
    }

    /// Waits for all `requests` and gives their buffers back in order, with the first error if any.
    #[doc(alias = "MPI_Waitall")]
    pub fn wait_all(requests: impl IntoIterator<Item = Self>) -> Result<Vec<B>, Refused<Vec<B>>> {
        let mut failure = None;
        let keep_first = |refused: Refused<B>, failure: &mut Option<_>| {
            let (error, buffer) = refused.into_parts();
            failure.get_or_insert(error);
            buffer
        };
        // All are issued, if the iterator does that, before any is waited for.
        let requests: Vec<Self> = requests.into_iter().collect();
        let buffers = requests
            .into_iter()
            .map(|it| it.wait().unwrap_or_else(|refused| keep_first(refused, &mut failure)))
            .collect();
        match failure {
            None => Ok(buffers),
            Some(error) => Err(Refused::new(error, buffers)),
        }
    }
}

/// What starting a request gives: the request, or the buffer back with the reason why not.
type Started<B> = Result<Request<B>, Refused<B>>;

/// Requests. Each is the operation of the same name without `request_`.
impl<T: Element> Epoch<'_, T> {
    /// Starts a [`put`](Self::put).
    #[doc(alias = "MPI_Rput")]
    pub fn request_put<B: OwnedBuffer<T>>(
        &self,
        data: B,
        target: usize,
        offset: usize,
    ) -> Started<B> {
        // SAFETY: the shape is the buffer's.
        own(data, |data| unsafe {
            self.request(
                B::mark(Operation::put(data.cast())),
                Shape::Contiguous(bytes(data)),
                target,
                offset,
            )
        })
    }

    /// Starts a [`get`](Self::get).
    #[doc(alias = "MPI_Rget")]
    pub fn request_get<B: OwnedBuffer<T>>(
        &self,
        into: B,
        target: usize,
        offset: usize,
    ) -> Started<B> {
        // SAFETY: the shape is the buffer's.
        own(into, |into| unsafe {
            self.request(
                B::mark(Operation::get(into.cast())),
                Shape::Contiguous(bytes(into)),
                target,
                offset,
            )
        })
    }

    /// Starts a [`put_layout`](Self::put_layout).
    pub fn request_put_layout<B: OwnedBuffer<T>>(
        &self,
        data: B,
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Started<B> {
        own(data, |data| {
            let shape = Shape::Layouts(&layouts(data, origin, layout)?);
            // SAFETY: the layout lies in the buffer.
            unsafe { self.request(B::mark(Operation::put(data.cast())), shape, target, offset) }
        })
    }

    /// Starts a [`get_layout`](Self::get_layout).
    pub fn request_get_layout<B: OwnedBuffer<T>>(
        &self,
        into: B,
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Started<B> {
        own(into, |into| {
            let shape = Shape::Layouts(&layouts(into, origin, layout)?);
            // SAFETY: the layout lies in the buffer.
            unsafe { self.request(B::mark(Operation::get(into.cast())), shape, target, offset) }
        })
    }

    /// # Safety
    ///
    /// `shape` lies in the operation's buffers, and the request goes to [`own`] with any of them
    /// that is not read at once.
    unsafe fn request(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        offset: usize,
    ) -> Result<raw::Request> {
        // SAFETY: the caller's promise. A `Request` drops its buffer only after waiting, or leaks it.
        unsafe { self.raw.request_at(operation, shape, self.target(target)?, offset) }
    }
}

impl<T: Number> Epoch<'_, T> {
    /// Starts an [`accumulate`](Self::accumulate).
    #[doc(alias = "MPI_Raccumulate")]
    pub fn request_accumulate(
        &self,
        op: Op,
        data: Vec<T>,
        target: usize,
        offset: usize,
    ) -> Started<Vec<T>> {
        own(data, |data: *mut [T]| {
            let operation = Operation::accumulate(T::kernel(op)?, data.cast());
            // SAFETY: the shape is the buffer's.
            unsafe { self.request(operation, Shape::Contiguous(bytes(data)), target, offset) }
        })
    }

    /// Starts an [`accumulate_layout`](Self::accumulate_layout).
    pub fn request_accumulate_layout(
        &self,
        op: Op,
        data: Vec<T>,
        origin: &Layout,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Started<Vec<T>> {
        own(data, |data: *mut [T]| {
            let operation = Operation::accumulate(T::kernel(op)?, data.cast());
            let shape = Shape::Layouts(&layouts(data, origin, layout)?);
            // SAFETY: the layout lies in the buffer.
            unsafe { self.request(operation, shape, target, offset) }
        })
    }

    /// Starts a [`get_accumulate`](Self::get_accumulate). `data` is read at once.
    #[doc(alias = "MPI_Rget_accumulate")]
    pub fn request_get_accumulate(
        &self,
        op: Op,
        data: &[T],
        old: Vec<T>,
        target: usize,
        offset: usize,
    ) -> Started<Vec<T>> {
        // SAFETY: the shape is that of both buffers.
        own(old, |old| unsafe {
            self.request(fetching(op, data, old)?, Shape::Contiguous(bytes(old)), target, offset)
        })
    }

    /// Starts a [`get_accumulate_layout`](Self::get_accumulate_layout). `data` is read at once.
    pub fn request_get_accumulate_layout(
        &self,
        op: Op,
        data: &[T],
        old: Vec<T>,
        target: usize,
        offset: usize,
        layout: &Layout,
    ) -> Started<Vec<T>> {
        own(old, |old| {
            // SAFETY: the shape is that of both buffers.
            fetching_layout(op, data, old, layout, |operation, shape| unsafe {
                self.request(operation, shape, target, offset)
            })
        })
    }

    /// Starts a [`fetch_op`](Self::fetch_op). The buffer holds the one old value.
    pub fn request_fetch_op(
        &self,
        op: Op,
        value: T,
        target: usize,
        offset: usize,
    ) -> Result<Request<Vec<T>>> {
        Ok(self.request_get_accumulate(op, &[value], vec![T::zeroed()], target, offset)?)
    }

    /// Starts a [`compare_swap`](Self::compare_swap). The buffer holds the one old value.
    pub fn request_compare_swap(
        &self,
        expected: T,
        new: T,
        target: usize,
        offset: usize,
    ) -> Result<Request<Vec<T>>> {
        let operands = [expected, new];
        Ok(own(vec![T::zeroed()], |old: *mut [T]| {
            let operation = Operation::get_accumulate(
                T::compare_swap_kernel(),
                operands.as_ptr().cast(),
                old.cast(),
            );
            // SAFETY: the operands are read at once, and `old` is one element.
            unsafe { self.request(operation, Shape::Contiguous(size_of::<T>()), target, offset) }
        })?)
    }
}

/// Starts a request on the elements of `buffer`, and gives it the buffer.
fn own<T, B: OwnedBuffer<T>>(
    mut buffer: B,
    start: impl FnOnce(*mut [T]) -> Result<raw::Request>,
) -> Started<B> {
    match start(buffer.elements_mut()) {
        Ok(raw) => Ok(Request { raw, buffer }),
        Err(error) => Err(Refused::new(error, buffer)),
    }
}
