//! Index lists: one operation on single elements anywhere in one rank's part.

use super::prepared::PreparedList;
use super::{Element, Epoch, Number};
use crate::memory::transfer::Action;
use crate::{Op, Result};

/// Index lists. `indices` count elements of `target`, in any order, and may repeat: each takes effect
/// after those before it. If one is out of bounds the error names it, and nothing changes. On a dynamic
/// window, all must lie in one region.
///
/// `data` has a value for each index, or one for them all. [`Scope`](crate::Scope)s and
/// [`Request`](crate::Request)s have the same operations.
///
/// ```
/// # use osc_core::Op;
/// # let world = osc_core::World::init()?;
/// # let window = world.allocate::<u64>(10)?;
/// # let epoch = window.lock_all()?;
/// epoch.scatter_accumulate(Op::Sum, &[1], 0, &[7, 2, 7])?;
/// epoch.flush(0)?;
/// let mut counts = [0; 3];
/// epoch.gather(&mut counts, 0, &[2, 3, 7])?;
/// assert_eq!(counts, [1, 0, 2]);
/// # epoch.unlock()?;
/// # world.finalize()?;
/// # Ok::<(), osc_core::Error>(())
/// ```
impl<T: Element> Epoch<'_, T> {
    /// Fills `into` with the elements at `indices`, as a [`get`](Self::get) of each would.
    pub fn gather(&self, into: &mut [T], target: usize, indices: &[usize]) -> Result<()> {
        PreparedList::new(Action::Get, &[], into, indices)?.execute(self, target)
    }

    /// Stores `data` at `indices`, as a [`put`](Self::put) of each would.
    pub fn scatter(&self, data: &[T], target: usize, indices: &[usize]) -> Result<()> {
        PreparedList::new(Action::Put, data, &mut [], indices)?.execute(self, target)
    }
}

impl<T: Number> Epoch<'_, T> {
    /// Combines `data` into the elements at `indices`, as an [`accumulate`](Self::accumulate) of each
    /// would. See [`gather`](Self::gather) for what index lists have in common.
    pub fn scatter_accumulate(
        &self,
        op: Op,
        data: &[T],
        target: usize,
        indices: &[usize],
    ) -> Result<()> {
        PreparedList::new(Action::Update(T::kernel(op)?), data, &mut [], indices)?
            .execute(self, target)
    }

    /// [`scatter_accumulate`](Self::scatter_accumulate), which also fills `old` with the values that
    /// it replaces. For [`Op::NoOp`], `data` may be empty.
    pub fn scatter_get_accumulate(
        &self,
        op: Op,
        data: &[T],
        old: &mut [T],
        target: usize,
        indices: &[usize],
    ) -> Result<()> {
        PreparedList::new(Action::Fetch(T::kernel(op)?), data, old, indices)?.execute(self, target)
    }
}
