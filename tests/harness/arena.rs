//! Windows of every flavour behind one face, so that a test is written once for all.

use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use osc_core::{Element, Error, Group, LockKind, Window, bytemuck};

/// A way to make a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// [`Group::allocate`].
    Allocate,
    /// [`Group::allocate_shared`].
    Shared,
    /// [`Group::create`].
    Create,
    /// [`Group::dynamic`], with one region on each rank.
    Dynamic,
}

impl Flavor {
    /// All four.
    pub const ALL: [Self; 4] = [Self::Allocate, Self::Shared, Self::Create, Self::Dynamic];
    /// The library's memory and the program's, which between them take every path.
    pub const BASIC: [Self; 2] = [Self::Allocate, Self::Create];
}

/// A window in which each rank has zeroed elements, starting at [`at(0)`](Self::at).
#[derive(Debug)]
pub struct Arena<T> {
    window: Window<T>,
    flavor: Flavor,
    base: usize,
    len: usize,
}

impl<T: Element> Arena<T> {
    /// Makes an arena of each flavour in turn, runs `body` on it and frees it.
    pub fn each(
        group: &Group,
        flavors: impl IntoIterator<Item = Flavor>,
        len: usize,
        mut body: impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        flavors.into_iter().try_for_each(|flavor| {
            let arena = Self::new(group, flavor, len)?;
            body(&arena).with_context(|| format!("in a window of flavour {flavor:?}"))?;
            arena.free()
        })
    }

    /// Makes one, together with the group's other ranks.
    pub fn new(group: &Group, flavor: Flavor, len: usize) -> Result<Self> {
        let window = match flavor {
            Flavor::Allocate => group.allocate(len)?,
            Flavor::Shared => group.allocate_shared(len)?,
            Flavor::Create => group.create(bytemuck::zeroed_vec(len)).map_err(Error::from)?,
            Flavor::Dynamic => group.dynamic()?,
        };
        let mut base = 0;
        if flavor == Flavor::Dynamic {
            base = window.attach(bytemuck::zeroed_vec(len)).map_err(Error::from)?;
            let bases = group.all_gather(&[base])?;
            ensure!(bases.iter().all(|&other| other == base), "the regions are at {bases:?}");
        }
        Ok(Self { window, flavor, base, len })
    }

    /// How it was made.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// The offset, on any rank, of element `index`.
    pub fn at(&self, index: usize) -> usize {
        self.base + index
    }

    /// This rank's elements. For a dynamic window, no epoch on all ranks may be open.
    pub fn contents(&self) -> Result<Vec<T>> {
        if self.flavor != Flavor::Dynamic {
            return Ok(self.local().to_vec());
        }
        let (rank, mut contents) = (self.group().rank(), bytemuck::zeroed_vec(self.len));
        self.lock(rank, LockKind::Shared)?.get(&mut contents, rank, self.base)?;
        Ok(contents)
    }

    /// Frees it, together with the group's other ranks.
    pub fn free(self) -> Result<()> {
        self.window.free().map_err(Error::from)?;
        Ok(())
    }
}

impl<T> Deref for Arena<T> {
    type Target = Window<T>;

    fn deref(&self) -> &Window<T> {
        &self.window
    }
}
