//! The result of a case.

use osc_core::Path;

use crate::stopwatch::Timing;

/// What one rank saw of a case.
pub struct Outcome {
    /// Meaningful on rank 0.
    pub timing: Timing,
    /// The path to the [next rank](crate::case::next_rank).
    pub path: String,
    /// What carried it, if that need not be what carries the job's messages.
    pub transport: Option<String>,
    pub verified: bool,
}

impl Outcome {
    pub fn new(timing: Timing, path: String, verified: bool) -> Self {
        Self { timing, path, transport: None, verified }
    }

    /// For a workload that has no window, and so no path.
    pub fn of_messages(timing: Timing, verified: bool) -> Self {
        Self::new(timing, "none".into(), verified)
    }

    /// For atomics and layouts, which go by batches where puts and gets are native.
    pub fn of_packed(self) -> Self {
        self.instead_of_native("batched")
    }

    /// For a workload that has both kinds.
    pub fn of_both(self) -> Self {
        self.instead_of_native("native+batched")
    }

    fn instead_of_native(self, path: &str) -> Self {
        Self { path: self.path.replace(&Path::Native.to_string(), path), ..self }
    }
}
