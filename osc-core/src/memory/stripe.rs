//! The spin locks that make updates atomic, each covering stripes of a window.
//!
//! Taking one costs a locked instruction, and for a long update sixteen of those would be an eighth
//! of its time. So that *sweeps* a section instead: it marks the stripes with plain stores and looks
//! for their holders after one fence, while a holder looks for a mark after taking its stripe.
//!
//! A thread that updates in a loop would keep a stripe from one that only looks now and then. So
//! whoever has had to wait *claims* the stripe, and nobody else keeps it until the claimant has had it.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shim::AtomicU32;
use crate::sys::fence;

/// The bytes of a window that one lock covers. An element belongs to the stripe of its first byte.
pub(crate) const STRIPE: usize = 4096;
/// The stripes in a section, which is also the most that an update holds at once.
const SECTION: usize = 16;
const SECTIONS: usize = 16;
/// Fewer stripes than this are cheaper to take one by one.
const WORTH_SWEEPING: usize = 3;

/// All zeros is its first state.
#[cfg_attr(test, derive(Default))]
#[repr(C)]
pub(crate) struct Stripes([[Stripe; SECTION]; SECTIONS]);

/// Each word is 0, or a rank of the world plus one.
#[cfg_attr(test, derive(Default))]
#[repr(C, align(64))]
pub(crate) struct Stripe {
    holder: AtomicU32,
    /// Written only by the section's sweeper.
    mark: AtomicU32,
    /// In the first stripe of a section, its sweeper.
    sweeper: AtomicU32,
    claimant: AtomicU32,
}

impl Stripe {
    /// Takes the lock for world rank `rank`, if it is free.
    #[inline(always)]
    pub fn try_lock(&self, rank: u32) -> bool {
        self.try_lock_as(rank, false)
    }

    #[inline(always)]
    fn try_lock_as(&self, rank: u32, is_claimant: bool) -> bool {
        if self.holder.compare_exchange(0, rank + 1, Acquire, Relaxed).is_err() {
            return false;
        }
        fence::beside_update();
        let gives_way = self.mark.load(Acquire) != 0 || (!is_claimant && self.claimant().is_some());
        if gives_way {
            self.unlock();
        }
        !gives_way
    }

    /// Claims it for world rank `rank`, unless another has. It must then be taken as claimed, or unclaimed.
    pub fn claim(&self, rank: u32) -> bool {
        self.claimant().is_none()
            && self.claimant.compare_exchange(0, rank + 1, Relaxed, Relaxed).is_ok()
    }

    /// Gives up the caller's claim.
    pub fn unclaim(&self) {
        self.claimant.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn claimant(&self) -> Option<usize> {
        (self.claimant.load(Relaxed) as usize).checked_sub(1)
    }

    #[inline(always)]
    pub fn unlock(&self) {
        self.holder.store(0, Release);
    }

    /// The rank that holds or sweeps it.
    pub fn holder(&self) -> Option<usize> {
        (self.holder.load(Relaxed).max(self.mark.load(Relaxed)) as usize).checked_sub(1)
    }
}

/// Some stripes in a row, which are released when it is dropped.
pub(crate) struct Run<'a> {
    stripes: &'a [Stripe],
    /// The first stripe of their section, if they are swept.
    swept: Option<&'a Stripe>,
}

impl Stripes {
    /// The section of a window's stripe number `index`, and its place there.
    #[inline(always)]
    fn locate(&self, index: usize) -> (&[Stripe; SECTION], usize) {
        // Mixing in the high bits keeps apart threads whose offsets differ by a large power of two.
        let mixed = ((index / SECTION) as u32).wrapping_mul(0x9e37_79b9);
        (&self.0[(mixed >> (u32::BITS - SECTIONS.ilog2())) as usize], index % SECTION)
    }

    #[inline(always)]
    pub fn at(&self, offset: usize) -> &Stripe {
        let (section, place) = self.locate(offset / STRIPE);
        &section[place]
    }

    /// Takes the first of the stripes numbered `wanted`, which are some, and as many of the next as
    /// it can at once. If the first is taken, that is the error. Success ends a claim on it.
    #[inline]
    pub fn take(
        &self,
        wanted: Range<usize>,
        rank: u32,
        has_claim: bool,
    ) -> Result<Run<'_>, &Stripe> {
        let (section, first) = self.locate(wanted.start);
        let stripes = &section[first..SECTION.min(first + wanted.len())];
        let sweeps = !has_claim && stripes.len() >= WORTH_SWEEPING;
        if sweeps && let Some(run) = Run::sweep(&section[0], stripes, rank) {
            return Ok(run);
        }
        stripes[0].try_lock_as(rank, has_claim).then_some(()).ok_or(&stripes[0])?;
        if has_claim {
            stripes[0].unclaim();
        }
        let further = stripes[1..].iter().take_while(|stripe| stripe.try_lock(rank)).count();
        Ok(Run { stripes: &stripes[..=further], swept: None })
    }
}

impl<'a> Run<'a> {
    #[inline]
    fn sweep(first: &'a Stripe, stripes: &'a [Stripe], rank: u32) -> Option<Self> {
        first.sweeper.compare_exchange(0, rank + 1, Acquire, Relaxed).ok()?;
        let run = Self { stripes, swept: Some(first) };
        stripes.iter().for_each(|stripe| stripe.mark.store(rank + 1, Relaxed));
        fence::full();
        stripes
            .iter()
            .all(|stripe| stripe.holder.load(Acquire) == 0 && stripe.claimant().is_none())
            .then_some(run)
    }

    pub fn len(&self) -> usize {
        self.stripes.len()
    }
}

impl Drop for Run<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(first) = self.swept else { return self.stripes.iter().for_each(Stripe::unlock) };
        self.stripes.iter().for_each(|stripe| stripe.mark.store(0, Release));
        first.sweeper.store(0, Release);
    }
}

#[cfg(all(test, not(osc_loom)))]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_slices_of_any_power_of_two_start_on_different_stripes() {
        let stripes = Box::<Stripes>::default();
        for slice in (STRIPE.ilog2()..=32).map(|bits| 1 << bits) {
            assert!(!std::ptr::eq(stripes.at(0), stripes.at(slice)), "slices of {slice} bytes");
        }
    }
}
