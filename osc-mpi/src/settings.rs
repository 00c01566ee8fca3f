//! The environment variables that this library reads itself. The engine reads the others.

use std::env;
use std::sync::LazyLock;

use crate::error::{Result, error};

/// Whether `MPI_Win_lock` returns only once it has the lock.
pub fn has_eager_locks() -> bool {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| switch(EAGER_LOCKS).unwrap_or(false));
    *IS_ON
}

pub fn wants_stats() -> bool {
    switch("OSC_STATS").unwrap_or(false)
}

/// Refuses a value that means nothing.
pub fn check() -> Result<()> {
    switch(EAGER_LOCKS).map(drop)
}

const EAGER_LOCKS: &str = "OSC_MPI_EAGER_LOCKS";

fn switch(name: &str) -> Result<bool> {
    let value = env::var_os(name).unwrap_or_default();
    match &*value.to_string_lossy().trim().to_ascii_lowercase() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "" | "0" | "off" | "no" | "false" => Ok(false),
        _ => Err(error!(ERR_ARG, "{name}={} is neither 1 nor 0", value.display())),
    }
}
