//! The one loop in which a thread waits: it spins, then yields, then sleeps, and until it sleeps it
//! serves its own worker and the receive worker.

use std::io::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{hint, io, panic, process, thread};

use super::Runtime;
use super::crowding::Crowding;
use super::pace::{Pace, SPIN, Step, YIELD};
use super::worker::Worker;
use crate::Result;

/// How often a wait on memory looks before it does anything else.
const GLANCES: u32 = 24;
/// The polls between two readings of the clock, while spinning.
const STRIDE: u32 = 8;
/// A wait that messages keep awake for this long stands in for the progress thread.
const KEPT_AWAKE: Duration = Duration::from_millis(2);
/// The longest sleep, when a bell will end it and when none will.
const LONG_NAP: Duration = Duration::from_millis(100);
const SHORT_NAP: Duration = Duration::from_micros(500);

/// What waits call on the program's threads.
pub(crate) type Hook = Box<dyn Fn() + Send + Sync>;

pub(super) struct Waits {
    hook: Option<Hook>,
    crowding: Crowding,
}

impl Waits {
    pub fn new(hook: Option<Hook>) -> Self {
        Self { hook, crowding: Crowding::default() }
    }
}

/// What a thread waits for.
#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    what: &'a str,
    /// The ranks, in the world, that it depends on. Asked only once the wait has become long.
    peers: &'a dyn Fn() -> Vec<usize>,
    worker: Option<&'a Worker>,
    deadline: Option<Instant>,
    announced: bool,
}

impl<'a> Wait<'a> {
    /// A wait for a write to memory, after which the writer rings this rank's bell.
    #[inline]
    pub fn new(what: &'a str, peers: &'a dyn Fn() -> Vec<usize>) -> Self {
        Self { what, peers, worker: None, deadline: None, announced: true }
    }

    /// It is a message to `worker` that ends the wait.
    #[inline]
    pub fn on(self, worker: &'a Worker) -> Self {
        Self { worker: Some(worker), ..self }
    }

    #[inline]
    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// No bell rings at its end.
    #[inline]
    pub fn unannounced(self) -> Self {
        Self { announced: false, ..self }
    }
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicU32);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// What a long wait has done about being long.
struct Vigil {
    began: Instant,
    doubted: Instant,
    warned: bool,
}

impl Runtime {
    /// Waits until `done` returns true, which it is not asked again after. Returns false if the
    /// deadline came first, and an error if the runtime ended.
    #[inline]
    pub fn wait(&self, wait: Wait<'_>, mut done: impl FnMut() -> bool) -> Result<bool> {
        if done() {
            return Ok(true);
        }
        for _ in 0..if wait.worker.is_none() { GLANCES } else { 0 } {
            hint::spin_loop();
            if done() {
                return Ok(true);
            }
        }
        self.wait_and_serve(&wait, &mut done)
    }

    /// [`wait`](Self::wait), with no deadline, for a value.
    #[inline]
    pub fn wait_for<T>(&self, wait: Wait<'_>, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let mut found = None;
        loop {
            self.wait(wait, || {
                found = look();
                found.is_some()
            })?;
            if let Some(value) = found.take() {
                return Ok(value);
            }
        }
    }

    /// Does once what a wait does, for a call that must not block.
    pub fn glance(&self, worker: Option<&Worker>) -> Result<()> {
        if !self.is_inherited() {
            self.hurry_chores();
            self.serve(worker, true);
        }
        self.call_hook();
        self.check()
    }

    /// Whether some thread is awake in a wait, and so serves the receive worker.
    pub(super) fn someone_polls(&self) -> bool {
        let own = self.node.own();
        own.waiting.load(SeqCst) > own.bell.sleepers()
    }

    #[inline]
    fn serve(&self, worker: Option<&Worker>, receiver_too: bool) -> bool {
        match worker {
            Some(own) if own.index != 0 => {
                own.poll() | (receiver_too && self.pool.receiver().poll())
            }
            _ => self.pool.receiver().poll(),
        }
    }

    #[inline(never)]
    fn wait_and_serve(&self, wait: &Wait<'_>, done: &mut dyn FnMut() -> bool) -> Result<bool> {
        // A forked child must leave the workers and the counts alone.
        if self.is_inherited() {
            return Err(self.final_error());
        }
        // Declared first, so that it ends after the thread has stopped counting as waiting.
        let mut stand_in = None;
        let _waiting = Counted::new(&self.node.own().waiting);
        if wait.worker.is_some() {
            self.relieve_progress();
        }
        let (mut vigil, mut awake_since, mut polls) = (None, None, 0u32);
        let mut pace = Pace::new(self.waits.crowding.is_crowded());
        loop {
            polls = polls.wrapping_add(1);
            let active = self.serve(wait.worker, polls.is_multiple_of(4));
            if done() {
                return Ok(true);
            }
            if active {
                self.relieve_progress();
                pace.note_work();
            }
            if !pace.is_yielding() && !polls.is_multiple_of(STRIDE) {
                // The awaited thread may be this core's other hardware thread.
                hint::spin_loop();
                continue;
            }
            let now = Instant::now();
            let vigil = vigil.get_or_insert(Vigil { began: now, doubted: now, warned: false });
            if !self.keep_vigil(wait, vigil, now)? {
                return Ok(done());
            }
            if stand_in.is_none() && now - *awake_since.get_or_insert(now) >= KEPT_AWAKE {
                stand_in = Some(self.progress.stand_in());
            }
            match pace.step(now, self.waits.crowding.is_crowded()) {
                Step::Spin => {}
                Step::Yield => self.waits.crowding.observe(thread::yield_now),
                Step::Sleep => {
                    (stand_in, awake_since) = (None, None);
                    if let Some(outcome) = self.sleep(wait, vigil, done)? {
                        return Ok(outcome);
                    }
                    self.relieve_progress();
                }
            }
        }
    }

    fn call_hook(&self) {
        self.waits.hook.as_ref().inspect(|hook| without_unwinding(hook));
    }

    /// Leaves the workers to the progress thread and sleeps. Returns `None` when the bell has rung,
    /// and otherwise the outcome of the wait.
    fn sleep(
        &self,
        wait: &Wait<'_>,
        vigil: &mut Vigil,
        done: &mut dyn FnMut() -> bool,
    ) -> Result<Option<bool>> {
        let own = self.node.own();
        let _on_worker =
            wait.worker.map(|it| [&it.sleepers, own.sleeping_on(it.index)].map(Counted::new));
        let sleeper = own.bell.add_sleeper();
        self.progress.kick();
        let nap = if wait.announced && self.waits.hook.is_none() { LONG_NAP } else { SHORT_NAP };
        while !sleeper.is_woken() {
            let now = Instant::now();
            let finished = done();
            if finished || !self.keep_vigil(wait, vigil, now)? {
                return Ok(Some(finished));
            }
            sleeper.sleep(wait.deadline.map_or(nap, |deadline| nap.min(deadline - now)));
        }
        Ok(None)
    }

    /// Does what is due in a wait that goes on, and says whether it may.
    fn keep_vigil(&self, wait: &Wait<'_>, vigil: &mut Vigil, now: Instant) -> Result<bool> {
        self.check()?;
        let waited = now - vigil.began;
        if waited >= SPIN {
            self.call_hook();
        }
        if waited >= YIELD && now - vigil.doubted >= self.ping_interval() {
            vigil.doubted = now;
            (wait.peers)().into_iter().for_each(|rank| self.doubt(rank));
        }
        if !vigil.warned && self.settings.stall_warn.is_some_and(|limit| waited >= limit) {
            // A wait with a deadline ends by itself.
            vigil.warned = true;
            if wait.deadline.is_none() {
                without_unwinding(|| self.warn_of_stall(wait, waited));
            }
        }
        Ok(wait.deadline.is_none_or(|deadline| now < deadline))
    }

    #[cold]
    fn warn_of_stall(&self, wait: &Wait<'_>, waited: Duration) {
        let peers: Vec<_> = (wait.peers)().iter().map(usize::to_string).collect();
        let whom = match &peers[..] {
            [] => String::new(),
            [one] => format!(" from rank {one}"),
            several => format!(" from ranks {}", several.join(", ")),
        };
        let (rank, what) = (self.topology.rank, wait.what);
        let message = format!("rank {rank} has waited {waited:.1?} for {what}{whom}");
        // A stuck job should explain itself even if the program has set up no logging.
        if tracing::dispatcher::get_default(|log| log.is::<tracing::subscriber::NoSubscriber>()) {
            let _ = io::stderr().write_all(format!("osc warning: {message}\n").as_bytes());
        } else {
            tracing::warn!("{message}");
        }
    }
}

/// Runs the program's own code in the midst of a wait. Unwinding from there would free buffers that
/// operations are still writing.
fn without_unwinding(code: impl FnOnce()) {
    if panic::catch_unwind(panic::AssertUnwindSafe(code)).is_err() {
        process::abort();
    }
}
