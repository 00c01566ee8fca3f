//! Adding transfers, divided between batches where they do not fit.

use std::sync::atomic::Ordering::Relaxed;

use super::{Open, Sender};
use crate::Result;
use crate::memory::transfer::{Position, Transfer};
use crate::protocol::aggregated::reply::Whole;
use crate::protocol::channel::Issuer;

/// A block no longer than this is never divided between batches.
const INDIVISIBLE: usize = 512;

impl Sender {
    /// Adds a transfer that is not empty. Its source is free on return.
    #[inline(always)]
    pub fn append(&self, transfer: &Transfer, whole: Option<&Whole>, issuer: Issuer) -> Result<()> {
        let mut open = self.lock();
        if transfer.target.bytes() > open.state().batch.room()
            || !(open.is_begun() || self.try_begin(&mut open))
        {
            crate::memory::racy::rarely();
            drop(open);
            return self.append_in_parts(*transfer, whole, issuer);
        }
        self.record(&mut open, transfer, whole);
        Ok(())
    }

    #[inline(never)]
    pub(in crate::protocol::aggregated) fn append_in_parts(
        &self,
        transfer: Transfer,
        whole: Option<&Whole>,
        issuer: Issuer,
    ) -> Result<()> {
        let (span, granule, mut at) =
            (transfer.target, transfer.action.granule(), Position::default());
        while at.index < span.count {
            let (mut open, rest) = (self.open_batch(issuer)?, span.block - at.within);
            let wanted = rest + span.block * (span.count - at.index - 1);
            open.state().batch.grow(&self.link.pools, wanted, self.sizes.capacity);
            let room = open.state().batch.room();
            let (block, count) = match rest {
                _ if rest <= room && at.within == 0 => {
                    (rest, (span.count - at.index).min(room / rest))
                }
                _ if rest <= room => (rest, 1),
                _ if room > INDIVISIBLE => {
                    (room - room % if room < 8 * granule { granule } else { 8 * granule }, 1)
                }
                _ => (0, 0),
            };
            if block != 0 {
                let part = transfer.part(at, block, count);
                self.record(&mut open, &part, whole);
                at.advance(&part.target, span.block);
            }
            if at.index < span.count && (block == 0 || open.state().batch.room() <= INDIVISIBLE) {
                self.transmit(&mut open, false);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn record(&self, open: &mut Open<'_>, transfer: &Transfer, whole: Option<&Whole>) {
        let (state, fetches) = open.parts();
        state.batch.push(fetches, transfer, whole);
        if transfer.action.fetches() {
            self.note_fetch();
        }
    }

    /// Notes that the open batch, which is locked, fetches something.
    #[inline]
    pub(in crate::protocol::aggregated) fn note_fetch(&self) {
        self.last_fetch.store(self.tracker.begun(), Relaxed);
    }
}
