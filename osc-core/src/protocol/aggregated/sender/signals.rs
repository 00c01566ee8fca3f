//! Adding signals, the steps other than transfers: locks, epochs, notifications and ordering.

use std::sync::atomic::Ordering::Relaxed;

use super::{Open, Sender};
use crate::Result;
use crate::protocol::aggregated::codec::Signal;
use crate::protocol::aggregated::reply::Fetch;
use crate::protocol::channel::Issuer;

impl Sender {
    /// Adds a signal that is not answered, without waiting, and returns the number of its batch.
    pub fn signal(&self, signal: Signal) -> u64 {
        let _open = self.push_signal(signal);
        self.tracker.begun()
    }

    /// Sends a signal that takes effect after all of the channel's operations, without waiting for
    /// those. If the batch `may_stay_open`, none of them can be refused.
    pub fn send_signal(&self, signal: Signal, may_stay_open: bool) {
        /// The least that a part counts for, which limits their number.
        const CHARGE: usize = 1024;
        let mut open = self.push_signal(signal);
        let state = open.state();
        state.follows_rdma = self.link.rdma.is_busy();
        let charge = state.batch.bytes.len().max(CHARGE);
        // The batch's one reply will then cover these operations and later ones.
        if may_stay_open
            && state.batch.fetched == 0
            && state.batch.sent_ahead + charge <= self.sizes.capacity
        {
            self.send_part(state, charge, None);
        } else {
            self.transmit(&mut open, false);
        }
    }

    /// Makes later operations take effect after those so far, without waiting for any of them.
    pub fn order(&self) -> Result<()> {
        let mut open = self.open_batch(Issuer::Blocking)?;
        open.state().batch.push_signal(Signal::Order);
        self.last_order.store(self.tracker.begun(), Relaxed);
        open.state().follows_rdma = self.link.rdma.is_busy();
        open.state().batch.grow(&self.link.pools, 1, self.sizes.capacity);
        if open.state().follows_rdma || open.state().batch.room() == 0 {
            self.transmit(&mut open, false);
        }
        Ok(())
    }

    /// Whether an [`order`](Self::order) is on its way, which only messages would stay behind.
    #[inline]
    pub fn keeps_order(&self) -> bool {
        !self.tracker.is_complete(self.last_order.load(Relaxed))
    }

    /// Sends a signal that is answered, at once: a try-lock must end its batch.
    pub(in crate::protocol::aggregated) fn send_question(
        &self,
        signal: Signal,
        answer: Fetch,
    ) -> u64 {
        let mut open = self.push_signal(signal);
        open.parts().1.push(answer);
        self.transmit(&mut open, false);
        self.tracker.begun()
    }

    fn push_signal(&self, signal: Signal) -> Open<'_> {
        let mut open = self.lock();
        if !open.is_begun() {
            self.begin(&mut open);
        }
        open.state().batch.push_signal(signal);
        open
    }
}
