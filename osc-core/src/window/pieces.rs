//! Pairing an operation's layouts: cutting them into pieces that are evenly spaced on every side.

use std::iter;

use super::operation::{Layouts, Operation};
use crate::memory::layout::{Layout, Run};
use crate::memory::transfer::{Descriptor, Position, Span};

/// The pieces of an operation whose layouts have been checked, at `offset` in the window.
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
    iter::from_fn(move || {
        let block = walks.iter().map(Walk::rest_of_block).min()??;
        let [target, from, to] = walks.each_ref().map(|walk| walk.blocks_of(block));
        let count = target.count.min(from.count).min(to.count);
        walks.iter_mut().for_each(|walk| walk.advance(block, count));
        Some(Descriptor {
            action,
            target: Span {
                offset: offset.wrapping_add_signed(target.offset),
                block,
                count,
                stride: target.stride,
            },
            source: source.wrapping_offset(from.offset),
            source_stride: from.stride,
            result: result.wrapping_offset(to.offset),
            result_stride: to.stride,
        })
    })
}

/// What is left of a layout, in bytes.
struct Walk<'a> {
    runs: &'a [Run],
    at: Position,
    shift: isize,
    scale: usize,
}

impl<'a> Walk<'a> {
    fn new(layout: &'a Layout, scale: usize) -> Self {
        Self { runs: &layout.runs, at: Position::default(), shift: layout.shift as isize, scale }
    }

    fn rest_of_block(&self) -> Option<usize> {
        Some(self.runs.first()?.block * self.scale - self.at.within)
    }

    /// The evenly spaced blocks of `block` bytes that come next. The current block has that many.
    fn blocks_of(&self, block: usize) -> Run {
        let (run, scale) = (self.runs[0], self.scale as isize);
        let first = run
            .stride
            .wrapping_mul(self.at.index as isize)
            .wrapping_add(run.offset)
            .wrapping_add(self.shift);
        let offset = first.wrapping_mul(scale).wrapping_add(self.at.within as isize);
        match run.block * self.scale {
            whole if whole == block => Run {
                offset,
                block,
                count: run.count - self.at.index,
                stride: run.stride.wrapping_mul(scale),
            },
            whole => Run {
                offset,
                block,
                count: (whole - self.at.within) / block,
                stride: block as isize,
            },
        }
    }

    fn advance(&mut self, block: usize, count: usize) {
        let run = self.runs[0];
        let whole = run.block * self.scale;
        let (block, count) = if whole == block { (block, count) } else { (block * count, 1) };
        self.at.advance(&Span { offset: 0, block, count, stride: 0 }, whole);
        if self.at.index == run.count {
            (self.runs, self.at) = (&self.runs[1..], Position::default());
        }
    }
}

#[cfg(test)]
mod tests;
