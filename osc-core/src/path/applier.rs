//! Checking a batch against a window and applying it. It sends nothing and never waits, so it can
//! be tested without a network.

use std::ops::Range;

use parking_lot::RwLock;

use super::batch::{self, Flaw, LONGEST_REPLY, Pull, Record, Signal};
use super::control::{COUNTERS, Control};
use super::direct;
use super::regions::Regions;
use super::reply::Miss;
use super::ticket::{LockKind, Ticket};
use super::transfer::{Action, Position, Span, Transfer};
use crate::device::{Backlog, Owner};
use crate::memory::kernel::Kernel;
use crate::memory::process::Direction;
use crate::memory::racy;
use crate::runtime::mailbox::Arrival;
use crate::runtime::message::ENVELOPE;
use crate::runtime::node::Node;

/// One rank's memory in a window.
pub(crate) enum Memory {
    Fixed { base: *mut u8, len: usize },
    Dynamic(RwLock<Regions>),
    Device { owner: Owner, len: usize },
}

// SAFETY: whoever exposed the memory allowed any thread to use it.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

pub(crate) struct Applier {
    memory: Memory,
    pub control: Control,
    kernels: &'static [Kernel],
    /// This rank, in the world.
    rank: u32,
}

/// The rank that sent a batch.
pub(crate) struct Sender<'a> {
    /// In the world.
    pub rank: u32,
    /// The lock that it holds here.
    pub holds: &'a mut Option<LockKind>,
    /// Where to find its process, if it is on this node.
    pub node: Option<&'a Node>,
}

/// How far a batch has been applied.
#[derive(Default)]
pub(crate) struct Cursor {
    /// Where its first unfinished record starts, and how far that has come.
    record: usize,
    position: Position,
    /// Where in the reply that record's fetched bytes go, once room has been made.
    fetch_at: Option<usize>,
    ticket: Option<Ticket>,
    pub misses: Vec<Miss>,
    /// Set when a lock that others want has been released.
    pub handed_over: bool,
    pub backlog: Backlog,
    pub arrival: Option<Arrival>,
}

impl Applier {
    /// # Safety
    ///
    /// The memory and the control block stay valid for as long as batches are applied.
    pub unsafe fn new(
        memory: Memory,
        control: Control,
        kernels: &'static [Kernel],
        rank: u32,
    ) -> Self {
        Self { memory, control, kernels, rank }
    }

    pub fn regions(&self) -> Option<&RwLock<Regions>> {
        match &self.memory {
            Memory::Dynamic(regions) => Some(regions),
            _ => None,
        }
    }

    /// Who carries out the transfers, in its own time, if the memory is a GPU's.
    #[inline(always)]
    pub fn device(&self) -> Option<&Owner> {
        match &self.memory {
            Memory::Device { owner, .. } => Some(owner),
            _ => None,
        }
    }

    /// Checks every record of a batch from a rank that holds `holds`, and touches nothing.
    #[inline]
    pub fn check(&self, mut batch: &[u8], mut holds: Option<LockKind>) -> Result<(), Flaw> {
        const OUTSIDE: Flaw = "a range lies outside the window";
        let require = |condition: bool, flaw: Flaw| if condition { Ok(()) } else { Err(flaw) };
        let len = match self.memory {
            Memory::Fixed { len, .. } | Memory::Device { len, .. } => len,
            Memory::Dynamic(_) => usize::MAX,
        };
        let mut fetched = 0;
        while !batch.is_empty() {
            match batch::pop(&mut batch, self.kernels)? {
                Record::Transfer { action, span, extent, .. } => {
                    require(extent.end <= len, OUTSIDE)?;
                    fetched += usize::from(action.fetches()) * span.bytes();
                    if let (Memory::Fixed { base, .. }, Some(_)) = (&self.memory, action.kernel()) {
                        // Each update's lock stalls the processor, so their cache misses would
                        // otherwise come one after another.
                        racy::prefetch(base.wrapping_add(span.offset));
                    }
                }
                Record::Signal(Signal::Lock(kind)) => {
                    require(holds.replace(kind).is_none(), "a second lock")?
                }
                Record::Signal(Signal::TryLock(_)) => {
                    require(
                        holds.is_none() && batch.is_empty(),
                        "a try-lock that is not last, or a second lock",
                    )?;
                }
                Record::Signal(Signal::Unlock(kind)) => {
                    require(holds.take() == Some(kind), "an unlock without its lock")?;
                }
                Record::Signal(Signal::Start(origin) | Signal::Complete(origin)) => {
                    require(origin < self.control.members(), "an origin outside the group")?;
                }
                Record::Signal(Signal::Notify(counter)) => {
                    require(counter < COUNTERS, "an unknown counter")?
                }
                Record::Signal(Signal::Pull(pull)) => {
                    require(pull.len <= Pull::LONGEST, "a pull is too long")?;
                    let end = pull.offset.checked_add(pull.len);
                    require(end.is_some_and(|end| end <= len), OUTSIDE)?;
                }
                Record::Signal(Signal::HasWriter | Signal::Arrive(_)) => {}
            }
        }
        require(fetched <= LONGEST_REPLY, "a reply would be too long")
    }

    /// The memory that is the whole reply to `batch`, if that is one get too long to be worth copying.
    #[inline]
    pub fn lendable(&self, mut batch: &[u8]) -> Option<*const [u8]> {
        const WORTH_LENDING: usize = 4096;
        let (Memory::Fixed { base, len }, true) = (&self.memory, batch.len() == batch::PLAIN_HEAD)
        else {
            return None;
        };
        let Record::Transfer { action: Action::Get, extent, .. } =
            batch::pop(&mut batch, self.kernels).ok()?
        else {
            return None;
        };
        let fits = extent.end <= *len && (WORTH_LENDING..=LONGEST_REPLY).contains(&extent.len());
        fits.then(|| std::ptr::slice_from_raw_parts(base.wrapping_add(extent.start), extent.len()))
    }

    /// Applies a batch from `cursor` on, adding what it fetches to `reply`, which starts with room
    /// for its envelope. Returns false if it has to stop for a lock or a post; the same cursor and
    /// reply then resume it.
    ///
    /// # Safety
    ///
    /// [`check`](Self::check) has accepted the batch.
    #[inline]
    pub unsafe fn apply(
        &self,
        batch: &[u8],
        sender: &mut Sender<'_>,
        cursor: &mut Cursor,
        reply: &mut Vec<u8>,
    ) -> bool {
        let regions = match self.regions().map(RwLock::try_read) {
            Some(None) => return false,
            regions => regions.flatten(),
        };
        let base_for = |span: Span, extent: &Range<usize>| match self.memory {
            Memory::Fixed { base, .. } => Some(base),
            _ => {
                let regions = regions.as_ref()?;
                regions.base_for(extent).or_else(|| regions.base_across(span, extent))
            }
        };
        let mut rest = &batch[cursor.record..];
        while !rest.is_empty() {
            let done = match batch::pop(&mut rest, self.kernels) {
                Ok(Record::Transfer { action, span, extent, operands }) => {
                    let fetch_at = cursor.fetch_at.take().unwrap_or(reply.len());
                    if action.fetches() {
                        reply.resize(fetch_at + span.bytes(), 0);
                    }
                    let transfer = Transfer {
                        action,
                        target: span,
                        source: operands.as_ptr(),
                        source_stride: (span.block * action.operands()) as isize,
                        result: reply.as_mut_ptr().wrapping_add(fetch_at),
                        result_stride: span.block as isize,
                    };
                    match base_for(span, &extent) {
                        // SAFETY: the span is in this memory, and both buffers hold it, packed.
                        Some(base) => unsafe { self.transfer(&transfer, base, cursor, fetch_at) },
                        None => match self.device() {
                            Some(owner) => {
                                owner.push((action, span), operands, fetch_at, &mut cursor.backlog);
                                true
                            }
                            None => cursor.miss(&extent, action.fetches().then_some(fetch_at)),
                        },
                    }
                }
                // SAFETY: the caller's promise.
                Ok(Record::Signal(signal)) => unsafe { self.signal(signal, sender, cursor, reply) },
                Err(_) => break,
            };
            if !done {
                return false;
            }
            cursor.record = batch.len() - rest.len();
        }
        true
    }

    #[inline(always)]
    unsafe fn transfer(
        &self,
        transfer: &Transfer,
        base: *mut u8,
        cursor: &mut Cursor,
        fetch_at: usize,
    ) -> bool {
        /// How often a stripe is tried before the batch is parked. They are held only briefly.
        const TRIES: usize = 100;
        let Transfer { action, target, source, result, .. } = *transfer;
        let place = (base.wrapping_add(target.offset), target.offset, target.block);
        let simple = target.count == 1 && cursor.position.within == 0;
        let control = || Some((self.control, self.rank));
        // SAFETY: the caller vouches for the transfer.
        if simple && unsafe { direct::try_at_once(action, (source, result), place, control) } {
            return true;
        }
        let locker = (&self.control, self.rank);
        for _ in 0..TRIES {
            // SAFETY: as above.
            if unsafe { direct::apply(transfer, base, locker, &mut cursor.position) }.is_ok() {
                cursor.position = Position::default();
                return true;
            }
            std::hint::spin_loop();
        }
        cursor.fetch_at = Some(fetch_at);
        false
    }

    /// # Safety
    ///
    /// The signal has been checked.
    unsafe fn signal(
        &self,
        signal: Signal,
        sender: &mut Sender<'_>,
        cursor: &mut Cursor,
        reply: &mut Vec<u8>,
    ) -> bool {
        if self.device().is_some_and(|owner| !owner.has_caught_up(&mut cursor.backlog)) {
            return false;
        }
        let control = &self.control;
        match signal {
            Signal::Lock(kind) => {
                let ticket = cursor.ticket.take().unwrap_or_else(|| control.lock().request(kind));
                if !control.claim(ticket, sender.rank) {
                    cursor.ticket = Some(ticket);
                    return false;
                }
                *sender.holds = Some(kind);
            }
            Signal::TryLock(kind) => {
                *sender.holds = control.try_lock(kind, sender.rank).then_some(kind);
                reply.push(sender.holds.is_some().into());
            }
            Signal::Unlock(_) => {
                cursor.handed_over |=
                    sender.holds.take().is_some_and(|kind| control.lock().release(kind));
            }
            Signal::HasWriter => reply.push(control.lock().has_writer().into()),
            Signal::Start(origin) => return control.is_posted(origin),
            Signal::Complete(origin) => control.set_posted(origin, false),
            Signal::Notify(counter) => control.notify(counter),
            Signal::Arrive(arrival) => cursor.arrival = Some(arrival),
            // SAFETY: the caller's promise.
            Signal::Pull(pull) => reply.push(unsafe { self.pull(pull, sender) }.into()),
        }
        true
    }

    #[inline(never)]
    unsafe fn pull(&self, Pull { from, offset, len }: Pull, sender: &Sender<'_>) -> bool {
        let mate = sender.node.and_then(|node| node.mate(sender.rank as usize));
        let (Memory::Fixed { base, .. }, Some(mate)) = (&self.memory, mate) else { return false };
        // SAFETY: the range was checked to be in the window. The kernel checks the other.
        unsafe { mate.copy(Direction::Read, base.add(offset), from, len) }
    }
}

impl Cursor {
    /// Notes a record that no region holds, and so is done with it.
    #[cold]
    fn miss(&mut self, extent: &Range<usize>, fetch_at: Option<usize>) -> bool {
        self.position = Position::default();
        // The origin reports one such error, but must know every fetch that it should not store.
        if fetch_at.is_some() || self.misses.iter().all(|miss| miss.position != Miss::NO_FETCH) {
            let position = fetch_at.map_or(Miss::NO_FETCH, |at| (at - ENVELOPE) as u64);
            self.misses.push(Miss { position, start: extent.start as u64, end: extent.end as u64 });
        }
        true
    }
}
