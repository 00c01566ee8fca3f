//! Carrying out a transfer on memory that is mapped here, for an origin or for the receiver.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::aggregated::receiver;
use super::target::Target;
use crate::Result;
use crate::error::error;
use crate::memory::control::Control;
use crate::memory::reduction::Kernel;
use crate::memory::stripe::{STRIPE, Stripe};
use crate::memory::transfer::{Action, Descriptor, Position, Transfer};
use crate::memory::{lock_free, racy};
use crate::runtime::node::Node;
use crate::runtime::wait::Wait;
use crate::runtime::{Runtime, hazard};
use crate::sys::fence;

/// A thread claims a stripe once it has waited this long. Claiming at once would make all the others
/// wait whenever a claimant had lost its core.
const PATIENCE: Duration = Duration::from_micros(200);

/// A word this far into a window is likely to miss the cache, and is fetched while the atomic
/// instruction before it finishes. That takes a tenth off random updates, but slows a contended word.
const BEYOND_CACHE: usize = 1 << 20;
/// The processor does not foresee the jumps between blocks up to this long, so an update fetches ahead.
/// Tiles that cores with different caches add to go 1.35 times as fast.
const SHORT_BLOCK: usize = 1024;
const BLOCKS_AHEAD: usize = 8;

/// A thread that makes atomic updates to one rank's part of a window.
#[derive(Clone, Copy)]
pub(crate) struct Updater<'a> {
    pub control: &'a Control,
    /// This rank in the world, and its node, which only tests leave out.
    pub rank: u32,
    pub node: Option<&'a Node>,
    /// Up to this many elements in a row may be separate updates of a word that a batch has joined.
    /// They do not end the lock-free mode.
    pub most_words: usize,
}

/// How far [`apply`] has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub position: Position,
    /// Whether it has claimed the stripe there.
    pub has_claim: bool,
}

/// What [`apply`] has stopped for.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle<'a> {
    Stripe(&'a Stripe),
    /// A thread of this rank of the world is in the midst of a lock-free update.
    Hazard(usize),
}

/// Carries out a contiguous action on `len` bytes at `at`, which is `offset` into the window, if
/// that is quick: an update must need no lock, or lie in one stripe that is free.
///
/// # Safety
///
/// `at` is valid for `len` bytes, and `source` and `result` as the action needs.
#[inline(always)]
pub(crate) unsafe fn try_at_once<'a>(
    action: Action,
    (source, result): (*const u8, *mut u8),
    (at, offset, len): (*mut u8, usize, usize),
    updater: impl Fn() -> Updater<'a>,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        match action {
            Action::Put => racy::copy(source, at, len),
            Action::Get => racy::load(at, result, len),
            Action::Update(kernel) | Action::Fetch(kernel) => {
                let (control, result) = (updater().control, action.fetches().then_some(result));
                if !control.mode.is_locked() {
                    if len == kernel.size()
                        && lock_free::is_word(kernel, at)
                        && let Some(node) = updater().node
                        && let Some(hazard) = hazard::get(node)
                        && let Some(_entered) = control.mode.enter(hazard)
                    {
                        if offset >= BEYOND_CACHE {
                            racy::prefetch(at);
                        }
                        lock_free::update(kernel, result, at, source);
                        return true;
                    }
                    return false;
                }
                // If both are in another core's cache, the element then travels while the lock does.
                racy::prefetch(at);
                let stripe = control.stripes.at(offset);
                let count = if len == kernel.size() { 1 } else { len / kernel.size() };
                if offset % STRIPE + len > STRIPE
                    || count * kernel.size() != len
                    || !stripe.try_lock(updater().rank)
                {
                    return false;
                }
                update(kernel, result, at, source, count);
                stripe.unlock();
            }
        }
    }
    true
}

/// Carries out a transfer that was checked against `target`, waiting for whatever is in its way.
#[inline(never)]
pub(crate) fn issue(runtime: &Runtime, target: &Target, transfer: Transfer) -> Result<()> {
    const WHAT: &str = "the end of an atomic update";
    let updater = Updater::of(runtime, target)?;
    let (mut progress, mut claim_from) = (Progress::default(), None);
    // SAFETY: the transfer is in the target's memory, which is mapped.
    while let Err(obstacle) = unsafe { apply(&transfer, target.memory.0, updater, &mut progress) } {
        let stripe = match obstacle {
            Obstacle::Stripe(stripe) => stripe,
            Obstacle::Hazard(rank) => {
                let holder = || vec![rank];
                let wait = Wait::new(runtime, WHAT, &holder).without_doorbell();
                wait.until(|| updater.lock_mode().is_ok())?;
                continue;
            }
        };
        if !progress.has_claim && stripe.claimant().is_some() {
            receiver::give_way(runtime, target.route.rank, updater.control);
        }
        let holder = || stripe.holder().or(stripe.claimant()).into_iter().collect();
        let wait = Wait::new(runtime, WHAT, &holder).without_doorbell();
        let deadline = *claim_from.get_or_insert_with(|| Instant::now() + PATIENCE);
        let is_free = || stripe.holder().is_none() && stripe.claimant().is_none();
        if progress.has_claim
            || Instant::now() >= deadline
            || !wait.deadline(Some(deadline)).until(is_free)?
        {
            // The hook might need this stripe too.
            wait.without_hook().until(|| {
                progress.has_claim = progress.has_claim || stripe.claim(target.origin);
                progress.has_claim && stripe.holder().is_none()
            })?;
        }
    }
    Ok(())
}

/// Carries out `transfer` from where it has come to, as far as it can without waiting. `base` is where
/// the window's offset 0 would be.
///
/// # Safety
///
/// `base` is that of the memory that the transfer was checked against.
pub(crate) unsafe fn apply<'a>(
    transfer: &Transfer,
    base: *mut u8,
    updater: Updater<'a>,
    progress: &mut Progress,
) -> Result<(), Obstacle<'a>> {
    let Descriptor { action, target, source, source_stride, result, result_stride } = **transfer;
    let window = base.wrapping_add(target.offset);
    let Some(kernel) = action.kernel() else {
        let (from, to) = match action {
            Action::Put => ((source, source_stride), (window, target.stride)),
            _ => ((window.cast_const(), target.stride), (result, result_stride)),
        };
        // SAFETY: the caller's promise.
        unsafe { racy::copy_strided(from, to, target.block, target.count) };
        if action.fetches() {
            fence::after_read();
        }
        return Ok(());
    };
    let (size, operands) = (kernel.size(), action.operands());
    let words =
        (target.count == 1 && lock_free::is_word(kernel, window)).then(|| target.block / size);
    let is_lock_free = updater.choose_mode(words).map_err(Obstacle::Hazard)?;
    // Blocks that lie close together are updated under one hold of their stripes.
    let is_close = (0..=STRIPE as isize).contains(&target.stride);
    let (Progress { position, has_claim }, stripes) = (progress, &updater.control.stripes);
    while position.index < target.count && target.block != 0 {
        let part = transfer.part(*position, 0, 1);
        let (mut offset, mut source, mut result) = (part.target.offset, part.source, part.result);
        let further =
            if is_close { (target.count - position.index - 1) * target.stride as usize } else { 0 };
        let last = offset + (target.block - position.within - size) + further;
        let wanted = offset / STRIPE..last / STRIPE + 1;
        let held =
            stripes.take(wanted.clone(), updater.rank, *has_claim).map_err(Obstacle::Stripe)?;
        *has_claim = false;
        let covered = wanted.start * STRIPE..(wanted.start + held.len()) * STRIPE;
        let whole = target.block / size;
        while position.index < target.count && covered.contains(&offset) {
            let is_whole = position.within == 0 && offset + target.block <= covered.end;
            let rest = target.block - position.within;
            let count =
                if is_whole { whole } else { rest.min(covered.end - offset).div_ceil(size) };
            let (at, fetched) = (base.wrapping_add(offset), action.fetches().then_some(result));
            if target.block <= SHORT_BLOCK && position.index + BLOCKS_AHEAD < target.count {
                let ahead = at.wrapping_offset(BLOCKS_AHEAD as isize * target.stride);
                (0..target.block).step_by(64).for_each(|it| racy::prefetch(ahead.wrapping_add(it)));
            }
            // SAFETY: these elements lie within the transfer, for which the caller vouches.
            unsafe {
                match is_lock_free {
                    true => update_words(kernel, fetched, at, source, count),
                    false => update(kernel, fetched, at, source, count),
                }
            }
            if count * size < rest {
                position.within += count * size;
                break;
            }
            let within = std::mem::take(&mut position.within);
            position.index += 1;
            offset = (offset - within).wrapping_add_signed(target.stride);
            source = source.wrapping_sub(within * operands).wrapping_offset(source_stride);
            result = result.wrapping_sub(within).wrapping_offset(result_stride);
        }
    }
    Ok(())
}

impl<'a> Updater<'a> {
    /// An origin's thread, which works on `target`'s memory itself.
    #[inline]
    pub(super) fn of(runtime: &'a Runtime, target: &'a Target) -> Result<Self> {
        let control = target.control.as_ref().filter(|_| !target.memory.0.is_null());
        let control = control.ok_or_else(|| error!(Flavor, "the target is not mapped"))?;
        Ok(Self { control, rank: target.origin, node: Some(&runtime.node), most_words: 1 })
    }

    /// Settles the mode for an update that may be of some `words`, and says whether others may be
    /// updating without a lock.
    #[inline]
    fn choose_mode(&self, words: Option<usize>) -> Result<bool, usize> {
        let mode = &self.control.mode;
        match words {
            _ if mode.is_locked() => Ok(false),
            _ if !self.node.is_none_or(hazard::is_enabled) => self.lock_mode().map(|()| false),
            Some(words) if words == 1 || (words <= self.most_words && mode.is_lock_free()) => {
                mode.begin_lock_free();
                self.node.inspect(|node| hazard::take(node));
                Ok(true)
            }
            _ => self.lock_mode().map(|()| false),
        }
    }

    fn lock_mode(&self) -> Result<(), usize> {
        self.control.mode.lock(|mode| self.node?.rank_with_hazard(mode))
    }
}

/// Updates `count` elements, whose stripes are held.
#[inline(always)]
unsafe fn update(
    kernel: &Kernel,
    result: Option<*mut u8>,
    at: *mut u8,
    source: *const u8,
    count: usize,
) {
    // SAFETY: the caller vouches for `count` elements at each pointer.
    unsafe {
        if let Some(result) = result {
            racy::load(at, result, count * kernel.size());
        }
        (kernel.apply)(at, source, count);
    }
}

/// The same, for words that others may be updating without a lock.
#[inline(never)]
unsafe fn update_words(
    kernel: &Kernel,
    result: Option<*mut u8>,
    at: *mut u8,
    source: *const u8,
    count: usize,
) {
    for skip in (0..count).map(|index| index * kernel.size()) {
        let source = source.wrapping_add(skip * usize::from(kernel.operands));
        // SAFETY: the caller vouches for `count` words at each pointer.
        unsafe { lock_free::update(kernel, result.map(|it| it.add(skip)), at.add(skip), source) };
    }
}
