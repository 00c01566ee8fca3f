//! What becomes of a channel that nobody flushes or uses.

use std::sync::atomic::Ordering::Acquire;

use super::{Open, RingState, Sender};
use crate::runtime::progress::Ticked;

impl Sender {
    /// Makes the channel known to flushes of all targets, and to the progress thread.
    #[inline]
    pub(super) fn activate(&self, open: &mut Open<'_>) {
        self.link.note_work();
        if open.state().last_ticked.is_none() {
            crate::memory::racy::rarely();
            open.state().last_ticked = Some(0);
            if let Some(channel) = self.link.channel.upgrade() {
                self.link.runtime.progress.defer(channel);
            }
        }
    }

    /// Keeps operations out, if all that there have been are complete and left nothing to report.
    pub fn lock_if_idle(&self) -> Option<Open<'_>> {
        let mut open = (!self.has_batches()).then(|| self.tracker.try_lock())??;
        let is_idle = open.state().ring == RingState::Closed
            && !self.has_batches()
            && self.backlog.has_returned(self.backlog.lent());
        (is_idle && !self.has_refusal.load(Acquire)).then_some(open)
    }

    /// Sends a batch that was already open at the last tick, and collects replies that nobody has.
    /// Once all is complete it closes the ring, and then gives the buffer back.
    pub fn tick(&self) -> Ticked {
        let Some(mut open) = self.tracker.try_lock().map(|it| self.with_ring(it)) else {
            return Ticked::Again;
        };
        let newest = self.tracker.begun();
        if open.state().last_ticked.replace(newest) != Some(newest) {
            return Ticked::Again;
        }
        if open.is_begun() {
            self.transmit(&mut open, false);
        }
        if !self.tracker.is_complete(newest) {
            drop(open);
            self.link.worker().poll();
            return Ticked::Again;
        }
        let state = open.state();
        if state.ring == RingState::Open {
            self.ring().inspect(|ring| ring.revoke());
            state.ring = RingState::Closing;
            return Ticked::AfterFence;
        }
        (state.ring, state.last_ticked) = (RingState::Closed, None);
        state.batch.release(&self.link.pools);
        open.shrink();
        Ticked::Done
    }

    /// Sends what is buffered, unless another thread has the lock.
    pub fn try_send(&self, release_buffer: bool) {
        let open = (release_buffer || self.has_unsent()).then(|| self.tracker.try_lock());
        let Some(mut open) = open.flatten().map(|it| self.with_ring(it)) else { return };
        if open.is_begun() && (release_buffer || !open.state().batch.records().is_empty()) {
            self.transmit(&mut open, false);
        }
        if release_buffer {
            open.state().batch.release(&self.link.pools);
        }
    }
}
