//! Going through a layout in order, without writing out its repeats.

use smallvec::SmallVec;

use super::{Layout, Part, Repeat, Run};

/// What is left of a layout, in bytes. As an iterator it gives whole runs.
#[derive(Clone)]
pub(crate) struct Walk<'a> {
    /// What is left of the run that it is in, from the start of a block, and how far that has come.
    run: Option<Run>,
    within: usize,
    /// Whether that is the very start of an item.
    is_at_item: bool,
    /// The parts after that run.
    rest: Level<'a>,
    /// The repeats that it is in, each with the copies to come, and the parts after it.
    outer: SmallVec<[(&'a Repeat, usize, Level<'a>); 1]>,
    scale: usize,
}

/// Some parts, and what is added to their offsets.
type Level<'a> = (&'a [Part], isize);

impl<'a> Walk<'a> {
    /// `scale` is the bytes in the layout's unit.
    #[inline]
    pub fn new(layout: &'a Layout, scale: usize) -> Self {
        let (rest, outer) = ((&layout.parts[..], layout.shift as isize), SmallVec::new());
        let mut walk = Self { run: None, within: 0, is_at_item: false, rest, outer, scale };
        walk.next_run();
        walk
    }

    #[inline]
    fn next_run(&mut self) {
        (self.within, self.is_at_item) = (0, false);
        self.run = loop {
            let ((parts, shift), scale) = (&mut self.rest, self.scale);
            match parts.split_off_first() {
                Some(Part::Run(run)) => {
                    let offset = run.offset.wrapping_add(*shift).wrapping_mul(scale as isize);
                    let stride = run.stride.wrapping_mul(scale as isize);
                    break Some(Run { offset, block: run.block * scale, stride, ..*run });
                }
                Some(Part::Repeat(repeat)) => self.outer.push((repeat, repeat.count, self.rest)),
                None if self.outer.is_empty() => break None,
                None => {}
            }
            self.next_item();
        };
    }

    /// Enters the innermost repeat's next copy, or leaves the repeat.
    fn next_item(&mut self) {
        let Some((repeat, left, after)) = self.outer.pop() else { return };
        (self.rest, self.is_at_item) = (after, left != 0);
        if left != 0 {
            let skip = repeat.stride.wrapping_mul((repeat.count - left) as isize);
            let shift = [repeat.offset, skip, repeat.item.shift as isize];
            self.rest = (&repeat.item.parts, shift.into_iter().fold(after.1, isize::wrapping_add));
            self.outer.push((repeat, left - 1, after));
        }
    }

    #[inline]
    pub fn rest_of_block(&self) -> Option<usize> {
        Some(self.run?.block - self.within)
    }

    /// The evenly spaced blocks of `block` bytes that come next. The current block has that many.
    #[inline]
    pub fn blocks_of(&self, block: usize) -> Run {
        match self.run {
            Some(run) if run.block != block => {
                let offset = run.offset.wrapping_add(self.within as isize);
                let count = (run.block - self.within) / block;
                Run { offset, block, count, stride: block as isize }
            }
            run => run.unwrap_or(Run { offset: 0, block, count: 0, stride: 0 }),
        }
    }

    /// Moves past `count` of those.
    #[inline]
    pub fn advance(&mut self, block: usize, count: usize) {
        let Some(run) = &mut self.run else { return };
        self.is_at_item = false;
        let mut whole = count;
        if run.block != block {
            self.within += block * count;
            whole = usize::from(self.within == run.block);
            self.within -= whole * run.block;
        }
        run.offset = run.offset.wrapping_add(run.stride.wrapping_mul(whole as isize));
        run.count -= whole;
        if run.count == 0 {
            self.next_run();
        }
    }

    /// The bytes in the simple item that it is at the start of.
    #[inline]
    pub fn item_len(&self) -> Option<usize> {
        let (repeat, ..) = self.outer.last().filter(|it| self.is_at_item && it.0.is_simple)?;
        Some(repeat.item.len * self.scale)
    }

    /// How many times in a row the next `len` bytes come in the same shape without overlapping, and
    /// how far apart.
    pub fn periods(&self, len: usize) -> Option<(usize, isize)> {
        let run = self.run?;
        if self.item_len() == Some(len) {
            let (repeat, left, _) = self.outer.last()?;
            Some((left + 1, repeat.stride.wrapping_mul(self.scale as isize)))
        } else if run.block - self.within > len {
            Some(((run.block - self.within) / len, len as isize))
        } else {
            let is_even = self.within == 0 && len.is_multiple_of(run.block);
            let blocks =
                (is_even && run.stride.unsigned_abs() >= run.block).then(|| len / run.block)?;
            Some((run.count / blocks, run.stride.wrapping_mul(blocks as isize)))
        }
    }

    /// Moves past `count` of those, which are some.
    pub fn skip_periods(&mut self, len: usize, count: usize) {
        let (is_item, block) = (self.item_len() == Some(len), self.rest_of_block().unwrap_or(len));
        match self.outer.last_mut().filter(|_| is_item) {
            Some((_, left, _)) => {
                (*left, self.rest.0) = (*left - (count - 1), &[]);
                self.next_run();
            }
            None if block > len => self.advance(len, count),
            None => self.advance(block, len / block * count),
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = Run;

    fn next(&mut self) -> Option<Run> {
        self.run.inspect(|_| self.next_run())
    }
}
