//! Subarrays and distributed arrays, which both take evenly spaced blocks along each axis.

use osc_core::Layout;

use crate::error::Result;
use crate::host::sys;

/// Of `len` indices, `block` in every `period`, from `start` to the end.
pub struct Axis {
    len: isize,
    start: isize,
    block: isize,
    period: isize,
}

/// The axes of `MPI_Type_create_subarray`, from its lists of sizes, subsizes and starts.
pub fn subarray(axes: usize, lists: &[isize]) -> Vec<Axis> {
    let axis = |axis| {
        let [len, block, start] = std::array::from_fn(|list| lists[list * axes + axis]);
        Axis { len, start, block, period: len }
    };
    (0..axes).map(axis).collect()
}

/// The axes of `MPI_Type_create_darray` on `rank`, from its lists of sizes, distributions, their
/// arguments, and processes.
pub fn distributed(mut rank: isize, axes: usize, lists: &[isize]) -> Vec<Axis> {
    const CYCLIC: isize = sys::DISTRIBUTE_CYCLIC as isize;
    const NONE: isize = sys::DISTRIBUTE_NONE as isize;
    const DEFAULT: isize = sys::DISTRIBUTE_DFLT_DARG as isize;
    // The grid of processes is in C's order, whatever the array's is.
    let axis = |axis| {
        let [len, how, argument, processes] = std::array::from_fn(|list| lists[list * axes + axis]);
        let block = match (how, argument) {
            (CYCLIC, DEFAULT) => 1,
            (NONE, _) | (_, DEFAULT) => (len + processes - 1) / processes,
            _ => argument,
        };
        let coordinate = rank % processes;
        rank /= processes;
        Axis { len, start: coordinate * block, block, period: processes * block }
    };
    let mut axes: Vec<_> = (0..axes).rev().map(axis).collect();
    axes.reverse();
    axes
}

/// The layout of what `axes` take from an array of `item`s, each `extent` after the one before.
pub fn select(item: Layout, extent: isize, mut axes: Vec<Axis>, order: isize) -> Result<Layout> {
    if order == sys::ORDER_C as isize {
        axes.reverse();
    }
    let (mut inner, mut pitch) = (item, extent);
    for Axis { len, start, block, period } in axes {
        let whole = if start + block <= len { (len - start - block) / period + 1 } else { 0 };
        let rest = start + whole * period;
        let (mut one, mut outer) = (Layout::default(), Layout::default());
        one.push_copies(&inner, 0, block.min(len) as usize, pitch)?;
        outer.push_copies(&one, start * pitch, whole as usize, period * pitch)?;
        outer.push_copies(&inner, rest * pitch, (len - rest).max(0) as usize, pitch)?;
        (inner, pitch) = (outer, pitch * len);
    }
    Ok(inner)
}
