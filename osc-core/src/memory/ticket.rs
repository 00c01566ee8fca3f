//! A reader-writer lock that serves requests in the order made, so that neither kind starves.
//!
//! It only counts, and never waits: whoever holds a ticket asks whether its turn has come. So it
//! serves a thread that spins and a receiver that parks alike, and works in shared memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::shim::{AtomicU32, AtomicU64};
use crate::sys::fence;

/// Whether a lock on a target admits other holders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LockKind {
    /// Other shared holders are admitted.
    #[doc(alias = "MPI_LOCK_SHARED")]
    Shared,
    /// No other holder is admitted.
    #[doc(alias = "MPI_LOCK_EXCLUSIVE")]
    Exclusive,
}

impl LockKind {
    /// Writers count in the low half of a word and readers in the high. A carry between the halves
    /// does no harm, since both words of the lock get it at the same count.
    #[inline]
    fn unit(self) -> u64 {
        match self {
            Self::Shared => 1 << 32,
            Self::Exclusive => 1,
        }
    }
}

/// The shared memory of a lock. All zeros is its first state.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LockWords {
    requested: AtomicU64,
    released: AtomicU64,
    /// What `released` will be after a writer's release that has been announced.
    announced: AtomicU64,
}

#[derive(Clone, Copy)]
pub(crate) struct TicketLock<'a> {
    words: &'a LockWords,
    /// The requests that count as made from the start.
    reserved: u64,
}

/// A place in the queue. It must be waited for and then released, or nobody behind it is served.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    kind: LockKind,
    /// The requests made before this one.
    ahead: u64,
}

impl<'a> TicketLock<'a> {
    /// A lock that starts free, or if it `is_biased` with one shared holder. That hold is
    /// implicit, since writing this page would make a window over TCP a fifth slower to create.
    #[inline(always)]
    pub fn new(words: &'a LockWords, is_biased: bool) -> Self {
        Self { words, reserved: u64::from(is_biased) * LockKind::Shared.unit() }
    }

    #[inline]
    pub fn request(&self, kind: LockKind) -> Ticket {
        Ticket {
            kind,
            ahead: self.words.requested.fetch_add(kind.unit(), SeqCst).wrapping_add(self.reserved),
        }
    }

    /// Whether the ticket holds the lock: a writer once all before it have left, a reader once the
    /// writers before it have.
    #[inline]
    pub fn is_granted(&self, ticket: Ticket) -> bool {
        let released = self.words.released.load(Acquire);
        match ticket.kind {
            LockKind::Shared => released as u32 == ticket.ahead as u32,
            LockKind::Exclusive => released == ticket.ahead,
        }
    }

    /// Takes the lock if a request would be granted at once.
    #[inline]
    pub fn try_acquire(&self, kind: LockKind) -> bool {
        let take = |requested: u64| {
            let ticket = Ticket { kind, ahead: requested.wrapping_add(self.reserved) };
            self.is_granted(ticket).then(|| requested.wrapping_add(kind.unit()))
        };
        self.words.requested.fetch_update(SeqCst, Relaxed, take).is_ok()
    }

    /// Releases the lock and says whether anyone else holds or wants it. If this misses a request,
    /// its maker sees the release after a full fence, as a thread makes before it sleeps.
    #[inline]
    pub fn release(&self, kind: LockKind) -> bool {
        let released =
            self.words.released.fetch_add(kind.unit(), Release).wrapping_add(kind.unit());
        fence::beside_update();
        self.words.requested.load(Relaxed).wrapping_add(self.reserved) != released
    }

    /// Comes before a full fence that the writer makes anyway, and lets it use
    /// [`release_announced`](Self::release_announced) after that.
    #[inline]
    pub fn announce_release(&self) {
        self.words.announced.store(self.words.released.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// A writer's [`release`](Self::release) without an atomic update, which is a fifth of the time
    /// of a lock, put and unlock. If this misses a request, its maker sees the announcement after a
    /// full fence, and must not rely on being woken.
    #[inline]
    pub fn release_announced(&self) -> bool {
        let released = self.words.released.load(Relaxed).wrapping_add(1);
        let is_wanted = self.words.requested.load(Relaxed).wrapping_add(self.reserved) != released;
        self.words.released.store(released, Release);
        is_wanted
    }

    /// Whether a release has been announced and not yet made. Ask this before `is_granted`.
    pub fn is_being_released(&self) -> bool {
        self.words.announced.load(Relaxed) == self.words.released.load(Relaxed).wrapping_add(1)
    }

    /// Whether a writer holds or wants the lock.
    #[inline]
    pub fn has_writer(&self) -> bool {
        self.words.requested.load(SeqCst) as u32 != self.words.released.load(Relaxed) as u32
    }
}

/// What an origin can know of the bias: the shared lock that a rank holds on its own window on
/// behalf of every `lock_all`. `sync::bias` has the protocol. All zeros is a bias that is held.
#[derive(Default)]
#[repr(C)]
pub(crate) struct BiasWords {
    is_released: AtomicU32,
    /// The try-locks that have asked for the bias to be released, and those that have had an answer.
    asked: AtomicU64,
    answered: AtomicU64,
}

impl BiasWords {
    /// It is set before the bias requests the lock. So a writer that has made its own request and
    /// then reads false is ahead of the bias.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_released.load(SeqCst) == 0
    }

    pub fn set_held(&self, held: bool) {
        self.is_released.store((!held).into(), SeqCst);
    }

    /// Asks for the release, and returns the number of the question.
    pub fn ask(&self) -> u64 {
        self.asked.fetch_add(1, SeqCst) + 1
    }

    /// The number of the latest question.
    pub fn asked(&self) -> u64 {
        self.asked.load(SeqCst)
    }

    /// Whether the bias has been released since this question, or found to be in use.
    pub fn is_answered(&self, question: u64) -> bool {
        self.answered.load(SeqCst) >= question || !self.is_held()
    }

    /// Answers all questions up to this one, and says whether any was open.
    pub fn answer(&self, question: u64) -> bool {
        self.answered.fetch_max(question, SeqCst) < question
    }
}
