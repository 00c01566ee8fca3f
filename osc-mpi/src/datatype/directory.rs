//! A fixed table from the host's predefined handles to values, for the hot path.

/// With some 70 handles in this many slots, about one multiplier in a hundred separates them all.
const SLOTS: usize = 512;

/// Every handle has a slot of its own, so a look-up is a multiplication and a comparison.
pub struct Directory<V> {
    multiplier: usize,
    slots: [(usize, Option<V>); SLOTS],
}

impl<V: Copy> Directory<V> {
    /// Of two entries for one handle, the later counts.
    pub fn new(entries: &[(usize, V)]) -> Self {
        let mut multiplier = 1usize;
        loop {
            // Successive powers of an odd constant, which are as good as random.
            multiplier = multiplier.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mut table = Self { multiplier, slots: [(0, None); SLOTS] };
            for &(handle, value) in entries {
                table.slots[table.index(handle)] = (handle, Some(value));
            }
            if entries.iter().all(|&(handle, _)| table.get(handle).is_some()) {
                return table;
            }
        }
    }

    #[inline(always)]
    pub fn get(&self, handle: usize) -> Option<V> {
        let (key, value) = self.slots[self.index(handle)];
        value.filter(|_| key == handle)
    }

    #[inline(always)]
    fn index(&self, handle: usize) -> usize {
        handle.wrapping_mul(self.multiplier) >> (usize::BITS - SLOTS.ilog2())
    }
}
