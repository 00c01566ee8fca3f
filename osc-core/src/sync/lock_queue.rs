//! The order in which the threads of one process get at a target's lock, which belongs to the
//! process as a whole. Like the lock itself it is first come, first served.

use crate::Result;
use crate::error::ensure;
use crate::memory::ticket::LockKind;

/// A thread, and the target whose lock it has or wants.
pub(crate) type Claimant = (usize, usize);

/// The threads that have a lock or wait for one, in the order that they came.
#[derive(Default)]
pub(crate) struct LockQueue {
    line: Vec<(Claimant, LockKind)>,
    /// Counts the shared locks that have overlapped with another thread's.
    overlaps: u32,
}

impl LockQueue {
    /// Puts a thread in line, and says whether it is its turn.
    #[inline]
    pub fn join(&mut self, claimant: Claimant, kind: LockKind) -> Result<bool> {
        let Some(place) = self.place_of(claimant) else {
            self.enter(claimant, kind);
            return Ok(self.is_clear(self.line.len() - 1));
        };
        ensure!(
            kind == LockKind::Shared && self.line[place].1 == kind,
            Sync,
            "this thread already has a lock on rank {}, and one of the two is exclusive",
            claimant.1
        );
        // At the back it might be behind a writer, and so wait for itself.
        self.line.insert(place, (claimant, kind));
        Ok(true)
    }

    /// Puts a thread that is not in line at its end.
    #[inline]
    pub fn enter(&mut self, claimant: Claimant, kind: LockKind) {
        self.line.push((claimant, kind));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub fn has_turn(&self, claimant: Claimant) -> bool {
        self.place_of(claimant).is_some_and(|place| self.is_clear(place))
    }

    /// Changes the kind of lock that a thread is in line for.
    pub fn change(&mut self, claimant: Claimant, kind: LockKind) {
        self.line.iter_mut().filter(|turn| turn.0 == claimant).for_each(|turn| turn.1 = kind);
    }

    /// Takes one of a thread's places out of the line, and says whether any others are left.
    #[inline]
    pub fn leave(&mut self, claimant: Claimant) -> bool {
        match self.place_of(claimant) {
            Some(place) if place + 1 == self.line.len() => self.line.truncate(place),
            Some(place) => _ = self.line.remove(place),
            None => {}
        }
        !self.is_empty()
    }

    /// Whether a thread that is about to join should first find out if a writer is being kept out
    /// by overlapping shared locks. That can take a round trip, so it is true only now and then.
    #[inline]
    pub fn is_time_to_ask(&mut self, claimant: Claimant) -> bool {
        let overlaps = self.place_of(claimant).is_none()
            && self.line.iter().any(|turn| turn.0.1 == claimant.1);
        self.overlaps = self.overlaps.wrapping_add(overlaps.into());
        overlaps && self.overlaps.is_multiple_of(8)
    }

    #[inline]
    fn place_of(&self, claimant: Claimant) -> Option<usize> {
        self.line.iter().position(|turn| turn.0 == claimant)
    }

    /// Whether nothing before this place conflicts with it.
    #[inline]
    fn is_clear(&self, place: usize) -> bool {
        let ((_, target), kind) = self.line[place];
        let mut ahead = self.line[..place].iter().filter(|turn| turn.0.1 == target);
        ahead.all(|turn| turn.1 == LockKind::Shared && kind == LockKind::Shared)
    }
}
