//! The progress thread: it serves the receive worker when no other thread does, and finishes what
//! other threads have left behind.
//!
//! With nothing to do it sleeps on the worker's descriptor. While messages come and a thread polls
//! for them without saying when it will stop, or work is left over, it looks once per [`TICK`]. So it
//! does all the time if a transport has no wake-up events.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::Runtime;
use super::liveness::Schedule;
use super::worker::{Armed, Worker};
use crate::Result;
use crate::error::error;
use crate::sys::fence;
use crate::ucp::log;

const TICK: Duration = Duration::from_millis(1);
/// After this long without a message, the thread sleeps on the descriptor even if another polls.
/// A program that only uses mapped memory then never loses a core to it.
const QUIET: Duration = Duration::from_millis(4);
/// Without wake-up events, the time between two looks until the worker has gone quiet.
const GLANCE: Duration = Duration::from_micros(50);
/// A message that is found after this long a sleep, which no event ended, has probably had none.
const LONG_SLEEP: Duration = Duration::from_millis(10);
/// So many such sleeps in a row prove it.
const MISSED_EVENTS: u32 = 2;
/// A program that polls at least this often answers sooner than a thread that has to be woken.
const POLL_GAP: Duration = Duration::from_micros(10);

/// Work that a thread has begun and may never come back to. Neither method may wait.
pub(crate) trait Chore: Send + Sync {
    /// Called once per tick, until it is done.
    fn tend(&self) -> Tended;

    /// Sends whatever is buffered, now.
    fn hurry(&self);
}

/// When a [`Chore`] wants to be tended next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tended {
    Again,
    /// Again, after a [heavy fence](fence::heavy). One serves all chores of a tick.
    AfterFence,
    Done,
}

pub(super) struct Progress {
    kick: OwnedFd,
    /// Whether the thread will look again within a tick.
    ticking: CachePadded<AtomicBool>,
    /// Whether the receive worker has had work, or been waited on, since the thread last looked.
    traffic: CachePadded<AtomicBool>,
    /// The program's own polls since the last tick. Threads may lose each other's counts.
    polls: CachePadded<AtomicU32>,
    /// The number of [`StandIn`]s.
    stand_ins: AtomicU32,
    chores: Mutex<Vec<Arc<dyn Chore>>>,
    has_chores: AtomicBool,
    /// Whether some worker has made a connection since the last review.
    pub(super) has_new_links: AtomicBool,
    /// Whether a transport is known to have no wake-up events.
    lacks_events: bool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A thread's promise to poll until it drops this. The progress thread then need not tick to find
/// out when that ends, which takes the core from the poller each time.
pub(super) struct StandIn<'a>(&'a Progress);

impl Drop for StandIn<'_> {
    fn drop(&mut self) {
        self.0.stand_ins.fetch_sub(1, SeqCst);
        self.0.kick();
    }
}

impl Progress {
    pub fn new() -> Result<Self> {
        let kick = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|why| error!(Resource, "cannot make an event descriptor: {why}"))?;
        let (ticking, traffic, polls, stand_ins, chores, has_chores, thread) = Default::default();
        let (has_new_links, lacks_events) = Default::default();
        Ok(Self {
            kick,
            ticking,
            traffic,
            polls,
            stand_ins,
            chores,
            has_chores,
            has_new_links,
            lacks_events,
            thread,
        })
    }

    /// EFA's `srd` has no events, though UCX lets a worker be armed for them.
    pub fn for_transports(self, transports: &[String]) -> Self {
        Self { lacks_events: transports.iter().any(|it| it.starts_with("srd/")), ..self }
    }

    /// Makes the thread look at everything again.
    pub fn kick(&self) {
        let _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
    }

    /// Makes sure that the thread sees, within a tick, work that was just published with `SeqCst`.
    #[inline]
    pub fn start_ticking(&self) {
        if !self.ticking.load(SeqCst) && !self.ticking.swap(true, SeqCst) {
            self.kick();
        }
    }

    #[inline]
    pub(super) fn note_traffic(&self) {
        if !self.traffic.load(Relaxed) {
            self.traffic.store(true, Relaxed);
        }
    }

    pub(super) fn stand_in(&self) -> StandIn<'_> {
        self.stand_ins.fetch_add(1, SeqCst);
        StandIn(self)
    }

    /// Waits for the thread, whose end has been decided.
    pub fn join(&self) {
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Runtime {
    pub fn add_chore(&self, chore: Arc<dyn Chore>) {
        let mut chores = self.progress.chores.lock();
        if !self.is_decided() {
            chores.push(chore);
            self.progress.has_chores.store(true, SeqCst);
            self.progress.start_ticking();
        }
    }

    /// Sends what all threads have buffered, since a peer may be waiting for it.
    #[inline]
    pub fn hurry_chores(&self) {
        if self.progress.has_chores.load(Relaxed) {
            self.progress.chores.lock().iter().for_each(|chore| chore.hurry());
        }
    }

    /// Tells the progress thread that another is polling for messages, so that they stop waking it.
    #[inline]
    pub(super) fn relieve_progress(&self) {
        let own = self.node.own();
        if own.is_dormant() && own.dormant.swap(false, SeqCst) {
            self.progress.note_traffic();
            self.progress.kick();
        }
    }

    /// Serves the receive worker once, for a program that spins outside the library.
    pub fn poll(&self) {
        if self.is_inherited() {
            return;
        }
        self.hurry_chores();
        self.pool.receiver().poll();
        self.progress.polls.store(self.progress.polls.load(Relaxed).saturating_add(1), Relaxed);
    }

    pub(super) fn start_progress(self: &Arc<Self>) -> Result<()> {
        let (runtime, watch) = (self.clone(), log::Watch::new());
        let spawned = with_signals_blocked(|| {
            thread::Builder::new()
                .name("osc-progress".into())
                .spawn(move || runtime.run_progress(watch))
        });
        let thread = spawned.map_err(|why| error!(Resource, "cannot start a thread: {why}"))?;
        *self.progress.thread.lock() = Some(thread);
        Ok(())
    }

    fn run_progress(&self, _watch: log::Watch) {
        fence::enable_heavy();
        let mut schedule = Schedule::new(Instant::now());
        let (mut next_tick, mut program_polls) = (Instant::now(), false);
        let mut quiet_from = Instant::now();
        let mut missed_events = if self.progress.lacks_events { MISSED_EVENTS } else { 0 };
        let mut events = Vec::with_capacity(1 + self.settings.max_workers);
        while !self.is_decided() {
            let now = Instant::now();
            self.check_liveness(&mut schedule, now);
            if now >= next_tick {
                self.tick();
                let since_last_tick = now - next_tick + TICK;
                program_polls = POLL_GAP * self.progress.polls.swap(0, Relaxed) >= since_last_tick;
                next_tick = now + TICK;
            }
            if self.progress.traffic.swap(false, Relaxed) {
                quiet_from = now + QUIET;
            }
            let unattended = now >= quiet_from || !(program_polls || self.someone_polls());
            events.clear();
            events.push(PollFd::from_borrowed_fd(self.progress.kick.as_fd(), PollFlags::IN));
            let Some(must_tick) = self.serve_and_arm(&mut events, unattended) else { continue };
            let lacks_events = missed_events == MISSED_EVENTS && events.len() > 1;
            let ticking = self.keep_ticking(must_tick || lacks_events);
            let wake = match ticking {
                true if lacks_events && now < quiet_from => now + GLANCE,
                true => next_tick,
                false => schedule.next(),
            };
            let sleep = wake.saturating_duration_since(Instant::now());
            let woken = rustix::event::poll(&mut events, sleep.try_into().ok().as_ref());
            if woken == Ok(0) && sleep >= LONG_SLEEP && missed_events < MISSED_EVENTS {
                let found = self.slept_on(unattended).any(Worker::poll_for_messages);
                missed_events = if found { missed_events + 1 } else { 0 };
            }
            if !events[0].revents().is_empty() {
                let _ = rustix::io::read(&self.progress.kick, &mut [0; 8]);
            }
        }
        drop(events);
        self.progress.chores.lock().clear();
        self.carry_out_end();
    }

    fn tick(&self) {
        let (mut chores, mut wants_fence) = (self.progress.chores.lock(), false);
        chores.retain(|chore| {
            let tended = chore.tend();
            wants_fence |= tended == Tended::AfterFence;
            tended != Tended::Done
        });
        self.progress.has_chores.store(!chores.is_empty(), SeqCst);
        drop(chores);
        if wants_fence {
            fence::heavy();
        }
        for worker in self.pool.others().filter(|worker| worker.is_busy()) {
            (0..64).all(|_| worker.poll());
        }
    }

    /// Serves the workers that are slept on, and the receive worker if it is `unattended`, and adds
    /// their descriptors to `events`. Returns whether one of them needs another look after a tick,
    /// or `None` if one needs it at once.
    fn serve_and_arm(&self, events: &mut Vec<PollFd<'_>>, unattended: bool) -> Option<bool> {
        self.node.own().dormant.store(unattended, Relaxed);
        // Whoever writes to a hatch from now on sees that, and the rest is seen below.
        fence::full();
        let mut must_tick = !unattended && self.progress.stand_ins.load(SeqCst) == 0;
        let mut active = false;
        for worker in self.slept_on(unattended) {
            match worker.drain_and_arm() {
                Armed::On(descriptor) => {
                    // SAFETY: it is open until this same thread destroys the worker, after the loop.
                    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                    events.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
                }
                Armed::Active => active = true,
                Armed::Later => must_tick = true,
            }
        }
        (!active).then_some(must_tick)
    }

    /// The workers whose events this thread waits for.
    fn slept_on(&self, receiver_too: bool) -> impl Iterator<Item = &Worker> {
        let others = self.pool.others().filter(|worker| worker.sleepers.load(SeqCst) != 0);
        receiver_too.then(|| self.pool.receiver()).into_iter().chain(others)
    }

    /// Decides whether to look again after a tick, without missing work that is published meanwhile.
    fn keep_ticking(&self, must: bool) -> bool {
        let has_work = || {
            self.progress.has_chores.load(SeqCst)
                || self.pool.receiver().is_busy()
                || self.pool.others().any(Worker::is_busy)
        };
        let ticking = must || has_work();
        self.progress.ticking.store(ticking, SeqCst);
        ticking || has_work()
    }
}

/// Runs `spawn` so that its thread never receives the signals that the program expects to handle.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid `sigset_t`, and the calls get valid pointers to the two sets.
    unsafe {
        let (mut blocked, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}
