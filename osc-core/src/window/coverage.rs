//! The targets that an epoch's guard gives access to.

use std::ops::Range;
use std::slice;

use crate::Result;
use crate::error::error;
use crate::protocol::target::Target;
use crate::sync::epochs::Epochs;

/// All of a window's targets, or the one of a lock. Another thread's lock is not a guard's to use,
/// since it may end at any moment.
#[derive(Clone, Copy)]
pub(crate) struct Coverage<'w> {
    pub epochs: &'w Epochs,
    /// The targets that are found by an index, and the rank of the first.
    eager: &'w [Target],
    first: usize,
    is_all: bool,
}

impl<'w> Coverage<'w> {
    #[inline(always)]
    pub fn all(epochs: &'w Epochs) -> Self {
        let targets = &epochs.targets;
        Self { epochs, eager: &targets.eager, first: targets.first_eager, is_all: true }
    }

    #[inline(always)]
    pub fn one(epochs: &'w Epochs, target: &'w Target) -> Self {
        Self { epochs, eager: slice::from_ref(target), first: target.rank, is_all: false }
    }

    /// The one rank that it covers, unless it covers all.
    #[inline(always)]
    pub fn only(&self) -> Option<usize> {
        (!self.is_all).then_some(self.first)
    }

    pub fn ranks(&self) -> Range<usize> {
        self.only().map_or(0..self.epochs.targets.size(), |rank| rank..rank + 1)
    }

    /// The target of `rank`, if an index finds it.
    #[inline(always)]
    pub fn eager(&self, rank: usize) -> Option<&'w Target> {
        self.eager.get(rank.wrapping_sub(self.first))
    }

    #[inline(always)]
    pub fn target(&self, rank: usize) -> Result<&'w Target> {
        match self.eager(rank) {
            Some(target) => Ok(target),
            None => lazy_target(self.epochs, self.only(), rank),
        }
    }
}

/// Its arguments are in registers, so that the coverage need not be in memory.
#[inline(never)]
fn lazy_target(epochs: &Epochs, only: Option<usize>, rank: usize) -> Result<&Target> {
    let target = epochs.targets.get(rank)?;
    only.map_or(Ok(target), |locked| {
        Err(error!(Sync, "a lock on rank {locked} gives no access to rank {rank}"))
    })
}
