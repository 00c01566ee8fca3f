//! The rest of an operation's way: its checks, its choice of path, and its local completion.
//!
//! Every `unsafe fn` here has the contract of [`Window::perform`].

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{iter, ptr};

use super::target::{Gate, Target};
use super::{Layouts, Need, Operation, Window, pieces};
use crate::error::{ensure, error};
use crate::memory::racy;
use crate::path::batch::{Kind, Word};
use crate::path::channel::Channel;
use crate::path::transfer::{Action, Position, Transfer};
use crate::path::{Outcome, direct};
use crate::runtime::pool::Seat;
use crate::runtime::topology::Medium;
use crate::runtime::wait::Wait;
use crate::{Path, Result};

/// Until when an operation may use the origin's buffers.
#[derive(Clone, Copy)]
pub(crate) enum Completion<'t, 'w> {
    Now,
    Flush,
    /// Until [`Window::settle`], which must come before the tracker is dropped.
    Tracked(&'t Tracker<'w>),
}

/// One thread's operations that are not yet done with their buffers.
#[derive(Default)]
pub(crate) struct Tracker<'w> {
    /// The channel of the latest, whether there have been others, and whether to other targets.
    pub(super) channel: Cell<Option<&'w Arc<Channel>>>,
    several: Cell<bool>,
    several_targets: Cell<bool>,
    /// The thread's worker, if any has used it.
    worker: Cell<usize>,
    pub(super) outcome: Option<Box<Outcome>>,
    /// Whether an operation is sent when it is issued.
    at_once: bool,
}

impl Completion<'_, '_> {
    /// Whether an operation may wait in an open batch.
    #[inline(always)]
    pub(super) fn may_buffer(self) -> bool {
        !matches!(self, Self::Tracked(tracker) if tracker.at_once)
    }
}

impl Window {
    /// The batched path's commonest case, whose arguments all fit in registers: a word that a
    /// channel in use can take at once. Anything else is `None`.
    #[inline(never)]
    pub(super) unsafe fn append_word(
        &self,
        kind: Kind,
        source: *const u8,
        target: &Target,
        displacement: usize,
    ) -> Option<Result<()>> {
        if displacement >= target.word_limit.load(Relaxed) || target.gate() != Gate::OPEN {
            return None;
        }
        let Seat { worker, is_owner } = match self.runtime.seat() {
            Some(seat) if seat.worker == 0 || kind.is_put() || !self.ordered => seat,
            None if kind.is_put() || !self.ordered => return None,
            _ => Seat::GUEST,
        };
        let channel = target.used_channel(worker)?;
        // SAFETY: the caller vouches for the source.
        let operand = unsafe { racy::read(source.cast()) };
        let offset = displacement * target.unit;
        self.runtime.stats.count_operation(Path::Batched);
        Some(match is_owner {
            true => channel.append_own_word(Word { kind, offset, operand }),
            false => channel.append_word(kind, offset, operand),
        })
    }

    #[inline(never)]
    pub(super) unsafe fn submit_put<'w>(
        &'w self,
        source: *const u8,
        len: usize,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let put = Transfer::contiguous(Action::Put, source, ptr::null_mut(), displacement, len);
        // SAFETY: the caller's promise.
        unsafe { self.append_short(put, target, completion) }.unwrap_or_else(|| {
            // SAFETY: as above.
            unsafe {
                self.submit_any(
                    Action::Put,
                    (source, ptr::null_mut()),
                    len,
                    target,
                    displacement,
                    completion,
                )
            }
        })
    }

    #[inline(never)]
    pub(super) unsafe fn submit_get<'w>(
        &'w self,
        result: *mut u8,
        len: usize,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.submit(Action::Get, (ptr::null(), result), len, target, displacement, completion)
        }
    }

    #[inline(never)]
    pub(super) unsafe fn submit_atomic<'w>(
        &'w self,
        action: Action,
        buffers: (*const u8, *mut u8),
        len: usize,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        if len != action.granule() {
            check_elements(action, len)?;
        }
        if let Action::Update(kernel) = action {
            let update = Transfer::contiguous(
                Action::Update(kernel),
                buffers.0,
                ptr::null_mut(),
                displacement,
                len,
            );
            // SAFETY: the caller's promise.
            if let Some(appended) = unsafe { self.append_short(update, target, completion) } {
                return appended;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.submit_any(action, buffers, len, target, displacement, completion) }
    }

    /// The batched path's next case, apart so that it needs few registers: a short update, with a
    /// displacement for its offset, that a channel in use can take at once. Anything else is `None`.
    #[inline(always)]
    unsafe fn append_short(
        &self,
        mut update: Transfer,
        target: &Target,
        completion: Completion<'_, '_>,
    ) -> Option<Result<()>> {
        const SHORT: usize = 256;
        let usual = target.word_limit.load(Relaxed) != 0
            && target.gate() == Gate::OPEN
            && (1..=SHORT).contains(&update.target.block)
            && completion.may_buffer();
        update.target.offset =
            target.offset_of(update.target.offset, update.target.block).filter(|_| usual)?;
        let channel = target.used_channel(self.worker_for(update.action))?;
        self.runtime.stats.count_operation(Path::Batched);
        // SAFETY: the update has been checked, and the caller vouches for its source.
        Some(unsafe { channel.append(&update, None, None) })
    }

    /// How puts and gets travel to `target`. UCX's own are worth using only if the endpoint that
    /// it makes has RDMA, and the first call may make `worker`'s to find out.
    #[inline]
    pub(super) fn path_to(&self, target: &Target, worker: usize) -> Path {
        if target.path != Path::Native
            || self.runtime.settings.path.is_some()
            || self.runtime.medium(target.route.rank, worker) == Medium::Rdma
        {
            return target.path;
        }
        target.take_words();
        Path::Batched
    }

    #[inline(always)]
    fn worker_for(&self, action: Action) -> usize {
        if self.ordered && action.kernel().is_some() { 0 } else { self.runtime.thread_worker() }
    }

    #[inline(never)]
    unsafe fn submit_any<'w>(
        &'w self,
        action: Action,
        buffers: (*const u8, *mut u8),
        len: usize,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(action, buffers, len, target, displacement, completion) }
    }

    #[inline(always)]
    unsafe fn submit<'w>(
        &'w self,
        action: Action,
        (source, result): (*const u8, *mut u8),
        len: usize,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let offset = target
            .offset_of(displacement, len)
            .ok_or_else(|| target.out_of_bounds(displacement, 0..len as i128))?;
        if len == 0 {
            return self.admit_nothing(target);
        }
        let transfer = Transfer::contiguous(action, source, result, offset, len);
        let path = if action.kernel().is_some() { target.path_for_packed() } else { target.path };
        // SAFETY: the transfer has been checked, and the caller vouches for its buffers.
        unsafe {
            self.dispatch(
                action,
                iter::once(transfer),
                offset..offset + len,
                (target, path),
                completion,
            )
        }
    }

    #[inline(never)]
    pub(super) unsafe fn submit_layouts<'w>(
        &'w self,
        operation: Operation,
        layouts: &Layouts<'_>,
        target: &'w Target,
        displacement: usize,
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        let action = operation.action;
        let Some((offset, whole)) = target.place(action, layouts, displacement)? else {
            return self.admit_nothing(target);
        };
        let transfers = pieces::zip(operation, layouts, offset);
        // SAFETY: the transfers have been checked, and the caller vouches for their buffers.
        unsafe {
            self.dispatch(action, transfers, whole, (target, target.path_for_packed()), completion)
        }
    }

    /// An empty operation needs an epoch like any other, but no lock or post.
    #[cold]
    fn admit_nothing(&self, target: &Target) -> Result<()> {
        self.books()?.epochs.admit(target.rank()).map(drop)
    }

    /// Carries out the transfers of one operation, which together lie in `whole`.
    #[inline(always)]
    pub(super) unsafe fn dispatch<'w>(
        &'w self,
        action: Action,
        mut transfers: impl Iterator<Item = Transfer>,
        whole: Range<usize>,
        (target, path): (&'w Target, Path),
        completion: Completion<'_, 'w>,
    ) -> Result<()> {
        if path == Path::Direct {
            self.admit(target, if action.writes() { Need::Write } else { Need::Read })?;
            self.runtime.stats.count_operation(path);
            // SAFETY: the caller's promise.
            return transfers
                .try_for_each(|transfer| unsafe { self.apply_directly(target, transfer) });
        }
        let worker = self.worker_for(action);
        let path = if path == Path::Native { self.path_to(target, worker) } else { path };
        self.admit(target, if path == Path::Batched { Need::Ride(worker) } else { Need::Write })?;
        let (channel, mut taken) = (self.channel(target, worker), Path::Batched);
        let own_outcome = Outcome::new();
        let outcome = match completion {
            Completion::Now => Some(&own_outcome),
            Completion::Flush => None,
            Completion::Tracked(tracker) => tracker.outcome.as_deref(),
        };
        let whole = self.dynamic.then_some(&whole);
        for transfer in transfers {
            // SAFETY: the caller vouches for the buffers until the completion that follows. A
            // channel fails only once the runtime has ended.
            unsafe {
                match path {
                    Path::Native if channel.try_native(&transfer)? => taken = Path::Native,
                    _ if channel.try_shortcut(&transfer)? => {}
                    _ => channel.append(&transfer, whole, outcome)?,
                }
            }
        }
        self.runtime.stats.count_operation(taken);
        match completion {
            Completion::Tracked(tracker) if tracker.at_once => {
                channel.send();
                if path == Path::Native || action.fetches() {
                    tracker.note(channel);
                }
            }
            _ if path == Path::Batched && !action.fetches() => {}
            Completion::Now => {
                channel.wait(channel.local_mark())?;
                return own_outcome.into_inner().map_or(Ok(()), Err);
            }
            Completion::Flush => {}
            Completion::Tracked(tracker) => tracker.note(channel),
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn apply_directly(&self, target: &Target, transfer: Transfer) -> Result<()> {
        let control = target
            .control
            .as_ref()
            .ok_or_else(|| error!(Flavor, "a direct target has no control block"))?;
        let mut position = Position::default();
        // SAFETY: the caller has checked the transfer against the target's memory, which is mapped.
        while let Err(stripe) = unsafe {
            direct::apply(&transfer, target.memory, (control, target.origin), &mut position)
        } {
            let holder = || stripe.holder().into_iter().collect();
            let wait = Wait::new("the end of an atomic update", &holder).unannounced();
            self.runtime.wait(wait, || stripe.holder().is_none())?;
        }
        Ok(())
    }

    /// A tracker for operations on this window.
    #[inline]
    pub(crate) fn tracker(&self) -> Tracker<'_> {
        // Only on a dynamic window can the target refuse an operation.
        Tracker { outcome: self.dynamic.then(Box::default), ..Default::default() }
    }

    /// Waits until the tracked operations are done with their buffers, as they also are on failure.
    #[inline]
    pub(crate) fn settle(&self, tracker: &Tracker<'_>) -> Result<()> {
        let Some(latest) = tracker.channel.take() else { return Ok(()) };
        if tracker.several.take() {
            let workers =
                [Some(tracker.worker.get()), self.ordered.then_some(0)].into_iter().flatten();
            let of_target = |target| {
                workers.clone().filter_map(move |worker| Target::used_channel(target, worker))
            };
            // Under a lock on one target, the channels to others may be waiting for other locks.
            let all = tracker.several_targets.take();
            let targets = self.used_targets().filter(|it| all || it.route.rank == latest.peer());
            self.complete_locally(targets.flat_map(of_target))?;
        } else {
            latest.wait(latest.local_mark())?;
        }
        tracker.outcome.as_ref().and_then(|outcome| outcome.get().cloned()).map_or(Ok(()), Err)
    }
}

impl Target {
    /// Checks an operation with layouts. Unless it is empty, returns the offset of its displacement
    /// and the bytes that it lies in.
    pub(super) fn place(
        &self,
        action: Action,
        layouts: &Layouts<'_>,
        displacement: usize,
    ) -> Result<Option<(usize, Range<usize>)>> {
        let scale = layouts.scale;
        let sides = [
            (action.operands() != 0, layouts.source),
            (action.fetches(), layouts.result),
            (true, layouts.target),
        ];
        let wanted = layouts.target.len();
        for (_, layout) in sides.into_iter().filter(|side| side.0) {
            let len = layout.len();
            ensure!(
                len == wanted,
                Argument,
                "the origin's layout covers {len} and the target's {wanted}"
            );
            let granule =
                layout.granule().checked_mul(scale).filter(|_| len.checked_mul(scale).is_some());
            check_elements(
                action,
                granule.ok_or_else(|| error!(Range, "a layout of {len} is too large"))?,
            )?;
        }
        ensure!(
            action.operands() < 2,
            Argument,
            "a compare-and-swap takes one element, not a layout"
        );
        let around = layouts.target.bounds(scale);
        let offset = self.locate(displacement, around.clone())?;
        let whole =
            (offset as i128 + around.start) as usize..(offset as i128 + around.end) as usize;
        Ok((wanted != 0).then_some((offset, whole)))
    }

    /// The path of atomics and layouts, which UCX's own operations are not used for.
    #[inline]
    pub(super) fn path_for_packed(&self) -> Path {
        if self.path == Path::Native { Path::Batched } else { self.path }
    }
}

impl<'w> Tracker<'w> {
    pub(super) fn sending_at_once(self) -> Self {
        Self { at_once: true, ..self }
    }

    #[inline]
    fn note(&self, channel: &'w Arc<Channel>) {
        if let Some(before) = self.channel.replace(Some(channel))
            && !Arc::ptr_eq(before, channel)
        {
            self.several.set(true);
            self.several_targets.set(self.several_targets.get() || before.peer() != channel.peer());
        }
        self.worker.set(self.worker.get().max(channel.worker_index()));
    }
}

/// Checks that blocks of `len` bytes, or of its multiples, suit the action.
pub(super) fn check_elements(action: Action, len: usize) -> Result<()> {
    let size = action.granule();
    ensure!(
        len.is_multiple_of(size),
        Argument,
        "{len} bytes are no whole number of {size}-byte elements"
    );
    ensure!(action.operands() < 2 || len == size, Argument, "a compare-and-swap takes one element");
    Ok(())
}
