//! What an operation is, and the checks of its shape.

use std::ops::Range;
use std::ptr;

use crate::Result;
use crate::error::{ensure, error};
use crate::memory::layout::Layout;
use crate::memory::reduction::{Instruction, Kernel};
use crate::memory::transfer::Action;
use crate::protocol::target::Target;

/// What to do at a target, and with which buffers of the origin's.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub(crate) action: Action,
    pub(crate) source: *const u8,
    pub(crate) result: *mut u8,
    pub(crate) gpu: OnGpu,
    pub(crate) lends_source: bool,
}

/// Whether an operation's buffers may be on a GPU, and the stream that it starts after.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OnGpu {
    #[cfg(feature = "device")]
    pub may_be: bool,
    /// Whether it may use one there after its call has returned.
    #[cfg(feature = "device")]
    pub overlaps: bool,
    #[cfg(feature = "device")]
    pub after: Option<crate::sys::gpu::Stream>,
}

impl Operation {
    #[inline(always)]
    fn new(action: Action, source: *const u8, result: *mut u8) -> Self {
        Self { action, source, result, gpu: OnGpu::default(), lends_source: false }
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

    /// Lets a [request](crate::raw::Window::request) use an accumulate's source for as long as it
    /// would a put's. Otherwise it has to copy whatever it cannot send at once.
    #[inline]
    #[must_use]
    pub fn lending_source(self) -> Self {
        Self { lends_source: true, ..self }
    }

    /// Lets the operation's buffers be memory of any kind, which the call that issues it finds out
    /// by [`classify`](crate::device::classify). Each buffer is of one kind throughout.
    ///
    /// If one is on a device, that call returns only when it is done with them all. If none is, the
    /// operation goes on as if it had not been marked.
    #[cfg(feature = "device")]
    #[inline]
    #[must_use]
    pub fn in_any_memory(self) -> Self {
        Self { gpu: OnGpu { may_be: true, ..self.gpu }, ..self }
    }

    /// As [`in_any_memory`](Self::in_any_memory), but a put or get may use a buffer on a device for as
    /// long as it would one on the host, so that several overlap.
    #[cfg(feature = "device")]
    #[inline]
    #[must_use]
    pub fn overlapping(self) -> Self {
        Self { gpu: OnGpu { may_be: true, overlaps: true, ..self.gpu }, ..self }
    }

    /// As [`overlapping`](Self::overlapping), and it starts only after the work that `stream` has
    /// when it is issued. See [`After`](crate::device::After).
    #[cfg(feature = "device")]
    #[inline]
    #[must_use]
    pub fn after(self, stream: crate::sys::gpu::Stream) -> Self {
        Self { gpu: OnGpu { may_be: true, overlaps: true, after: Some(stream) }, ..self }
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

    /// Checks an operation with these layouts. Unless it is empty, returns the offset of its displacement
    /// and the bytes that it lies in.
    pub(super) fn place(
        &self,
        action: Action,
        target: &Target,
        displacement: usize,
    ) -> Result<Option<(usize, Range<usize>)>> {
        let scale = self.scale;
        let wanted = self.target.len();
        let source = (action.operands() != 0).then_some(self.source);
        let result = action.fetches().then_some(self.result);
        for layout in [source, result, Some(self.target)].into_iter().flatten() {
            let len = layout.len();
            ensure!(
                len == wanted,
                Argument,
                "the origin's layout covers {len} and the target's {wanted}"
            );
            let granule =
                layout.granule().checked_mul(scale).filter(|_| len.checked_mul(scale).is_some());
            let granule = granule.ok_or_else(|| error!(Range, "a layout of {len} is too large"))?;
            check_elements(action, granule)?;
        }
        ensure!(
            action.operands() < 2,
            Argument,
            "a compare-and-swap takes one element, not a layout"
        );
        let around = self.target.bounds(scale);
        let offset = target.locate(displacement, around.clone());
        let offset =
            offset.map_err(|whole| self.first_outside(target, displacement).unwrap_or(whole))?;
        let whole =
            (offset as i128 + around.start) as usize..(offset as i128 + around.end) as usize;
        Ok((wanted != 0).then_some((offset, whole)))
    }

    /// The error of the first of several parts of the target's layout that is out of bounds.
    #[cold]
    fn first_outside(&self, target: &Target, displacement: usize) -> Option<crate::Error> {
        let mut parts = self.target.bounds_of_parts(self.scale);
        parts.find_map(|around| target.locate(displacement, around).err())
    }
}

/// Checks that blocks of `len` bytes, or of its multiples, suit the action.
pub(super) fn check_elements(action: Action, len: usize) -> Result<()> {
    let size = action.granule();
    let is_whole = len.is_multiple_of(size);
    ensure!(is_whole, Argument, "{len} bytes are no whole number of {size}-byte elements");
    ensure!(action.operands() < 2 || len == size, Argument, "a compare-and-swap takes one element");
    Ok(())
}

/// Checks that an atomic on these `bytes` of `target` keeps the promise of a window of word atomics.
pub(super) fn check_word(kernel: &Kernel, target: &Target, bytes: &Range<usize>) -> Result<()> {
    let (len, size) = (bytes.len(), kernel.size());
    let address = (target.route.base as usize).wrapping_add(bytes.start);
    ensure!(
        kernel.instruction != Instruction::None && len == size && address.is_multiple_of(size),
        Operation,
        "the window was promised that each atomic is one aligned number of 4 or 8 bytes, but this \
         one spans {len} bytes at byte {}, in elements of {size}",
        bytes.start
    );
    Ok(())
}
