//! Counting the k-mers of all ranks' reads, each in the hash table of the rank that its hash picks.

use std::collections::HashMap;

use anyhow::Result;
use osc_core::Group;

use super::{mix, place};
use crate::case::Case;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

const K: usize = 31;

/// A rank's bases. They start halfway along those of the rank before it, so k-mers repeat.
fn read_of(rank: usize, len: usize) -> Vec<u8> {
    (0..len + K - 1).map(|at| (mix((rank * len / 2 + at + 1) as u64) & 3) as u8).collect()
}

#[inline]
fn kmers(read: &[u8]) -> impl Iterator<Item = u64> {
    let shift = |kmer: u64, &base: &u8| (kmer << 2 | u64::from(base)) & ((1 << (2 * K)) - 1);
    let mut kmer = read[..K - 1].iter().fold(0, shift);
    read[K - 1..].iter().map(move |base| {
        kmer = shift(kmer, base);
        kmer
    })
}

/// A slot is a k-mer and its count, which is 0 if it is free. The table is never full.
#[inline]
fn count(table: &mut [[u64; 2]], kmer: u64) {
    let mask = table.len() - 1;
    let mut slot = mix(kmer) as usize & mask;
    while table[slot][1] != 0 && table[slot][0] != kmer {
        slot = (slot + 1) & mask;
    }
    table[slot] = [kmer, table[slot][1] + 1];
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let (ranks, read) = (group.size(), read_of(group.rank(), case.size));
    let owner = |kmer| place(mix(kmer), ranks, 1).0;
    let (mailbox, mut table) =
        (group.mailbox()?, vec![[0; 2]; (2 * case.size + 256).next_power_of_two()]);
    let stopwatch = Stopwatch::new(case, Pace::Coupled(group));
    let laps = team::alone(|member| {
        stopwatch.time(member, |_| {
            table.fill([0; 2]);
            let table = &mut table[..];
            let mut sender = mailbox.sender(move |kmer, _| {
                count(table, kmer);
                Ok(())
            })?;
            kmers(&read).try_for_each(|kmer| sender.send(owner(kmer), kmer))?;
            Ok(sender.finish()?)
        })
    })?;

    let mut expected = HashMap::new();
    for read in (0..ranks).map(|rank| read_of(rank, case.size)) {
        kmers(&read)
            .filter(|&kmer| owner(kmer) == group.rank())
            .for_each(|kmer| *expected.entry(kmer).or_insert(0) += 1);
    }
    let found = table.iter().filter(|slot| slot[1] != 0).map(|&[kmer, count]| (kmer, count));
    let verified = HashMap::from_iter(found) == expected;
    Ok(Outcome::of_messages(Timing::new([&laps], ranks * case.size), verified))
}
