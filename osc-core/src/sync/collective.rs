//! Barrier, all-gather, broadcast and all-reduce, each one or two passes of [`dissemination`].

use parking_lot::MutexGuard;

use super::dissemination::{self, Cargo};
use super::team::{Carrier, Counts, Pass, Team};
use crate::error::error;
use crate::memory::kernel::Kernel;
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

/// A collective of several steps, between which no other thread's can come.
pub(crate) struct Steps<'a> {
    team: &'a Team,
    call: &'a Call<'a>,
    counts: MutexGuard<'a, Counts>,
}

impl Steps<'_> {
    /// Tells all ranks this one's bytes, or its error, and returns its value with everyone's bytes.
    pub fn exchange<T>(&mut self, step: Result<(T, Vec<u8>)>) -> Result<(T, Vec<Vec<u8>>)> {
        let mine = wire::pack_outcome(step.as_ref().map(|(_, bytes)| &bytes[..]));
        let all = self.team.gather(&mut self.counts.passes, self.call, &mine)?;
        let all = wire::unpack_outcomes(all, &(self.call.describe)())?;
        Ok((step?.0, all))
    }

    /// The number of the window that this collective has made.
    pub fn count_window(&mut self) -> u64 {
        self.counts.windows += 1;
        self.counts.windows
    }
}

impl Team {
    #[inline]
    pub fn barrier(&self, call: &Call<'_>) -> Result<()> {
        self.pass(&mut self.take_turn()?.passes, call, &mut ())
    }

    /// Every rank's bytes, in rank order.
    pub fn all_gather(&self, call: &Call<'_>, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather(&mut self.take_turn()?.passes, call, mine)
    }

    /// Begins a collective of several steps.
    pub fn begin<'a>(&'a self, call: &'a Call<'a>) -> Result<Steps<'a>> {
        Ok(Steps { team: self, call, counts: self.take_turn()? })
    }

    /// The check comes first, since in a forked child the lock may be held for ever.
    #[inline]
    fn take_turn(&self) -> Result<MutexGuard<'_, Counts>> {
        self.runtime.check().map(|()| self.counts.lock())
    }

    /// Gives `bytes` the value that it has at `root`. The call vouches that the lengths are equal.
    pub fn broadcast(&self, call: &Call<'_>, root: usize, bytes: &mut [u8]) -> Result<()> {
        self.spread(&mut self.take_turn()?.passes, call, root, bytes)
    }

    /// Combines all ranks' `bytes` in rank order at one rank, so that all get the very same bits.
    pub fn all_reduce(&self, call: &Call<'_>, kernel: &Kernel, bytes: &mut [u8]) -> Result<()> {
        let (passes, last) = (&mut self.take_turn()?.passes, self.size() - 1);
        let mut cargo = Reduce {
            partial: bytes.to_vec(),
            before_last: last - self.rank,
            size: self.size(),
            kernel,
        };
        self.pass(passes, call, &mut cargo)?;
        self.spread(passes, call, last, &mut cargo.partial)?;
        bytes.copy_from_slice(&cargo.partial);
        Ok(())
    }

    fn spread(
        &self,
        passes: &mut u64,
        call: &Call<'_>,
        root: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let after_root = (self.rank + self.size() - root) % self.size();
        let mut cargo = Spread { own: bytes, received: Vec::new(), after_root, size: self.size() };
        self.pass(passes, call, &mut cargo)?;
        let received = cargo.received;
        if after_root != 0 {
            bytes.iter_mut().zip(received).for_each(|(byte, value)| *byte = value);
        }
        Ok(())
    }

    fn gather(&self, passes: &mut u64, call: &Call<'_>, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let size = self.size();
        let mut cargo = Gather { entries: wire::join(&(mine.len() as u64), mine), size };
        self.pass(passes, call, &mut cargo)?;
        let (mut all, mut rest) = (vec![Vec::new(); size], &cargo.entries[..]);
        for back in 0..size {
            let entry = Gather::pop(&mut rest)
                .ok_or_else(|| error!(Protocol, "an all-gather is cut short"))?;
            all[(self.rank + size - back) % size] = entry.to_vec();
        }
        Ok(all)
    }

    #[inline]
    fn pass(&self, passes: &mut u64, call: &Call<'_>, cargo: &mut impl Cargo) -> Result<()> {
        self.runtime.check()?;
        if call.carrier.is_none() {
            self.runtime.hurry_chores();
        }
        *passes += 1;
        let courier = Pass { team: self, number: *passes, kind: call.kind, carrier: call.carrier };
        match dissemination::pass((self.rank, self.size()), call.signature, &courier, cargo)? {
            true => Ok(()),
            false => Err(self.explain(passes, call).unwrap_or_else(|error| error)),
        }
    }

    /// The error of a mismatch, which all ranks have just learnt of.
    #[cold]
    fn explain(&self, passes: &mut u64, call: &Call<'_>) -> Result<Error> {
        let mine = wire::join(&call.signature, (call.describe)().as_bytes());
        let all = self.gather(passes, &Call::new(Kind::Explain, 0, &String::new), &mine)?;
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

/// Each rank passes on what it has, so that doubles with every round.
struct Gather {
    /// This rank's bytes and those of the ranks before it, nearest first, each after its length.
    entries: Vec<u8>,
    size: usize,
}

impl Gather {
    fn pop<'a>(entries: &mut &'a [u8]) -> Option<&'a [u8]> {
        let len = wire::take::<u64>(entries)?;
        entries.split_off(..len as usize)
    }
}

impl Cargo for Gather {
    fn outgoing(&self, distance: usize) -> &[u8] {
        let mut rest = &self.entries[..];
        (0..distance.min(self.size - distance)).for_each(|_| _ = Self::pop(&mut rest));
        &self.entries[..self.entries.len() - rest.len()]
    }

    fn incoming(&mut self, _: usize, bytes: Vec<u8>) {
        self.entries.extend(bytes);
    }
}

/// A binomial tree from the root: those who have the bytes send them to those who do not.
struct Spread<'a> {
    own: &'a [u8],
    received: Vec<u8>,
    after_root: usize,
    size: usize,
}

impl Cargo for Spread<'_> {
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

impl Cargo for Reduce<'_> {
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
