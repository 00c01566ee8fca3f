//! Every memory fence of the library, with what each processor needs for it.
//!
//! They are right under Rust's memory model, which is what loom checks and what Arm runs. Only where
//! a processor's hardware makes one needless is it left out.

use std::sync::atomic::Ordering::{Release, SeqCst};

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use crate::shim::fence;

/// x86-64 keeps each load before all that follows, and its atomic updates are full fences. After those,
/// only the compiler has to be held back.
const IS_X86_64: bool = cfg!(all(target_arch = "x86_64", not(osc_loom)));

/// Orders all of this thread's accesses before it with all after it.
#[inline(always)]
pub(crate) fn full() {
    fence(SeqCst);
}

/// A [`full`] fence, just before or after an atomic read-modify-write.
#[inline(always)]
pub(crate) fn beside_update() {
    if IS_X86_64 { light() } else { full() }
}

/// Follows every read of window memory. If that saw a flag, later reads then see what was flushed
/// before the flag was written.
///
/// An acquire fence would promise that only if the flag's writer had done the flushing itself.
#[inline(always)]
pub(crate) fn after_read() {
    if IS_X86_64 { light() } else { full() }
}

/// Comes before a view's write, so that whoever reads that also sees this thread's earlier ones.
#[inline(always)]
pub(crate) fn before_write() {
    fence(Release);
}

/// The free half of an asymmetric fence: against another thread's [`heavy`] one it is [`full`].
#[inline(always)]
pub(crate) fn light() {
    #[cfg(not(osc_loom))]
    std::sync::atomic::compiler_fence(SeqCst);
    #[cfg(osc_loom)]
    full();
}

/// The costly half, which interrupts each running thread of the process. It is only this thread's
/// [`full`] fence unless [`enable_heavy`] has succeeded.
pub(crate) fn heavy() {
    full();
    let _ = membarrier(MembarrierCommand::PrivateExpedited);
}

/// The first call in a process takes some milliseconds.
pub(crate) fn enable_heavy() {
    if let Err(why) = membarrier(MembarrierCommand::RegisterPrivateExpedited) {
        tracing::debug!("the system does not allow membarrier: {why}");
    }
}

/// As [`heavy`], for the threads of every process that has called [`enable_heavy_on_node`].
pub(crate) fn heavy_on_node() {
    full();
    let _ = membarrier(MembarrierCommand::GlobalExpedited);
}

/// Whether the system lets this process make that fence.
pub(crate) fn has_heavy_on_node() -> bool {
    membarrier_query().contains_command(MembarrierCommand::GlobalExpedited)
}

/// Says whether it has succeeded. The first call in a process takes some milliseconds.
pub(crate) fn enable_heavy_on_node() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}
