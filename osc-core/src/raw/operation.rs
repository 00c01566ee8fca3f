//! What an operation is, and the inline path that carries it out on mapped memory.

use std::ptr;

use super::layout::Layout;
use super::target::Target;
use super::{Completion, Kernel, Window};
use crate::Result;
use crate::path::batch::Kind;
use crate::path::direct;
use crate::path::transfer::Action;

/// What to do at a target, and with which buffers of the origin's.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub(crate) action: Action,
    pub(crate) source: *const u8,
    pub(crate) result: *mut u8,
    #[cfg(feature = "device")]
    pub(crate) in_any_memory: bool,
}

impl Operation {
    #[inline(always)]
    fn new(action: Action, source: *const u8, result: *mut u8) -> Self {
        Self {
            action,
            source,
            result,
            #[cfg(feature = "device")]
            in_any_memory: false,
        }
    }

    /// Copies `source` to the target.
    #[doc(alias = "MPI_Put")]
    #[inline]
    pub fn put(source: *const u8) -> Self {
        Self::new(Action::Put, source, ptr::null_mut())
    }

    /// Copies from the target to `result`.
    #[doc(alias = "MPI_Get")]
    #[inline]
    pub fn get(result: *mut u8) -> Self {
        Self::new(Action::Get, ptr::null(), result)
    }

    /// Updates each element at the target from the one in `source`, atomically. The source has been
    /// read when the call that issues the operation returns.
    #[doc(alias = "MPI_Accumulate")]
    #[inline]
    pub fn accumulate(kernel: &'static Kernel, source: *const u8) -> Self {
        Self::new(Action::Update(kernel), source, ptr::null_mut())
    }

    /// As [`accumulate`](Self::accumulate), and stores the old elements in `result`. The source is
    /// ignored by [`Op::NoOp`](crate::Op::NoOp). For [`Kernel::compare_swap`], which takes one
    /// element only, it is the expected value followed by the new one.
    #[doc(alias = "MPI_Get_accumulate", alias = "MPI_Fetch_and_op", alias = "MPI_Compare_and_swap")]
    #[inline]
    pub fn get_accumulate(kernel: &'static Kernel, source: *const u8, result: *mut u8) -> Self {
        Self::new(Action::Fetch(kernel), source, result)
    }
}

/// Which bytes an operation covers, counting from its buffers and its displacement.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Shape<'a> {
    /// This many in a row, on every side.
    Contiguous(usize),
    /// Those of a layout on each side.
    Layouts(&'a Layouts<'a>),
}

/// The layouts of an operation's source, result and target, which cover equally many bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layouts<'a> {
    pub(super) source: &'a Layout,
    pub(super) result: &'a Layout,
    pub(super) target: &'a Layout,
    /// The bytes in the layouts' unit.
    pub(super) scale: usize,
}

impl<'a> Layouts<'a> {
    /// Layouts that count in bytes. `origin` is that of both the source and the result.
    pub fn new(origin: &'a Layout, target: &'a Layout) -> Self {
        Self { source: origin, result: origin, target, scale: 1 }
    }

    /// Gives the result a layout of its own.
    pub fn with_result(self, result: &'a Layout) -> Self {
        Self { result, ..self }
    }

    pub(crate) fn in_units_of(self, scale: usize) -> Self {
        Self { scale, ..self }
    }
}

impl Window {
    /// Issues an operation on `target`, at `displacement` in that rank's units. Its buffers are in
    /// use until a flush, local or not, or the end of the epoch.
    ///
    /// # Safety
    ///
    /// The operation's buffers are valid for all of `shape`. Until then, or until a call returns
    /// the job's failure, they stay so, nothing writes the source and nothing touches the result.
    #[inline(always)]
    pub unsafe fn issue(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<()> {
        let target = self.target(target)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.perform(operation, shape, target, (displacement, target.unit), Completion::Flush)
        }
    }

    /// As [`issue`](Self::issue), but returns only once it is done with the buffers.
    ///
    /// # Safety
    ///
    /// The operation's buffers are valid for all of `shape`.
    #[inline(always)]
    pub unsafe fn execute(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<()> {
        let target = self.target(target)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.perform(operation, shape, target, (displacement, target.unit), Completion::Now)
        }
    }

    /// Every operation starts here. All that is inlined is the gate, the bounds and the direct path.
    ///
    /// # Safety
    ///
    /// `target` is this window's, and `unit` is its own, passed so that it can be a constant.
    /// The buffers are valid for `shape`, for as long as `completion` says.
    #[inline(always)]
    pub(crate) unsafe fn perform<'w>(
        &'w self,
        operation: Operation,
        shape: Shape<'_>,
        target: &'w Target,
        (displacement, unit): (usize, usize),
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        #[cfg(feature = "device")]
        if operation.in_any_memory {
            // SAFETY: the caller's promise.
            return unsafe {
                self.perform_in_any_memory(
                    operation,
                    shape,
                    target,
                    (displacement, unit),
                    completion,
                )
            };
        }
        let Operation { action, source, result, .. } = operation;
        let len = match shape {
            Shape::Contiguous(len) => len,
            Shape::Layouts(layouts) => {
                // SAFETY: the caller's promise.
                return unsafe {
                    self.submit_layouts(operation, layouts, target, displacement, completion)
                };
            }
        };
        if let Some(offset) = displacement.checked_mul(unit)
            && let Some(end) = offset.checked_add(len)
            && target.admits_inline(action.writes(), end)
        {
            let place = (target.memory.wrapping_add(offset), offset, len);
            let control = || Some((target.control?, target.origin));
            // SAFETY: the range is in the target's memory, which the gate says is mapped, and
            // the caller vouches for the buffers.
            if unsafe { direct::try_at_once(action, (source, result), place, control) } {
                return Ok(());
            }
        }
        crate::memory::racy::rarely();
        if let Some(kind) = Kind::of_word(action, len).filter(|_| completion.may_buffer())
            // SAFETY: the caller's promise.
            && let Some(appended) = unsafe { self.append_word(kind, source, target, displacement) }
        {
            return appended;
        }
        // The arguments go one by one, so that none has to be in memory on the way above.
        // SAFETY: the caller's promise.
        unsafe {
            match action {
                Action::Put => self.submit_put(source, len, target, displacement, completion),
                Action::Get => self.submit_get(result, len, target, displacement, completion),
                _ => self.submit_atomic(
                    action,
                    (source, result),
                    len,
                    target,
                    displacement,
                    completion,
                ),
            }
        }
    }
}
