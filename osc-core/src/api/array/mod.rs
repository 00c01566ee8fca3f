//! Distributed arrays: a window with one global index.

mod axis;
mod lists;
mod tiles;

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::Range;

use parking_lot::Mutex;

use self::axis::Axis;
pub use self::axis::Distribution;
use self::lists::{Buckets, Operands};
use super::element::describe;
use super::prepared::Prepared;
use super::{Element, Epoch, Group, LockAll, Number, ReadOnly, Window};
use crate::collective::Kind;
use crate::error::{ensure, error};
use crate::memory::transfer::Action;
use crate::{Op, Result, wire};

/// An array of one or two dimensions whose elements are spread over the ranks of a group.
///
/// It is a [`Window`] with a global [`Index`]. Operations take a `lock_all` or fence epoch of that
/// window and complete as the epoch's own do. One that is refused changes nothing.
///
/// ```
/// # use osc_core::{Array, Distribution::Block, Op};
/// # let world = osc_core::World::init()?;
/// let matrix = Array::from_fn(&world, [4, 6], [Block, Block], |[row, column]| 10 * row + column)?;
/// let epoch = matrix.lock_all()?;
/// let mut tile = [0; 4];
/// matrix.get(&epoch, &mut tile, [1..3, 2..4])?;
/// assert_eq!(tile, [12, 13, 22, 23]);
/// matrix.scatter_accumulate(&epoch, Op::Sum, &[1], &[[0, 0], [3, 5]])?;
/// epoch.unlock()?;
/// matrix.free()?;
/// # world.finalize()?;
/// # Ok::<(), osc_core::Error>(())
/// ```
///
/// With two axes that are both divided, the ranks form the squarest grid that they can, row by row.
/// A rank keeps its part row by row too.
#[doc(alias = "Global Arrays")]
#[derive(derive_more::Debug)]
#[debug("Array {{ window: {:?}, shape: {:?} }}", window.raw, [map.rows.len, map.columns.len])]
pub struct Array<T, I = usize> {
    window: Window<T>,
    map: Map,
    /// What earlier index lists were sorted in. Each call takes one.
    spare: Mutex<Vec<Buckets<T>>>,
    index: PhantomData<I>,
}

/// An index into an [`Array`], or its shape: a `usize`, or a `[usize; 2]` of a row and a column.
pub trait Index: Copy + Debug + sealed::Axes {
    /// A [`Distribution`] for each axis.
    type Distribution: Copy + Debug + sealed::PerAxis<Distribution>;
    /// A `Range<usize>` for each axis.
    type Range: Debug + sealed::PerAxis<Range<usize>>;
}

impl Index for usize {
    type Distribution = Distribution;
    type Range = Range<usize>;
}

impl Index for [usize; 2] {
    type Distribution = [Distribution; 2];
    type Range = [Range<usize>; 2];
}

/// An array of one dimension is a single row.
mod sealed {
    pub trait PerAxis<V> {
        /// With `row` for the first axis, if there is only one.
        fn per_axis(&self, row: V) -> [V; 2];
    }

    pub trait Axes: PerAxis<usize> {
        const HAS_ROWS: bool;

        fn of(both: [usize; 2]) -> Self;
    }

    impl<V: Clone> PerAxis<V> for V {
        #[inline(always)]
        fn per_axis(&self, row: V) -> [V; 2] {
            [row, self.clone()]
        }
    }

    impl<V: Clone> PerAxis<V> for [V; 2] {
        #[inline(always)]
        fn per_axis(&self, _: V) -> [V; 2] {
            self.clone()
        }
    }

    impl Axes for usize {
        const HAS_ROWS: bool = false;

        fn of([_, column]: [usize; 2]) -> Self {
            column
        }
    }

    impl Axes for [usize; 2] {
        const HAS_ROWS: bool = true;

        fn of(both: Self) -> Self {
            both
        }
    }
}

use sealed::PerAxis;

/// Where the elements are.
#[derive(Clone, Copy, Debug)]
struct Map {
    rows: Axis,
    columns: Axis,
}

impl Map {
    fn new(
        [rows, columns]: [usize; 2],
        distribution: [Distribution; 2],
        ranks: usize,
    ) -> Result<Self> {
        let fits = rows
            .checked_mul(columns)
            .is_some_and(|len| len.max(rows).max(columns) <= isize::MAX as usize);
        ensure!(fits, Resource, "no array can have {rows} x {columns} elements");
        let grid = match distribution.map(|it| it == Distribution::Whole) {
            [true, true] => [1, 1],
            [true, false] => [1, ranks],
            [false, true] => [ranks, 1],
            _ => (1..=ranks.isqrt())
                .rfind(|&it| ranks.is_multiple_of(it))
                .map_or([1, 1], |it| [ranks / it, it]),
        };
        Ok(Self {
            rows: Axis::new(rows, distribution[0], grid[0])?,
            columns: Axis::new(columns, distribution[1], grid[1])?,
        })
    }

    fn shape_of(&self, rank: usize) -> [usize; 2] {
        let (Self { rows, columns }, row) = (self, rank / self.columns.ranks);
        match row < rows.ranks {
            true => [rows.below(row, rows.len), columns.below(rank % columns.ranks, columns.len)],
            false => [0, 0],
        }
    }

    #[inline(always)]
    fn contains<I: Index>(&self, index: I) -> bool {
        let [row, column] = index.per_axis(0);
        (!I::HAS_ROWS || row < self.rows.len) & (column < self.columns.len)
    }

    /// The rank and the offset of an index that it contains.
    #[inline(always)]
    fn locate<I: Index>(&self, index: I) -> (usize, usize) {
        let (Self { rows, columns }, [row, column]) = (self, index.per_axis(0));
        let (rank, offset) = columns.locate(column);
        if !I::HAS_ROWS {
            return (rank, offset);
        }
        let (first, row) = rows.locate(row);
        (first * columns.ranks + rank, row * columns.below(rank, columns.len) + offset)
    }

    fn indices_of<I: Index>(self, rank: usize) -> impl Iterator<Item = I> {
        let (Self { rows, columns }, [height, width]) = (self, self.shape_of(rank));
        (0..height * width.min(1)).flat_map(move |row| {
            let row = rows.global(rank / columns.ranks, row);
            (0..width).map(move |column| I::of([row, columns.global(rank % columns.ranks, column)]))
        })
    }
}

impl<T: Element, I: Index> Array<T, I> {
    /// Makes an array of zeros, together with the group's other ranks, which give the same arguments.
    pub fn new(group: &Group, shape: I, distribution: I::Distribution) -> Result<Self> {
        Self::make(group, shape, distribution, |_, _| ())
    }

    /// As [`new`](Self::new), with the `value` of each index for its element. A rank is asked for its own.
    pub fn from_fn(
        group: &Group,
        shape: I,
        distribution: I::Distribution,
        mut value: impl FnMut(I) -> T,
    ) -> Result<Self> {
        Self::make(group, shape, distribution, |map, part| {
            let mut elements = part.iter_mut();
            map.indices_of(group.rank())
                .for_each(|index| _ = elements.next().map(|it| *it = value(index)));
        })
    }

    fn make(
        group: &Group,
        shape: I,
        distribution: I::Distribution,
        init: impl FnOnce(Map, &mut [T]),
    ) -> Result<Self> {
        let (lens, how) = (shape.per_axis(1), distribution.per_axis(Distribution::Whole));
        let element = describe::<T>();
        let what =
            || format!("the making of an array of {shape:?} x {element}, by {distribution:?}");
        let (values, map) = ([wire::digest(what()) as usize], Map::new(lens, how, group.size()));
        let (mut turn, map) = group.turn::<T, _>(Kind::Create, &values, &what, map)?;
        turn.barrier()?;
        drop(turn);
        let window = group
            .allocate_with(map.shape_of(group.rank()).iter().product(), |part| init(map, part))?;
        Ok(Self { window, map, spare: Mutex::default(), index: PhantomData })
    }

    /// The number of elements along each axis.
    pub fn shape(&self) -> I {
        I::of([self.map.rows.len, self.map.columns.len])
    }

    /// The same for this rank's part.
    pub fn local_shape(&self) -> I {
        I::of(self.map.shape_of(self.window.group().rank()))
    }

    /// The index of each element of this rank's part, in order.
    pub fn local_indices(&self) -> impl Iterator<Item = I> + use<T, I> {
        self.map.indices_of(self.window.group().rank())
    }

    /// The rank that has the element at `index`, and its offset in that rank's part.
    #[inline]
    pub fn locate(&self, index: I) -> Result<(usize, usize)> {
        ensure!(
            self.map.contains(index),
            Range,
            "index {index:?} is outside an array of {:?}",
            self.shape()
        );
        Ok(self.map.locate(index))
    }

    /// The window, for a fence, a notification or an operation by rank and offset.
    pub fn window(&self) -> &Window<T> {
        &self.window
    }

    /// See [`Window::lock_all`].
    pub fn lock_all(&self) -> Result<LockAll<'_, T>> {
        self.window.lock_all()
    }

    /// See [`Window::with_local`].
    pub fn with_local<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.window.with_local(work)
    }

    /// See [`Window::read_only`].
    pub fn read_only(&mut self) -> Result<ReadOnly<'_, T>> {
        self.window.read_only()
    }

    /// Frees the array, together with the group's other ranks. See [`Window::free`].
    #[expect(clippy::result_large_err, reason = "it hands the array back")]
    pub fn free(self) -> Result<(), crate::Refused<Self>> {
        let Self { window, map, spare, index } = self;
        window.free().map(drop).map_err(|refused| {
            let (error, window) = refused.into_parts();
            crate::Refused::new(error, Self { window, map, spare, index })
        })
    }

    /// Fills `into`, row by row, with a range or a tile, which may span any number of ranks.
    pub fn get(&self, epoch: &Epoch<'_, T>, into: &mut [T], range: I::Range) -> Result<()> {
        let len = into.len();
        let (tile, get) = (self.tile(epoch, len, &range)?, Prepared::gets(into));
        epoch.scope(|scope| {
            tile.for_each_share(|it| match it.as_block() {
                Some((elements, offset)) => scope.issue(get(elements), it.rank, offset),
                None => scope.issue(get(0..len).with_layouts(&it.origin, &it.target)?, it.rank, 0),
            })
        })
    }

    /// The reverse of [`get`](Self::get).
    pub fn put(&self, epoch: &Epoch<'_, T>, data: &[T], range: I::Range) -> Result<()> {
        let tile = self.tile(epoch, data.len(), &range)?;
        epoch.scope(|scope| {
            tile.for_each_share(|it| match it.as_block() {
                Some((elements, offset)) => scope.put(&data[elements], it.rank, offset),
                None => scope.put_layout(data, &it.origin, it.rank, 0, &it.target),
            })
        })
    }

    /// [`Epoch::gather`], by global index.
    pub fn gather(&self, epoch: &Epoch<'_, T>, into: &mut [T], indices: &[I]) -> Result<()> {
        self.list(epoch, Operands { action: Action::Get, data: &[], results: into }, indices)
    }

    /// [`Epoch::scatter`], by global index.
    pub fn scatter(&self, epoch: &Epoch<'_, T>, data: &[T], indices: &[I]) -> Result<()> {
        self.list(epoch, Operands { action: Action::Put, data, results: &mut [] }, indices)
    }

    fn check_epoch(&self, epoch: &Epoch<'_, T>) -> Result<()> {
        let epochs = epoch.epochs();
        epochs.runtime().check()?;
        ensure!(std::ptr::eq(epochs, self.window.epochs()), Sync, "the epoch is another window's");
        ensure!(epochs.covers_all(), Sync, "an array's operations need a lock_all or a fence");
        Ok(())
    }

    fn tile(&self, epoch: &Epoch<'_, T>, len: usize, range: &I::Range) -> Result<tiles::Tile> {
        self.check_epoch(epoch)?;
        let (map, [rows, columns]) = (self.map, range.per_axis(0..1));
        let fits =
            |range: &Range<usize>, axis: Axis| range.start <= range.end && range.end <= axis.len;
        ensure!(
            fits(&rows, map.rows) && fits(&columns, map.columns),
            Range,
            "{range:?} is outside an array of {:?}",
            self.shape()
        );
        let wanted = rows.len() * columns.len();
        ensure!(wanted == len, Argument, "{range:?} has {wanted} elements, and the buffer {len}");
        Ok(tiles::Tile { map, rows, columns })
    }

    fn list(&self, epoch: &Epoch<'_, T>, operands: Operands<'_, T>, indices: &[I]) -> Result<()> {
        self.check_epoch(epoch)?;
        let is_outside = |&index: &I| !self.map.contains(index);
        if indices.iter().fold(false, |any, index| any | is_outside(index)) {
            let place = indices.iter().position(is_outside).unwrap_or(0);
            let (index, shape) = (indices[place], self.shape());
            return Err(error!(
                Range,
                "index {index:?}, at place {place} of the list, is outside an array of {shape:?}"
            ));
        }
        let spare = self.spare.lock().pop();
        let mut buckets = spare.unwrap_or_else(|| Buckets::new(self.window.group().size()));
        buckets.issue(epoch, &self.map, operands, indices)?;
        self.spare.lock().push(buckets);
        Ok(())
    }
}

impl<T: Number, I: Index> Array<T, I> {
    /// As [`put`](Self::put), but combines `data` into the elements, each atomically.
    pub fn accumulate(
        &self,
        epoch: &Epoch<'_, T>,
        op: Op,
        data: &[T],
        range: I::Range,
    ) -> Result<()> {
        let tile = self.tile(epoch, data.len(), &range)?;
        T::kernel(op)?;
        tile.for_each_share(|it| {
            epoch.accumulate_layout(op, data, &it.origin, it.rank, 0, &it.target)
        })
    }

    /// [`Epoch::scatter_accumulate`], by global index.
    pub fn scatter_accumulate(
        &self,
        epoch: &Epoch<'_, T>,
        op: Op,
        data: &[T],
        indices: &[I],
    ) -> Result<()> {
        let action = Action::Update(T::kernel(op)?);
        self.list(epoch, Operands { action, data, results: &mut [] }, indices)
    }

    /// [`Epoch::scatter_get_accumulate`], by global index.
    pub fn scatter_get_accumulate(
        &self,
        epoch: &Epoch<'_, T>,
        op: Op,
        data: &[T],
        old: &mut [T],
        indices: &[I],
    ) -> Result<()> {
        let action = Action::Fetch(T::kernel(op)?);
        self.list(epoch, Operands { action, data, results: old }, indices)
    }
}

#[cfg(feature = "ndarray")]
impl<T: Element, I: Index + ndarray::IntoDimension> Array<T, I> {
    /// [`with_local`](Self::with_local), with this rank's part in its shape.
    pub fn with_local_view<R>(
        &mut self,
        work: impl FnOnce(ndarray::ArrayViewMut<'_, T, I::Dim>) -> R,
    ) -> Result<R> {
        let shape = self.local_shape();
        let viewed =
            self.with_local(|part| ndarray::ArrayViewMut::from_shape(shape, part).map(work))?;
        viewed.map_err(|why| error!(Argument, "a part of {shape:?} has no view: {why}"))
    }
}
