//! Barrier, all-gather, broadcast and all-reduce, each one or two passes of [`dissemination`].

use parking_lot::MutexGuard;

use super::dissemination::{self, Payload};
use super::team::{Carrier, Counts, Pass, Team};
use crate::error::{ensure, error};
use crate::memory::reduction::Kernel;
use crate::wire::Records;
use crate::{Error, Result, wire};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Barrier = 1,
    Broadcast,
    AllGather,
    AllReduce,
    Split,
    Form,
    Create,
    Fence,
    LastFence,
    Free,
    Finalize,
    /// The pass in which ranks that made different calls tell each other which.
    Explain,
}

impl Kind {
    pub(super) fn awaited(self) -> &'static str {
        match self {
            Self::Barrier => "its turn in a barrier",
            Self::Broadcast => "its part of a broadcast",
            Self::AllGather | Self::Explain => "its part of an all-gather",
            Self::AllReduce => "its part of an all-reduce",
            Self::Split | Self::Form => "its part in making a group",
            Self::Create => "its part in making a window",
            Self::Fence | Self::LastFence => "its turn in a fence",
            Self::Free => "its turn in freeing a window",
            Self::Finalize => "its turn in finalize",
        }
    }
}

/// A collective call, as far as all ranks must make the same one.
pub(crate) struct Call<'a> {
    kind: Kind,
    signature: u64,
    describe: &'a dyn Fn() -> String,
    carrier: Option<Carrier<'a>>,
}

impl<'a> Call<'a> {
    /// `detail` is a number or a digest that stands for the object and the arguments.
    #[inline]
    pub fn new(kind: Kind, detail: u64, describe: &'a dyn Fn() -> String) -> Self {
        Self { kind, signature: detail << 8 | kind as u64, describe, carrier: None }
    }

    /// For a barrier whose next rank is reached by messages.
    pub fn carried_by(self, carrier: Carrier<'a>) -> Self {
        Self { carrier: Some(carrier), ..self }
    }
}

/// A thread's turn at a team's collectives. No other thread's can come between those that it makes.
pub(crate) struct Turn<'a> {
    team: &'a Team,
    call: &'a Call<'a>,
    counts: MutexGuard<'a, Counts>,
}

impl<'a> Turn<'a> {
    /// The check comes first, since in a forked child the lock may be held for ever.
    #[inline]
    pub fn take(team: &'a Team, call: &'a Call<'a>) -> Result<Self> {
        team.runtime.check().map(|()| Self { team, call, counts: team.counts.lock() })
    }

    #[inline]
    pub fn barrier(&mut self) -> Result<()> {
        self.pass(self.call, &mut ())
    }

    pub fn all_gather(&mut self, mine: &[u8]) -> Result<Records> {
        self.gather(self.call, mine)
    }

    /// Tells all ranks this one's bytes, or its error, and returns its value with everyone's bytes.
    pub fn exchange<T>(&mut self, step: Result<(T, Vec<u8>)>) -> Result<(T, Records)> {
        let all =
            self.all_gather(&wire::pack_outcome(step.as_ref().map(|(_, bytes)| &bytes[..])))?;
        let all = all.map(|bytes, rank| wire::unpack_outcome(bytes, rank, self.call.describe))?;
        Ok((step?.0, all))
    }

    /// How many windows the team has made.
    pub fn windows(&mut self) -> &mut u64 {
        &mut self.counts.windows
    }

    /// Gives `bytes` the value that it has at `root`. The call vouches that the lengths are equal.
    pub fn broadcast(&mut self, root: usize, bytes: &mut [u8]) -> Result<()> {
        let size = self.team.size();
        let after_root = (self.team.rank + size - root) % size;
        let mut payload = Spread { own: bytes, received: Vec::new(), after_root, size };
        self.pass(self.call, &mut payload)?;
        let received = payload.received;
        if after_root != 0 {
            bytes.iter_mut().zip(received).for_each(|(byte, value)| *byte = value);
        }
        Ok(())
    }

    /// Combines all ranks' `bytes` in rank order at one rank, so that all get the very same bits.
    pub fn all_reduce(&mut self, kernel: &Kernel, bytes: &mut [u8]) -> Result<()> {
        let (size, last) = (self.team.size(), self.team.size() - 1);
        let mut payload =
            Reduce { partial: bytes.to_vec(), before_last: last - self.team.rank, size, kernel };
        self.pass(self.call, &mut payload)?;
        self.broadcast(last, &mut payload.partial)?;
        bytes.copy_from_slice(&payload.partial);
        Ok(())
    }

    fn gather(&mut self, call: &Call<'_>, mine: &[u8]) -> Result<Records> {
        let mut payload = Gather::new(mine, self.team.size());
        self.pass(call, &mut payload)?;
        let all = payload.finish(self.team.rank);
        ensure!(all.ranks() == self.team.size(), Protocol, "an all-gather is cut short");
        Ok(all)
    }

    #[inline]
    fn pass(&mut self, call: &Call<'_>, payload: &mut impl Payload) -> Result<()> {
        let team = self.team;
        team.runtime.check()?;
        if call.carrier.is_none() {
            team.runtime.progress.send_deferred();
        }
        self.counts.passes += 1;
        let transport =
            Pass { team, number: self.counts.passes, kind: call.kind, carrier: call.carrier };
        match dissemination::pass((team.rank, team.size()), call.signature, &transport, payload)? {
            true => Ok(()),
            false => Err(self.explain(call).unwrap_or_else(|error| error)),
        }
    }

    /// The error of a mismatch, which all ranks have just learnt of.
    #[cold]
    fn explain(&mut self, call: &Call<'_>) -> Result<Error> {
        let mine = wire::join(&call.signature, (call.describe)().as_bytes());
        let all = self.gather(&Call::new(Kind::Explain, 0, &String::new), &mine)?;
        let calls = all.iter().enumerate().map(|(rank, bytes)| wire::split::<u64>(bytes, rank));
        let calls: Vec<_> = calls.collect::<Result<_>>()?;
        let other = calls.iter().position(|call| call.0 != calls[0].0).unwrap_or(0);
        let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(calls[rank].1));
        Ok(error!(
            Mismatch,
            "the ranks' collective calls differ: rank 0 is in {first}, but rank {other} in {second}"
        ))
    }
}

/// Each rank passes on what it has, so that doubles with every round. Equal values of neighbouring
/// ranks travel once.
struct Gather {
    /// This rank's value and those of the ranks before it, nearest first. Each follows the number
    /// of ranks that have it, and its length.
    runs: Vec<u8>,
    /// Where the last run starts.
    last: usize,
    size: usize,
}

impl Gather {
    fn new(mine: &[u8], size: usize) -> Self {
        Self { runs: wire::join(&[1, mine.len()], mine), last: 0, size }
    }

    fn pop<'a>(runs: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
        let [ranks, len] = wire::take::<[usize; 2]>(runs)?;
        Some((ranks, runs.split_off(..len)?))
    }

    /// The values in rank order, for the one who is `rank`.
    fn finish(&self, rank: usize) -> Records {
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
        (0..2).for_each(|half| {
            runs.iter().rev().for_each(|(ranks, value)| all.push(value, ranks[half]))
        });
        all
    }
}

impl Payload for Gather {
    fn outgoing(&self, distance: usize) -> &[u8] {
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

/// A binomial tree from the root: those who have the bytes send them to those who do not.
struct Spread<'a> {
    own: &'a [u8],
    received: Vec<u8>,
    after_root: usize,
    size: usize,
}

impl Payload for Spread<'_> {
    fn outgoing(&self, distance: usize) -> &[u8] {
        match self.after_root {
            0 => self.own,
            after if after < distance && after + distance < self.size => &self.received,
            _ => &[],
        }
    }

    fn incoming(&mut self, distance: usize, bytes: Vec<u8>) {
        if (distance..2 * distance).contains(&self.after_root) {
            self.received = bytes;
        }
    }
}

/// A binomial tree towards the last rank. Each `partial` covers a run of ranks that ends with its own.
struct Reduce<'a> {
    partial: Vec<u8>,
    before_last: usize,
    size: usize,
    kernel: &'a Kernel,
}

impl Payload for Reduce<'_> {
    fn outgoing(&self, distance: usize) -> &[u8] {
        if self.before_last % (2 * distance) == distance { &self.partial } else { &[] }
    }

    fn incoming(&mut self, distance: usize, mut earlier: Vec<u8>) {
        let is_parent = self.before_last.is_multiple_of(2 * distance)
            && self.before_last + distance < self.size;
        if is_parent && earlier.len() == self.partial.len() {
            self.kernel.combine(&mut earlier, &self.partial);
            self.partial = earlier;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gathers `values`, and returns what each rank has and the most bytes in any message.
    fn gather(values: &[u8]) -> (Vec<Vec<u8>>, usize) {
        let (size, mut longest) = (values.len(), 0);
        let mut all = Vec::from_iter(values.iter().map(|&value| Gather::new(&[value], size)));
        for distance in (0..dissemination::rounds(size)).map(|round| 1 << round) {
            let sent = Vec::from_iter(all.iter().map(|it| it.outgoing(distance).to_vec()));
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
