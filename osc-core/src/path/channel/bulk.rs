//! Long blocks, which go out from the program's own buffer instead of being copied to a batch.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::Channel;
use crate::Result;
use crate::path::batch;
use crate::path::reply::{Fetch, Outcome};
use crate::path::transfer::{Position, Transfer};
use crate::runtime::message::ENVELOPE;
use crate::runtime::wait::Wait;

/// From this length on, a message of its own costs a block less than a copy does.
pub(super) const BULK: usize = 32 << 10;

impl Channel {
    /// Sends each part of `transfer` as the last record of a message. A scrap at the end of a block
    /// is copied instead, to share a packet with whatever comes next.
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
        while at.index < span.count {
            let rest = span.block - at.within;
            if self.sizes.is_scrap(rest) && !action.fetches() {
                let scrap = transfer.part(at.index, at.within, rest, 1);
                // SAFETY: it is part of the transfer, for which the caller vouches.
                unsafe { self.append_in_parts(scrap, whole, outcome) }?;
                at.advance(&scrap.target, span.block);
                continue;
            }
            let mut open = self.open_batch()?;
            let (outbox, fetches) = open.parts();
            let filled = (outbox.bytes.len() - ENVELOPE).max(outbox.fetched);
            if !self.sizes.is_scrap(filled) {
                self.transmit(&mut open, false);
                continue;
            }
            // A lone block is likely to be flushed next, and its scrap would be a second message.
            let more = !action.fetches() && self.has_flight();
            let len = self.sizes.part(filled, rest, action.granule(), more);
            let part = transfer.part(at.index, at.within, len, 1);
            batch::push_head(&mut outbox.bytes, &part, whole);
            if action.fetches() {
                fetches.push(Fetch::of(&part, outcome));
                self.last_fetch.store(self.ledger.begun(), Relaxed);
            }
            let operands = (action.operands() != 0)
                .then(|| ptr::slice_from_raw_parts(part.source, part.target.block));
            // The scrap needs a message anyway, and the answer to that can cover this one.
            let is_instalment = len < rest
                && whole.is_none()
                && !action.fetches()
                && outbox.fetched == 0
                && outbox.sent_ahead + filled + rest <= self.sizes.fragment();
            // SAFETY: the caller vouches for the source, and this waits for the loan to be over.
            let loan = unsafe {
                if is_instalment {
                    outbox.sent_ahead += filled + len;
                    self.send_instalment(outbox, operands)
                } else {
                    self.transmit_lending(&mut open, false, operands)
                }
            };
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
