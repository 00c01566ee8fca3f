//! A hash table spread over all ranks, with linear probing.
//!
//! In a round the threads fill half of it, each looks up the keys that a thread of the next rank
//! inserted, and the table is cleared. An operation is one insert or one look-up.

use std::ops::Range;

use anyhow::Result;
use osc_core::{Epoch, Group};

use super::{mix, place};
use crate::case::Case;
use crate::memory::{Arena, zeroed};
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

/// The probes that a thread overlaps.
const BATCH: usize = 64;

/// The key of a free slot. A slot is a key and a value; the key of a value is its [`mix`].
const FREE: u64 = 0;
const SLOT: usize = 2;

struct Table<'a> {
    epoch: &'a Epoch<'a, u64>,
    starts: &'a [usize],
    /// On each rank.
    slots: usize,
}

/// A search for the slot of one key.
struct Probe {
    key: u64,
    value: u64,
    rank: usize,
    slot: usize,
    /// The slots passed so far.
    distance: usize,
    /// What the slot held.
    found: [u64; SLOT],
}

impl Table<'_> {
    /// Tops `probes` up from `values`, and says whether any are left to do.
    fn refill(&self, probes: &mut Vec<Probe>, values: &mut Range<u64>) -> bool {
        probes.extend(values.take(BATCH - probes.len()).map(|value| {
            let key = mix(value);
            let (rank, slot) = place(key, self.starts.len(), self.slots);
            Probe { key, value, rank, slot, distance: 0, found: [FREE; SLOT] }
        }));
        !probes.is_empty()
    }

    fn offset(&self, probe: &Probe) -> usize {
        self.starts[probe.rank] + SLOT * probe.slot
    }

    /// Moves `probe` to the next slot, unless it has been all round the table.
    fn advance(&self, probe: &mut Probe) -> bool {
        probe.slot += 1;
        if probe.slot == self.slots {
            (probe.rank, probe.slot) = ((probe.rank + 1) % self.starts.len(), 0);
        }
        probe.distance += 1;
        probe.distance < self.starts.len() * self.slots
    }

    fn insert(&self, mut values: Range<u64>, probes: &mut Vec<Probe>) -> Result<()> {
        while self.refill(probes, &mut values) {
            let batch = probes.iter_mut();
            self.epoch.scope(|scope| {
                for probe in batch {
                    let offset = self.offset(probe);
                    scope.compare_swap(FREE, probe.key, &mut probe.found[0], probe.rank, offset)?;
                }
                Ok(())
            })?;
            for probe in probes.iter().filter(|probe| probe.found[0] == FREE) {
                self.epoch.put(&[probe.value], probe.rank, self.offset(probe) + 1)?;
            }
            probes.retain_mut(|probe| probe.found[0] != FREE && self.advance(probe));
        }
        Ok(self.epoch.flush_all()?)
    }

    /// How many of `values` are in the table, under their keys.
    fn look_up(&self, mut values: Range<u64>, probes: &mut Vec<Probe>) -> Result<usize> {
        let mut present = 0;
        while self.refill(probes, &mut values) {
            let batch = probes.iter_mut();
            self.epoch.scope(|scope| {
                for probe in batch {
                    let offset = self.offset(probe);
                    scope.get(&mut probe.found[..], probe.rank, offset)?;
                }
                Ok(())
            })?;
            probes.retain_mut(|probe| {
                present += usize::from(probe.found == [probe.key, probe.value]);
                ![probe.key, FREE].contains(&probe.found[0]) && self.advance(probe)
            });
        }
        Ok(present)
    }
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let slots = case.size / size_of::<[u64; SLOT]>();
    let (keys, all_threads) = (slots / 2 / case.threads, group.size() * case.threads);
    let values = |round: u64, thread: usize| {
        let first = 1 + (round * all_threads as u64 + (thread % all_threads) as u64) * keys as u64;
        first..first + keys as u64
    };
    let arena = Arena::<u64>::open(group, case.flavor, SLOT * slots)?;
    let empty = zeroed(SLOT * slots)?;
    let stopwatch = Stopwatch::new(case, Pace::Coupled(group));

    let guard = arena.window.lock_all()?;
    let table = Table { epoch: &guard, starts: &arena.starts, slots };
    let threads = team::run(case.threads, |member| {
        let thread = group.rank() * case.threads + member.index;
        let mut probes = Vec::with_capacity(BATCH);
        let mut right = true;
        let laps = stopwatch.time(member, |round| {
            table.insert(values(round, thread), &mut probes)?;
            member.meet_for(|| Ok(group.barrier()?))?;
            right &= table.look_up(values(round, thread + case.threads), &mut probes)? == keys;
            member.meet_for(|| {
                group.barrier()?;
                arena.write(0, &empty)?;
                Ok(group.barrier()?)
            })
        })?;
        Ok((laps, right))
    })?;
    guard.unlock()?;

    let timing = Timing::new(threads.iter().map(|(laps, _)| laps), group.size() * 2 * keys);
    let verified = threads.iter().all(|&(_, right)| right);
    Ok(Outcome::new(timing, arena.close()?, verified).of_both())
}
