//! All-gather. Short blocks travel in one pass, and long ones round a ring after it.

use bytemuck::Pod;

use super::Turn;
use super::dissemination::Payload;
use super::stream::Step;
use crate::error::ensure;
use crate::wire::Records;
use crate::{Result, wire};

/// All ranks' elements, one after another. An element is not empty.
pub(crate) fn all_gather<T: Pod>(turn: &mut Turn<'_>, mine: &[T]) -> Result<Vec<T>> {
    let mine: &[u8] = bytemuck::cast_slice(mine);
    let (rank, size) = (turn.team.rank, turn.team.size());
    let is_short = mine.len() <= turn.team.short_block();
    let mut payload =
        Gather::new(&wire::join(&mine.len(), if is_short { mine } else { &[] }), size);
    let streams = turn.open_streams(&mut payload)?;
    let records = payload.finish(rank);
    ensure!(records.ranks() == size, Protocol, "an all-gather is cut short");
    let records = split_each::<usize>(&records)?;

    let len: usize = records.iter().map(|record| record.0).sum();
    let mut all = bytemuck::zeroed_vec::<T>(len / size_of::<T>());
    let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut all);
    let mut long = Vec::new();
    for (from, &(len, short)) in records.iter().enumerate() {
        let block = rest.split_off_mut(..len).unwrap_or_default();
        if short.len() == block.len() {
            block.copy_from_slice(short);
            continue;
        }
        if from == rank {
            block.copy_from_slice(mine);
        }
        long.resize_with(size, Default::default);
        long[from] = block;
    }
    for step in 0..long.len().saturating_sub(1) {
        let [sent, received] = [step, step + 1].map(|back| turn.team.before(back));
        let into = std::mem::take(&mut long[received]);
        let (to, from) = (turn.team.after(1), turn.team.before(1));
        streams.exchange(Step::new(step).send(to, long[sent]).receive(from, into))?;
        long[received] = into;
    }
    Ok(all)
}

/// [`wire::split`] of each rank's record.
pub(crate) fn split_each<T: Pod>(records: &Records) -> Result<Vec<(T, &[u8])>> {
    records.iter().enumerate().map(|(rank, record)| wire::split(record, rank)).collect()
}

/// Each rank passes on what it has, so that doubles with every round. Equal values of neighbouring
/// ranks travel once.
pub(super) struct Gather {
    /// This rank's value and those of the ranks before it, nearest first. Each follows the number
    /// of ranks that have it, and its length.
    runs: Vec<u8>,
    /// Where the last run starts.
    last: usize,
    size: usize,
}

impl Gather {
    pub fn new(mine: &[u8], size: usize) -> Self {
        Self { runs: wire::join(&[1, mine.len()], mine), last: 0, size }
    }

    fn pop<'a>(runs: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
        let [ranks, len] = wire::take::<[usize; 2]>(runs)?;
        Some((ranks, runs.split_off(..len)?))
    }

    /// The values in rank order, for the one who is `rank`.
    pub fn finish(&self, rank: usize) -> Records {
        let (mut rest, mut left) = (&self.runs[..], self.size);
        let mut runs = Vec::new();
        while let Some((ranks, value)) = Self::pop(&mut rest) {
            // The first `rank + 1` are ranks `rank` down to 0, and the others start from the last.
            let (ranks, seen) = (ranks.min(left), self.size - left);
            let low = ranks.min((rank + 1).saturating_sub(seen));
            runs.push(([low, ranks - low], value));
            left -= ranks;
        }
        let mut all = Records::default();
        for half in 0..2 {
            runs.iter().rev().for_each(|(ranks, value)| all.push(value, ranks[half]));
        }
        all
    }
}

impl Payload for Gather {
    fn outgoing(&mut self, distance: usize) -> &[u8] {
        let (mut rest, mut wanted) = (&self.runs[..], distance.min(self.size - distance));
        while wanted != 0
            && let Some((ranks, _)) = Self::pop(&mut rest)
        {
            wanted = wanted.saturating_sub(ranks);
        }
        &self.runs[..self.runs.len() - rest.len()]
    }

    fn incoming(&mut self, _: usize, bytes: Vec<u8>) {
        let mut rest = &bytes[..];
        while let Some((ranks, value)) = Self::pop(&mut rest) {
            match Self::pop(&mut &self.runs[self.last..]).filter(|last| last.1 == value) {
                Some((before, _)) => {
                    let count = before.saturating_add(ranks).to_ne_bytes();
                    self.runs[self.last..][..count.len()].copy_from_slice(&count);
                }
                None => {
                    self.last = self.runs.len();
                    self.runs.extend(bytemuck::bytes_of(&[ranks, value.len()]).iter().chain(value));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::dissemination;
    use super::*;

    /// Gathers `values`, and returns what each rank has and the most bytes in any message.
    fn gather(values: &[u8]) -> (Vec<Vec<u8>>, usize) {
        let (size, mut longest) = (values.len(), 0);
        let mut all = Vec::from_iter(values.iter().map(|&value| Gather::new(&[value], size)));
        for distance in (0..dissemination::rounds(size)).map(|round| 1 << round) {
            let sent = Vec::from_iter(all.iter_mut().map(|it| it.outgoing(distance).to_vec()));
            for (from, bytes) in sent.into_iter().enumerate() {
                longest = longest.max(bytes.len());
                all[(from + distance) % size].incoming(distance, bytes);
            }
        }
        let of = |(rank, it): (usize, &Gather)| it.finish(rank).iter().flatten().copied().collect();
        (all.iter().enumerate().map(of).collect(), longest)
    }

    #[test]
    fn every_rank_gathers_every_value_however_they_repeat() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for size in (1..40).cycle().take(400) {
            let most = rng.u8(..4);
            let values = Vec::from_iter((0..size).map(|_| rng.u8(..=most)));
            assert_eq!(gather(&values).0, vec![values; size]);
        }
    }

    #[test]
    fn equal_values_travel_once() {
        assert_eq!(gather(&[7; 1000]).1, gather(&[7; 2]).1);
    }
}
