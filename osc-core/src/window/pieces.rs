//! Pairing an operation's layouts: cutting them into pieces that are evenly spaced on every side.

use std::{array, iter};

use super::operation::{Layouts, Operation};
use crate::memory::layout::Walk;
use crate::memory::transfer::{Descriptor, Span};

/// An array of structs is taken in sections of about this many bytes, which stay in the cache while
/// one field after another is copied.
const SECTION: usize = 8 << 10;

/// An item that the other sides cut into more blocks than this is taken in order.
const MOST_BLOCKS: usize = 512;

/// Blocks with an offset and a stride on each side: the target's, the source's and the result's.
#[derive(Clone, Copy)]
struct Piece {
    block: usize,
    count: usize,
    offsets: [isize; 3],
    strides: [isize; 3],
}

/// Items that have the same shape on every side. Each of their blocks is a piece for a whole section.
struct Items {
    /// The blocks of the first, and how far the next is from it.
    blocks: Vec<(usize, [isize; 3])>,
    strides: [isize; 3],
    count: usize,
    per_section: usize,
    /// The first item of the section, and the block that comes next.
    next: (usize, usize),
}

/// The pieces of an operation whose layouts have been checked, at `offset` in the window. Those that
/// overlap on any side come in the layouts' order.
#[inline]
pub(super) fn zip<'a>(
    operation: Operation,
    layouts: &Layouts<'a>,
    offset: usize,
) -> impl Iterator<Item = Descriptor> + 'a {
    let Operation { action, source, result, .. } = operation;
    // A side that the action does not use follows the target's layout, and so cuts nothing.
    let side =
        |used: bool, layout| Walk::new(if used { layout } else { layouts.target }, layouts.scale);
    let mut walks = [
        side(true, layouts.target),
        side(action.operands() != 0, layouts.source),
        side(action.fetches(), layouts.result),
    ];
    let mut items: Option<Items> = None;
    iter::from_fn(move || {
        if items.as_ref().is_none_or(Items::is_done) {
            items =
                walks.iter().find_map(Walk::item_len).and_then(|len| Items::take(&mut walks, len));
        }
        let Piece { block, count, offsets, strides } = match &mut items {
            Some(items) => items.next_piece(),
            None => next_piece(&mut walks)?,
        };
        let offset = offset.wrapping_add_signed(offsets[0]);
        Some(Descriptor {
            action,
            target: Span { offset, block, count, stride: strides[0] },
            source: source.wrapping_offset(offsets[1]),
            source_stride: strides[1],
            result: result.wrapping_offset(offsets[2]),
            result_stride: strides[2],
        })
    })
}

#[inline(always)]
fn next_piece(walks: &mut [Walk<'_>; 3]) -> Option<Piece> {
    let block = walks.iter().map(Walk::rest_of_block).min()??;
    let runs = walks.each_ref().map(|walk| walk.blocks_of(block));
    let count = runs.iter().map(|run| run.count).min()?;
    walks.iter_mut().for_each(|walk| walk.advance(block, count));
    Some(Piece {
        block,
        count,
        offsets: runs.map(|it| it.offset),
        strides: runs.map(|it| it.stride),
    })
}

fn stepped(offsets: [isize; 3], strides: [isize; 3], steps: usize) -> [isize; 3] {
    array::from_fn(|side| offsets[side].wrapping_add(strides[side].wrapping_mul(steps as isize)))
}

impl Items {
    /// Takes the items of `len` bytes that come next, if every side has several.
    #[inline(never)]
    fn take(walks: &mut [Walk<'_>; 3], len: usize) -> Option<Self> {
        let periods = [walks[0].periods(len)?, walks[1].periods(len)?, walks[2].periods(len)?];
        let count = periods.iter().map(|period| period.0).min().filter(|&count| count >= 4)?;
        let (mut first, mut blocks, mut left) = (walks.clone(), Vec::new(), len);
        while left != 0 {
            // One side is at an item, whose end no piece crosses.
            let Piece { block, count, offsets, strides } = next_piece(&mut first)?;
            (blocks.len() + count <= MOST_BLOCKS).then_some(())?;
            blocks.extend((0..count).map(|index| (block, stepped(offsets, strides, index))));
            left -= block * count;
        }
        walks.iter_mut().for_each(|walk| walk.skip_periods(len, count));
        let strides = periods.map(|period| period.1);
        let widest = strides.iter().map(|stride| stride.unsigned_abs()).max()?;
        let per_section = (SECTION / widest.max(1)).max(32);
        Some(Self { blocks, strides, count, per_section, next: (0, 0) })
    }

    fn is_done(&self) -> bool {
        self.next.0 == self.count
    }

    fn next_piece(&mut self) -> Piece {
        let ((item, index), strides) = (self.next, self.strides);
        let ((block, offsets), count) =
            (self.blocks[index], self.per_section.min(self.count - item));
        self.next =
            if index + 1 == self.blocks.len() { (item + count, 0) } else { (item, index + 1) };
        Piece { block, count, offsets: stepped(offsets, strides, item), strides }
    }
}

#[cfg(test)]
mod tests;
