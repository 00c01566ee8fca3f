//! A collective call, and a thread's turn at making it by passes of [`dissemination`].

use std::mem;

use parking_lot::MutexGuard;

use super::barrier;
use super::dissemination::{self, Payload};
use super::gather::{Gather, split_each};
use super::stream::{Inbox, Streams};
use super::team::{Carrier, Counts, Pass, Team};
use crate::error::{ensure, error};
use crate::wire::Records;
use crate::{Result, wire};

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
    AllToAll,
    Gather,
    Scatter,
    Reduce,
    Scan,
    Initialised,
    ReadOnly,
    EndOfReadOnly,
    Mailbox,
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
            Self::AllToAll => "its part of an all-to-all",
            Self::Gather => "its part of a gather",
            Self::Scatter => "its part of a scatter",
            Self::Reduce => "its part of a reduction",
            Self::Scan => "its part of a scan",
            Self::ReadOnly | Self::EndOfReadOnly => {
                "its turn at the start or end of a read-only epoch"
            }
            Self::Mailbox => "its part in making a mailbox",
            Self::Create | Self::Initialised => "its part in making a window",
            Self::Fence | Self::LastFence => "its turn in a fence",
            Self::Free => "its turn in freeing a window",
            Self::Finalize => "its turn in finalize",
        }
    }
}

/// A collective call, as far as all ranks must make the same one.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(super) kind: Kind,
    pub(super) signature: u64,
    describe: &'a dyn Fn() -> String,
    carrier: Option<Carrier<'a>>,
}

impl<'a> Call<'a> {
    /// `detail` is a number or a digest that stands for the object and the arguments.
    #[inline]
    pub fn new(kind: Kind, detail: u64, describe: &'a dyn Fn() -> String) -> Self {
        Self { kind, signature: detail << 8 | kind as u64, describe, carrier: None }
    }

    /// A plain barrier, blocking or not.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, 0, &|| "a barrier".into())
    }

    /// For a barrier whose next rank is reached by messages.
    pub fn carried_by(self, carrier: Carrier<'a>) -> Self {
        Self { carrier: Some(carrier), ..self }
    }
}

/// A thread's turn at a team's collectives. No other thread's can come between those that it makes.
pub(crate) struct Turn<'a> {
    pub(super) team: &'a Team,
    pub(super) call: Call<'a>,
    pub(super) counts: MutexGuard<'a, Counts>,
}

impl<'a> Turn<'a> {
    /// The check comes first, since in a forked child the lock may be held for ever.
    #[inline(always)]
    pub fn take(team: &'a Team, call: &Call<'a>) -> Result<Self> {
        team.runtime.check()?;
        let mut counts = team.counts.lock();
        if team.barriers.has_any() {
            // They get a turn of their own, so that the one returned is built in place.
            let mut earlier = Self { team, call: Call::barrier(), counts };
            barrier::finish_all(&mut earlier)?;
            counts = earlier.counts;
        }
        Ok(Self { team, call: *call, counts })
    }

    #[inline(always)]
    pub fn barrier(&mut self) -> Result<()> {
        self.carry(&mut ())
    }

    pub fn all_gather(&mut self, mine: &[u8]) -> Result<Records> {
        let mut payload = Gather::new(mine, self.team.size());
        self.carry(&mut payload)?;
        let all = payload.finish(self.team.rank);
        ensure!(all.ranks() == self.team.size(), Protocol, "an all-gather is cut short");
        Ok(all)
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

    /// Makes one pass of [`dissemination`], which also shows that all ranks are in this call.
    #[inline(always)]
    pub(super) fn carry(&mut self, payload: &mut impl Payload) -> Result<()> {
        let (team, Call { kind, signature, carrier, .. }) = (self.team, self.call);
        team.runtime.check()?;
        if carrier.is_none() {
            team.runtime.progress.send_deferred();
        }
        self.counts.passes += 1;
        let transport = Pass { team, number: self.counts.passes, kind, carrier };
        let agreed = dissemination::pass((team.rank, team.size()), signature, &transport, payload)?;
        if agreed { Ok(()) } else { self.explain(self.call) }
    }

    /// [`carry`](Self::carry), after which the ranks may exchange long blocks.
    #[inline]
    pub(super) fn open_streams(&mut self, payload: &mut impl Payload) -> Result<Streams<'a>> {
        let team = self.team;
        let inbox = team.streams.get_or_init(|| Inbox::register(team));
        self.carry(payload)?;
        Ok(Streams { team, inbox, pass: self.counts.passes, kind: self.call.kind })
    }

    /// Returns the error of a mismatch, which all ranks have just learnt of. This one is in `call`.
    #[cold]
    pub(super) fn explain(&mut self, call: Call<'_>) -> Result<()> {
        let mine = wire::join(&call.signature, (call.describe)().as_bytes());
        let own = mem::replace(&mut self.call, Call::new(Kind::Explain, 0, &String::new));
        let all = self.all_gather(&mine);
        self.call = own;
        let all = all?;
        let calls = split_each::<u64>(&all)?;
        let other = calls.iter().position(|call| call.0 != calls[0].0).unwrap_or(0);
        let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(calls[rank].1));
        Err(error!(
            Mismatch,
            "the ranks' collective calls differ: rank 0 is in {first}, but rank {other} in {second}"
        ))
    }
}
