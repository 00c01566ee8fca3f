//! The route of a message. In a large group the ranks form a grid, and a message goes along its
//! sender's row and then down its receiver's column. A rank then has buffers for about 2√P others.

/// In a group of up to this many ranks, each sends straight to every other.
const DIRECT: usize = 32;

/// Which hop of its messages' route a packet makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Hop {
    /// It holds messages for the rank that it goes to.
    Last,
    /// Each message follows its rank, and is passed on.
    Relay,
}

/// A rank that packets are exchanged with, and their hop.
pub(super) type Link = (usize, Hop);

/// One rank's links. Those down its column come first, one for each row.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub size: usize,
    /// `size` if the grid is one column, and otherwise 0.
    direct: usize,
    rows: usize,
    columns: usize,
    row: usize,
    column: usize,
}

impl Grid {
    pub fn new(rank: usize, size: usize) -> Self {
        let columns = if size <= DIRECT { 1 } else { size.isqrt() };
        Self {
            size,
            direct: if columns == 1 { size } else { 0 },
            rows: size.div_ceil(columns),
            columns,
            row: rank / columns,
            column: rank % columns,
        }
    }

    pub fn links(&self) -> usize {
        self.rows + self.columns
    }

    /// Whether `rank` is a member, and also the number of its link.
    #[inline(always)]
    pub fn is_direct(&self, rank: usize) -> bool {
        rank < self.direct
    }

    /// The number of the link that a message for `rank` takes, and whether that relays it.
    #[inline(always)]
    pub fn route(&self, rank: usize) -> (usize, bool) {
        match rank % self.columns {
            column if column == self.column => (rank / self.columns, false),
            column => (self.rows + column, true),
        }
    }

    pub fn link(&self, number: usize) -> Link {
        let Some(column) = number.checked_sub(self.rows) else {
            return (number * self.columns + self.column, Hop::Last);
        };
        // The last row may lack that column. Its ranks then borrow a row each.
        let row = if self.row * self.columns + column < self.size { self.row } else { self.column };
        (row * self.columns + column, Hop::Relay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_arrives_in_at_most_two_hops_of_which_only_the_first_relays() {
        for size in 1..=150 {
            let hop = |from, to| Grid::new(from, size).link(Grid::new(from, size).route(to).0);
            for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
                let last = match hop(from, to) {
                    (via, Hop::Relay) if via < size => hop(via, to),
                    link => link,
                };
                assert_eq!(last, (to, Hop::Last), "from {from} to {to} of {size}");
            }
        }
    }

    #[test]
    fn links_grow_with_the_root_of_the_ranks() {
        assert_eq!(
            [100, 10_000, 1_000_000].map(|size| Grid::new(0, size).links()),
            [20, 200, 2000]
        );
    }
}
