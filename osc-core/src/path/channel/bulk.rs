//! Long blocks, which go out from the program's own buffer instead of being copied to a batch.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::Channel;
use crate::Result;
use crate::path::batch;
use crate::path::reply::{Fetch, Outcome};
use crate::path::transfer::{Position, Transfer};
use crate::runtime::wait::Wait;

/// From this length on, a message of its own costs a block less than a copy does.
pub(super) const BULK: usize = 32 << 10;

impl Channel {
    /// Sends each fragment of `transfer` as the last record of a batch.
    ///
    /// # Safety
    ///
    /// As for [`append`](Self::append).
    #[inline(never)]
    pub(super) unsafe fn send_bulk(
        &self,
        transfer: Transfer,
        whole: Option<&Range<usize>>,
        outcome: Option<&Outcome>,
    ) -> Result<()> {
        let (action, span, mut at) = (transfer.action, transfer.target, Position::default());
        let fragment = self.fragment - self.fragment % (8 * action.granule());
        while at.index < span.count {
            let part = transfer.part(at.index, at.within, fragment.min(span.block - at.within), 1);
            let mut open = self.open_batch()?;
            let (outbox, fetches) = open.parts();
            batch::push_head(&mut outbox.bytes, &part, whole);
            if action.fetches() {
                fetches.push(Fetch::of(&part, outcome));
                self.last_fetch.store(self.ledger.begun(), Relaxed);
            }
            let operands = (action.operands() != 0)
                .then(|| ptr::slice_from_raw_parts(part.source, part.target.block));
            // SAFETY: the caller vouches for the source, and this waits for the loan to be over.
            let loan = unsafe { self.transmit_lending(&mut open, false, operands) };
            drop(open);
            if let Some(loan) = loan {
                let peers = || vec![self.route.rank];
                let wait = Wait::new("room to send", &peers).on(self.worker());
                self.runtime.wait(wait, || {
                    self.worker().with_port(|port| port.is_over(loan)) == Some(true)
                })?;
            }
            at.advance(&part.target, span.block);
        }
        Ok(())
    }
}
