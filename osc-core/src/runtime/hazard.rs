//! Which [`Hazard`] a thread has. It has the same index in every world, until it ends.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::node::Node;
use crate::memory::lock_free::Hazard;
use crate::sys::fence;

/// How many indices have been given out, and those of them whose threads have ended.
static INDICES: Mutex<(usize, Vec<usize>)> = Mutex::new((0, Vec::new()));

thread_local! {
    static INDEX: Index = Index::take();
    /// The thread's hazard in the world that it used last, after that one's number.
    static LATEST: Cell<(u64, *const Hazard)> = const { Cell::new((0, ptr::null())) };
}

struct Index(usize);

impl Index {
    fn take() -> Self {
        let (given, free) = &mut *INDICES.lock();
        Self(free.pop().unwrap_or_else(|| std::mem::replace(given, *given + 1)))
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        LATEST.set((0, ptr::null()));
        INDICES.lock().1.push(self.0);
    }
}

/// One world's part in this.
pub(super) struct Registry {
    /// No other world of the process has had it, and it is not 0.
    number: u64,
    is_enabled: OnceLock<bool>,
}

impl Default for Registry {
    fn default() -> Self {
        static WORLDS: AtomicU64 = AtomicU64::new(1);
        Self { number: WORLDS.fetch_add(1, Relaxed), is_enabled: OnceLock::new() }
    }
}

/// Whether threads can have hazards: every rank here can make the fence that those rely on. The
/// first call takes some milliseconds, so the progress thread makes it at the start.
pub(crate) fn is_enabled(node: &Node) -> bool {
    let mut all = node.others().chain([node.own()]);
    let enable = || all.all(|it| it.has_heavy_fence.load(Relaxed)) && fence::enable_heavy_on_node();
    *node.hazards.is_enabled.get_or_init(enable)
}

/// The calling thread's hazard, if the latest that it has [taken](take) is of this world.
#[inline(always)]
pub(crate) fn get(node: &Node) -> Option<&Hazard> {
    let (world, hazard) = LATEST.get();
    // SAFETY: `take` found it in the shared memory of this very node.
    (world == node.hazards.number).then(|| unsafe { &*hazard })
}

/// Gives the calling thread a hazard, if it can have one.
pub(crate) fn take(node: &Node) {
    let index = INDEX.try_with(|index| index.0).ok().filter(|_| is_enabled(node));
    if let Some(hazard) = index.and_then(|index| node.own().hazards.take(index)) {
        LATEST.set((node.hazards.number, hazard));
    }
}
