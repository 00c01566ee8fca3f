//! An operation with its buffers borrowed and their lengths checked, so that issuing it is safe.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use super::{Destination, Element, Epoch, Number, Source};
use crate::error::ensure;
use crate::memory::list::ListDescriptor;
use crate::memory::transfer::Action;
use crate::raw::{Layouts, Operation, Shape};
use crate::window::unfinished::Until;
use crate::window::{issue, list};
use crate::{Layout, Op, Result};

/// It uses some buffers until it completes, which are borrowed for `'b`. Its operands and layouts
/// are read when it is issued, and are borrowed for `'i`.
pub(super) struct Prepared<'b, 'i, T> {
    operation: Operation,
    /// The elements in each buffer that it uses.
    len: usize,
    layouts: Option<Layouts<'i>>,
    buffers: PhantomData<(&'b mut [T], &'i [T])>,
}

impl<'b, 'i, T: Element> Prepared<'b, 'i, T> {
    #[inline(always)]
    fn new(operation: Operation, len: usize) -> Self {
        Self { operation, len, layouts: None, buffers: PhantomData }
    }

    #[inline(always)]
    pub fn put<B: Source<T> + ?Sized>(data: &'b B) -> Self {
        let elements = data.elements();
        Self::new(data.mark(Operation::put(elements.cast())), elements.len())
    }

    #[inline(always)]
    pub fn get<B: Destination<T> + ?Sized>(into: &'b mut B) -> Self {
        let elements = into.elements_mut();
        Self::new(into.mark(Operation::get(elements.cast())), elements.len())
    }

    /// Makes gets that each fill a range of `into`. Nothing can read it meanwhile.
    pub fn gets(into: &'b mut [T]) -> impl Fn(Range<usize>) -> Self {
        let into = Cell::from_mut(into).as_slice_of_cells();
        move |range| {
            let part = &into[range];
            Self::new(Operation::get(part.as_ptr().cast_mut().cast()), part.len())
        }
    }

    /// Makes it cover `origin` of its buffers, if that lies within them, and `target` of the window.
    pub fn with_layouts(self, origin: &'i Layout, target: &'i Layout) -> Result<Self> {
        let (bounds, len) = (origin.bounds(1), self.len);
        let is_within = bounds.start >= 0 && bounds.end <= len as i128;
        ensure!(is_within, Range, "elements {bounds:?} are outside a buffer of {len}");
        Ok(Self { layouts: Some(Layouts::new(origin, target).in_units_of(size_of::<T>())), ..self })
    }

    /// Whether its source, if it has one, is borrowed for `'b`.
    pub fn lends_source(&self) -> bool {
        !self.operation.action.fetches()
    }

    /// Issues it, and returns once it is done with its buffers.
    #[inline(always)]
    pub fn execute(self, epoch: &Epoch<'_, T>, target: usize, offset: usize) -> Result<()> {
        // SAFETY: the buffers are borrowed until this returns.
        unsafe { self.issue(epoch, target, offset, Until::Return) }
    }

    /// # Safety
    ///
    /// The buffers of `'b` stay as they are borrowed, for as long as `until` says.
    #[inline(always)]
    pub unsafe fn issue<'w>(
        self,
        epoch: &Epoch<'w, T>,
        target: usize,
        offset: usize,
        until: Until<'_, 'w>,
    ) -> Result<()> {
        let shape = self
            .layouts
            .as_ref()
            .map_or(Shape::Contiguous(self.len * size_of::<T>()), Shape::Layouts);
        let place = (offset, size_of::<T>());
        // SAFETY: the shape lies in the buffers, for which the caller vouches.
        unsafe {
            issue::issue_to_rank(&epoch.coverage, self.operation, shape, target, place, until)
        }
    }
}

impl<'b, 'i, T: Number> Prepared<'b, 'i, T> {
    #[inline(always)]
    pub fn accumulate(op: Op, data: &'b [T]) -> Result<Self> {
        Ok(Self::new(Operation::accumulate(T::kernel(op)?, data.as_ptr().cast()), data.len()))
    }

    /// `data` must have an operand for each element of `old`, unless `op` takes none.
    #[inline(always)]
    pub fn get_accumulate(op: Op, data: &'i [T], old: &'b mut [T]) -> Result<Self> {
        let len = old.len();
        check_operands(op, data.len(), len)?;
        let (source, result) = (data.as_ptr().cast(), old.as_mut_ptr().cast());
        Ok(Self::new(Operation::get_accumulate(T::kernel(op)?, source, result), len))
    }

    /// Either of the last two, with buffers of any kind.
    #[cfg(feature = "device")]
    pub fn update<B: Source<T> + ?Sized>(
        op: Op,
        data: &'i B,
        old: Option<&'b mut crate::device::DeviceSlice<T>>,
    ) -> Result<Self> {
        let (kernel, operands) = (T::kernel(op)?, data.elements());
        let Some(old) = old else {
            let operation = Operation::accumulate(kernel, operands.cast());
            return Ok(Self::new(data.mark(operation), operands.len()));
        };
        check_operands(op, operands.len(), old.len())?;
        let operation = Operation::get_accumulate(kernel, operands.cast(), old.as_ptr().cast());
        Ok(Self::new(data.mark(operation.in_any_memory()), old.len()))
    }

    /// `operands` are the expected value and the new one.
    #[inline(always)]
    pub fn compare_swap(operands: &'i [T; 2], old: &'b mut T) -> Self {
        let (source, result) = (operands.as_ptr().cast(), std::ptr::from_mut(old).cast());
        Self::new(Operation::get_accumulate(T::compare_swap_kernel(), source, result), 1)
    }
}

#[inline(always)]
fn check_operands(op: Op, operands: usize, len: usize) -> Result<()> {
    let is_enough = op == Op::NoOp || operands == len;
    ensure!(is_enough, Argument, "{operands} operands cannot give {len} old values");
    Ok(())
}

/// The same for an index list. Its indices and operands are read when it is issued.
pub(super) struct PreparedList<'b, 'i, T> {
    list: ListDescriptor<'i, usize>,
    buffers: PhantomData<(&'b mut [T], &'i [T])>,
}

impl<'b, 'i, T: Element> PreparedList<'b, 'i, T> {
    /// `data` and `results` are looked at only if the action uses them.
    pub fn new(
        action: Action,
        data: &'i [T],
        results: &'b mut [T],
        indices: &'i [usize],
    ) -> Result<Self> {
        check_list(action, (data.len(), results.len()), indices.len())?;
        let (size, source, result) =
            (size_of::<T>(), data.as_ptr().cast(), results.as_mut_ptr().cast());
        let source_stride = if data.len() == indices.len() { size } else { 0 };
        let list = ListDescriptor { action, size, indices, source, source_stride, result };
        Ok(Self { list, buffers: PhantomData })
    }

    pub fn execute(self, epoch: &Epoch<'_, T>, target: usize) -> Result<()> {
        // SAFETY: the buffers are borrowed until this returns.
        unsafe { self.issue(epoch, target, Until::Return) }
    }

    /// # Safety
    ///
    /// As for [`Prepared::issue`].
    pub unsafe fn issue<'w>(
        self,
        epoch: &Epoch<'w, T>,
        target: usize,
        until: Until<'_, 'w>,
    ) -> Result<()> {
        // SAFETY: `new` has checked the lengths of the buffers, for which the caller vouches.
        unsafe { list::issue(epoch.epochs(), self.list, epoch.coverage.target(target)?, until) }
    }
}

/// Checks that a list of `count` indices has the operands and the room for results that it needs.
pub(super) fn check_list(
    action: Action,
    (operands, results): (usize, usize),
    count: usize,
) -> Result<()> {
    let has_operands = action.operands() == 0 || operands == count || operands == 1;
    ensure!(
        has_operands,
        Argument,
        "{operands} values are neither one for each of {count} indices nor one for all"
    );
    ensure!(
        !action.fetches() || results == count,
        Argument,
        "{count} indices cannot fill {results} elements"
    );
    Ok(())
}
