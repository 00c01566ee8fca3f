//! Operations that overlap, on buffers that they own.

#![allow(unsafe_code)]

use super::prepared::Prepared;
use super::{Element, Epoch, Number, OwnedBuffer};
use crate::window::unfinished::Unfinished;
use crate::{Layout, Op, Refused, Result, raw};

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
        self.request(data, target, offset, |data| Ok(Prepared::put(data)))
    }

    /// Starts a [`get`](Self::get).
    #[doc(alias = "MPI_Rget")]
    pub fn request_get<B: OwnedBuffer<T>>(
        &self,
        into: B,
        target: usize,
        offset: usize,
    ) -> Started<B> {
        self.request(into, target, offset, |into| Ok(Prepared::get(into)))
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
        self.request(data, target, offset, |data| Prepared::put(data).with_layouts(origin, layout))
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
        self.request(into, target, offset, |into| Prepared::get(into).with_layouts(origin, layout))
    }

    /// Starts the operation that `prepare` makes of `buffer`, and gives its request the buffer.
    fn request<'i, B: OwnedBuffer<T>>(
        &self,
        mut buffer: B,
        target: usize,
        offset: usize,
        prepare: impl for<'b> FnOnce(&'b mut B) -> Result<Prepared<'b, 'i, T>>,
    ) -> Started<B> {
        let started = Unfinished::request(&self.epochs().targets, |until| {
            // SAFETY: the buffer's contents stay where they are when it moves, and a `Request`
            // drops it only after waiting, or leaks it.
            unsafe { prepare(&mut buffer)?.issue(self, target, offset, until) }
        });
        match started {
            Ok(pending) => Ok(Request { raw: raw::Request(pending), buffer }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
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
        self.request(data, target, offset, |data| Prepared::accumulate(op, data))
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
        self.request(data, target, offset, |data| {
            Prepared::accumulate(op, data)?.with_layouts(origin, layout)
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
        self.request(old, target, offset, |old| Prepared::get_accumulate(op, data, old))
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
        let row = Layout::contiguous(old.len());
        self.request(old, target, offset, |old| {
            Prepared::get_accumulate(op, data, old)?.with_layouts(&row, layout)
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
        let (operands, old) = ([expected, new], vec![T::zeroed()]);
        Ok(self.request(old, target, offset, |old| {
            Ok(Prepared::compare_swap(&operands, &mut old[0]))
        })?)
    }
}
