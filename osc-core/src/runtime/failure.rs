//! How a runtime ends. Failure is fail-stop: the first one known ends it, on every rank.
//!
//! Any thread may decide the end, but the progress thread carries it out: it tells the other ranks,
//! stops the workers, closes the windows, and only then lets calls return the error. So once a
//! call has failed, so will the next, UCX no longer touches any buffer of the program's, and leaving
//! at once cannot outrun the news.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread;
use std::time::{Duration, Instant};

use super::Runtime;
use super::message::system;
use super::topology::Medium;
use crate::error::error;
use crate::sys::fork::Inheritable;
use crate::sys::limits::Limit;
use crate::{Error, Result, ucp};

const RANK_BITS: u32 = 28;
pub(super) const MOST_RANKS: usize = 1 << RANK_BITS;

/// How long a lost connection goes unreported. Its peer may have closed it because of a third
/// rank's failure, and then that news, which names the real culprit, is on its way.
const GRACE: Duration = Duration::from_millis(500);

/// What a rank did to end the job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    Died,
    Left,
    Panicked,
    Unreachable,
    Silent,
    Garbled,
    Exhausted(Limit),
    Device,
    NoRoute,
    Orphaned,
}

impl Cause {
    const ALL: [Self; 13] = [
        Self::Died,
        Self::Left,
        Self::Panicked,
        Self::Unreachable,
        Self::Silent,
        Self::Garbled,
        Self::Exhausted(Limit::Descriptors),
        Self::Exhausted(Limit::Memory),
        Self::Exhausted(Limit::LockedMemory),
        Self::Exhausted(Limit::SharedMemory),
        Self::Device,
        Self::NoRoute,
        Self::Orphaned,
    ];
}

#[derive(Clone, Copy)]
struct Failure {
    culprit: usize,
    witness: usize,
    cause: Cause,
}

impl Failure {
    fn pack(self) -> u64 {
        let code = Cause::ALL.iter().position(|&cause| cause == self.cause).map_or(0, |at| at + 1);
        ((code as u64) << RANK_BITS | self.witness as u64) << RANK_BITS | self.culprit as u64
    }

    fn unpack(word: u64) -> Option<Self> {
        let field = |index: u32| (word >> (index * RANK_BITS)) as usize % MOST_RANKS;
        let cause = *Cause::ALL.get(field(2).checked_sub(1)?)?;
        Some(Self { culprit: field(0), witness: field(1), cause })
    }

    fn error(self, detail: &str) -> Error {
        let Self { culprit, witness, cause } = self;
        let what = match cause {
            Cause::Died => "died".into(),
            Cause::Left => "left without finalizing".into(),
            Cause::Panicked => "panicked".into(),
            Cause::Unreachable => format!("died or lost its connection to rank {witness}"),
            Cause::Silent => format!("did not answer rank {witness} within OSC_PEER_TIMEOUT"),
            Cause::Garbled => format!("sent rank {witness} something that it refused"),
            Cause::Exhausted(limit) => format!("ran out of {limit}"),
            Cause::Device => "could not reach its window's GPU memory".into(),
            Cause::NoRoute => format!(
                "died, or no transport leads there from rank {witness} (check UCX_TLS and \
                 UCX_NET_DEVICES)"
            ),
            Cause::Orphaned => return error!(Launcher, "the launcher of rank {culprit} has gone"),
        };
        let colon = if detail.is_empty() { "" } else { ": " };
        error!(PeerFailed, "rank {culprit} {what}{colon}{detail}").caused_by(culprit)
    }
}

struct Ending {
    /// `None` for a finalize.
    failure: Option<Failure>,
    /// What every later call returns.
    error: Error,
}

/// The stages of a runtime, in the order that it goes through them.
mod stage {
    pub const RUNNING: u8 = 0;
    pub const DECIDED: u8 = 1;
    pub const CARRIED_OUT: u8 = 2;
    /// It is a copy, in a forked child.
    pub const INHERITED: u8 = 3;
}

#[derive(Default)]
pub(super) struct Fate {
    decided: OnceLock<Ending>,
    stage: AtomicU8,
    /// Set for the last step of finalize, in which peers are expected to go away.
    closing: AtomicBool,
    /// The first connection lost: when, to whom and why.
    suspicion: OnceLock<(Instant, usize, Cause, String)>,
}

impl Inheritable for Runtime {
    fn mark_inherited(&self) {
        self.fate.stage.store(stage::INHERITED, Relaxed);
    }
}

impl Runtime {
    /// Fails if the runtime has ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.has_ended() { Err(self.final_error()) } else { Ok(()) }
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.fate.stage.load(Acquire) >= stage::CARRIED_OUT
    }

    /// Whether this process is a forked child of the rank. Its drops must then do nothing.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fate.stage.load(Relaxed) == stage::INHERITED
    }

    /// Waits for the end, which is known to be near, and returns its error.
    #[cold]
    pub fn final_error(&self) -> Error {
        if self.is_inherited() {
            let rank = self.topology.rank;
            return error!(Finalized, "this process was forked from rank {rank}, and has no World");
        }
        while !self.has_ended() {
            thread::sleep(Duration::from_micros(200));
        }
        self.fate.decided.wait().error.clone()
    }

    /// Ends the job because of `culprit`.
    #[cold]
    pub fn fail(&self, culprit: usize, cause: Cause, detail: &str) {
        let failure = Failure { culprit, witness: self.topology.rank, cause };
        self.decide_failure(failure, failure.error(detail));
    }

    /// Ends the job because of `rank`, unless news of another failure comes first.
    pub(super) fn suspect(&self, rank: usize, cause: Cause, why: String) {
        self.fate.suspicion.get_or_init(|| (Instant::now(), rank, cause, why));
    }

    /// Whether a connection has been lost, so that UCX's word of completion is not to be trusted.
    #[inline]
    pub fn has_lost_connection(&self) -> bool {
        self.fate.suspicion.get().is_some()
    }

    /// Takes another rank's report of a failure. Zero is none.
    pub(super) fn hear_failure(&self, word: u64) {
        if let Some(failure) = Failure::unpack(word) {
            self.decide_failure(failure, failure.error(""));
        }
    }

    /// Acts on the reports of mates, and on a suspicion that has had its time.
    pub(super) fn review_reports(&self, now: Instant) {
        self.hear_failure(self.node.own().failure.load(Acquire));
        if let Some((since, rank, cause, why)) = self.fate.suspicion.get()
            && now >= *since + GRACE
        {
            self.fail(*rank, *cause, why);
        }
    }

    /// Ends the job if UCX has run out of something.
    pub(super) fn review_shortage(&self) {
        if let Some((limit, why)) = ucp::log::shortage().and_then(|it| Some((it.limit()?, it))) {
            self.fail(self.topology.rank, Cause::Exhausted(limit), &why.to_string());
        }
    }

    /// Ends the job because this rank is leaving it.
    pub(super) fn decide_to_leave(&self, cause: Cause) {
        let rank = self.topology.rank;
        let failure = Some(Failure { culprit: rank, witness: rank, cause });
        self.decide(failure, error!(Finalized, "the World was dropped without being finalized"));
    }

    pub(super) fn decide_finalized(&self) {
        self.decide(None, error!(Finalized, "the World has been finalized"));
    }

    /// From now on peers may go away.
    pub(super) fn begin_closing(&self) {
        self.fate.closing.store(true, SeqCst);
    }

    pub(super) fn is_closing(&self) -> bool {
        self.fate.closing.load(SeqCst)
    }

    /// Whether the runtime has ended or is about to.
    #[inline]
    pub fn is_decided(&self) -> bool {
        self.fate.stage.load(Acquire) != stage::RUNNING
    }

    fn decide_failure(&self, failure: Failure, error: Error) {
        if !self.is_closing() {
            self.decide(Some(failure), error);
        }
    }

    fn decide(&self, failure: Option<Failure>, error: Error) {
        self.fate.decided.get_or_init(|| Ending { failure, error });
        self.fate.stage.fetch_max(stage::DECIDED, SeqCst);
        self.progress.kick();
    }

    /// Carries out the end that has been decided. It is the progress thread's last act.
    pub(super) fn carry_out_end(&self) {
        let failure = self.fate.decided.wait().failure;
        if let Some(failure) = failure {
            crate::bootstrap::abandon();
            self.announce(failure);
            if self.topology.peers.len() > 1 {
                self.abandon_workers();
            }
        }
        self.pool.close();
        self.close_resources(failure.is_some());
        self.fate.stage.store(stage::CARRIED_OUT, SeqCst);
        self.node.own().bell.ring();
    }

    /// Leaks the workers, since UCX may abort on destroying one whose exchanges are unfinished.
    /// Without progress they touch no buffer again, but a network card would, so a worker that may
    /// have given it work is destroyed all the same.
    fn abandon_workers(&self) {
        let has_hardware = self.topology.peers.iter().any(|peer| peer.best_medium == Medium::Rdma);
        for worker in self.pool.others().chain([self.pool.receiver()]) {
            worker.abandon(has_hardware);
        }
    }

    /// Tells this node through its memory, and by message the ranks a power of two away on either
    /// side. Each of those does the same, so all hear in a logarithmic number of steps.
    fn announce(&self, failure: Failure) {
        /// The least and the most time given to messages that UCX has accepted but may not have sent.
        const LINGER: (Duration, Duration) =
            (Duration::from_millis(50), Duration::from_millis(300));
        let word = failure.pack();
        for mate in self.node.others() {
            let _ = mate.failure.compare_exchange(0, word, SeqCst, Relaxed);
        }
        let (receiver, mut told) = (self.pool.receiver(), false);
        for peer in self.topology.neighbours().filter(|&peer| self.node.mate(peer).is_none()) {
            if peer != failure.culprit || failure.cause == Cause::Garbled {
                receiver.with_port(|port| port.post(peer, system::FAILURE, &[&word.to_ne_bytes()]));
                told = true;
            }
        }
        let start = Instant::now();
        while told && start.elapsed() < if receiver.is_busy() { LINGER.1 } else { LINGER.0 } {
            if !receiver.poll() {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
