//! Accumulates whose operands are on a GPU.

use super::DeviceSlice;
use crate::api::prepared::Prepared;
use crate::{Epoch, Number, Op, Result, Source};

/// Accumulates from a GPU's memory. Each is done with its buffers on return, and keeps its order
/// among this thread's other atomics.
impl<T: Number> Epoch<'_, T> {
    /// [`accumulate`](Self::accumulate), with operands in memory of any kind.
    pub fn accumulate_device(
        &self,
        op: Op,
        data: &(impl Source<T> + ?Sized),
        target: usize,
        offset: usize,
    ) -> Result<()> {
        Prepared::update(op, data, None)?.execute(self, target, offset)
    }

    /// [`get_accumulate`](Self::get_accumulate), likewise, which leaves the old values on a GPU.
    pub fn get_accumulate_device(
        &self,
        op: Op,
        data: &(impl Source<T> + ?Sized),
        old: &mut DeviceSlice<T>,
        target: usize,
        offset: usize,
    ) -> Result<()> {
        Prepared::update(op, data, Some(old))?.execute(self, target, offset)
    }
}
