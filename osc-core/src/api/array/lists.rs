//! An index list on an array, as one list for each rank that has some of its elements.

use super::{Index, Map};
use crate::api::prepared::{PreparedList, check_list};
use crate::memory::racy;
use crate::memory::transfer::Action;
use crate::{Element, Epoch, Result};

/// A list is sorted by rank this many indices at a time, which bounds the memory for that.
const CHUNK: usize = 1 << 15;
/// This many indices are located at a time.
const BLOCK: usize = 64;
const NO_BUCKET: u32 = u32::MAX;

pub(super) struct Operands<'a, T> {
    pub action: Action,
    pub data: &'a [T],
    pub results: &'a mut [T],
}

/// Sorts indices by rank. A short list pays only for the ranks that it has.
pub(super) struct Buckets<T> {
    /// By rank, the number of its bucket.
    numbers: Vec<u32>,
    /// The first `used` have a rank.
    all: Vec<Bucket<T>>,
    used: usize,
}

/// One rank's share of a list, in the list's order.
struct Bucket<T> {
    rank: usize,
    /// How many of `offsets` and `places`, which are equally long, are in use.
    len: usize,
    offsets: Vec<usize>,
    /// Where each is in the list, if they have values or results of their own.
    places: Vec<u32>,
    values: Vec<T>,
    fetched: Vec<T>,
}

impl<T: Element> Buckets<T> {
    pub fn new(ranks: usize) -> Self {
        Self { numbers: vec![NO_BUCKET; ranks], all: Vec::new(), used: 0 }
    }

    /// The indices are in the array. After an error it cannot be used again.
    pub fn issue<I: Index>(
        &mut self,
        epoch: &Epoch<'_, T>,
        map: &Map,
        operands: Operands<'_, T>,
        indices: &[I],
    ) -> Result<()> {
        let Operands { action, data, results } = operands;
        check_list(action, (data.len(), results.len()), indices.len())?;
        if !action.writes()
            && epoch.epochs().bias.is_none()
            && indices.len() >= BLOCK.max(self.numbers.len())
        {
            return gather_on_node(epoch, map, results, indices);
        }
        let has_many = action.operands() != 0 && data.len() != 1;
        for (first, indices) in (0..).step_by(CHUNK).zip(indices.chunks(CHUNK)) {
            match has_many || action.fetches() {
                true => self.fill::<I, true>(map, indices),
                false => self.fill::<I, false>(map, indices),
            }
            // Each rank starts with the one after it, and does its own share while the others' travel.
            let (buckets, own) = (&mut self.all[..self.used], epoch.epochs().team.rank);
            buckets.sort_unstable_by_key(|bucket| bucket.rank.wrapping_sub(own + 1));
            epoch.scope(|scope| {
                for Bucket { rank, len, offsets, places, values, fetched } in buckets {
                    let (offsets, places) = (&offsets[..*len], &places[..*len]);
                    if has_many {
                        values.extend(places.iter().map(|&place| data[first + place as usize]));
                    }
                    fetched.resize(if action.fetches() { offsets.len() } else { 0 }, T::zeroed());
                    let values = if has_many { &values[..] } else { data };
                    scope
                        .issue_list(PreparedList::new(action, values, fetched, offsets)?, *rank)?;
                }
                Ok(())
            })?;
            for Bucket { places, fetched, .. } in &self.all[..self.used] {
                for (&place, &value) in places.iter().zip(fetched) {
                    results[first + place as usize] = value;
                }
            }
            self.empty();
        }
        Ok(())
    }

    #[inline(never)]
    fn fill<I: Index, const PLACES: bool>(&mut self, &map: &Map, indices: &[I]) {
        // Looking up a block's buckets before filling any keeps those loads from waiting for the stores.
        let mut located = [(0, 0); BLOCK];
        for (first, indices) in (0..).step_by(BLOCK).zip(indices.chunks(BLOCK)) {
            for (to, &index) in located.iter_mut().zip(indices) {
                let (rank, offset) = map.locate(index);
                let number = self.numbers[rank];
                *to = (if number != NO_BUCKET { number } else { self.open(rank) }, offset);
            }
            for (place, &(number, offset)) in (first..).zip(&located[..indices.len()]) {
                let bucket = &mut self.all[number as usize];
                let at = bucket.len;
                if at >= bucket.offsets.len() {
                    bucket.grow();
                }
                (bucket.offsets[at], bucket.len) = (offset, at + 1);
                if PLACES {
                    bucket.places[at] = place;
                }
            }
        }
    }

    #[cold]
    fn open(&mut self, rank: usize) -> u32 {
        if self.used == self.all.len() {
            let (offsets, places, values, fetched) = Default::default();
            self.all.push(Bucket { rank, len: 0, offsets, places, values, fetched });
        }
        (self.all[self.used].rank, self.numbers[rank]) = (rank, self.used as u32);
        self.used += 1;
        self.numbers[rank]
    }

    fn empty(&mut self) {
        let mut room = 0;
        for Bucket { rank, len, offsets, values, .. } in
            &mut self.all[..std::mem::take(&mut self.used)]
        {
            self.numbers[*rank] = NO_BUCKET;
            room += offsets.len();
            *len = 0;
            values.clear();
        }
        // Lists that favour one rank after another would leave every bucket large.
        if room > 8 * CHUNK {
            self.all.clear();
        }
    }
}

impl<T> Bucket<T> {
    #[cold]
    fn grow(&mut self) {
        let room = (2 * self.len).max(16);
        self.offsets.resize(room, 0);
        self.places.resize(room, 0);
    }
}

/// A gather from parts that are all mapped, which needs no sorting.
#[inline(never)]
fn gather_on_node<T: Element, I: Index>(
    epoch: &Epoch<'_, T>,
    &map: &Map,
    results: &mut [T],
    indices: &[I],
) -> Result<()> {
    let parts: Vec<_> =
        epoch.coverage.ranks().map(|rank| epoch.view(rank)).collect::<Result<_>>()?;
    let mut located = [(&parts[0], 0); BLOCK];
    for (results, indices) in results.chunks_mut(BLOCK).zip(indices.chunks(BLOCK)) {
        for (to, &index) in located.iter_mut().zip(indices) {
            let (rank, offset) = map.locate(index);
            racy::prefetch_to_read(parts[rank].as_ptr().wrapping_add(offset).cast());
            *to = (&parts[rank], offset);
        }
        for (to, (part, offset)) in results.iter_mut().zip(located) {
            *to = part.load(offset)?;
        }
    }
    Ok(())
}
