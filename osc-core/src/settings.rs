//! The `OSC_*` variables.

use std::time::Duration;
use std::{env, fmt};

use crate::Result;
use crate::error::error;

/// How operations travel to one target of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The processor's own loads and stores, on memory that is mapped here.
    Direct,
    /// Many operations in one message, which the target applies and acknowledges.
    Batched,
    /// UCX's puts and gets, which RDMA hardware carries out without the target.
    Native,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Batched => "batched",
            Self::Native => "native",
        })
    }
}

/// The most workers that a process can be told to make.
pub(crate) const WORKER_LIMIT: usize = 1024;

/// The most receive workers. A control block has one bit for each.
pub(crate) const RECEIVE_WORKER_LIMIT: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    /// The path to use wherever it can be, instead of the best.
    pub path: Option<Path>,
    pub max_workers: usize,
    pub receive_workers: usize,
    pub ranks_per_node: Option<usize>,
    pub stats: bool,
    pub stall_warn: Option<Duration>,
    pub peer_timeout: Option<Duration>,
    pub agent_network: bool,
    pub gpu_kernels: bool,
    pub gpu_rdma: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: None,
            max_workers: 64,
            receive_workers: 1,
            ranks_per_node: None,
            stats: false,
            stall_warn: Some(Duration::from_secs(60)),
            peer_timeout: Some(Duration::from_secs(30)),
            agent_network: false,
            gpu_kernels: false,
            gpu_rdma: true,
        }
    }
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut settings = Self::default();
        for (name, value) in env::vars_os() {
            settings.set(&lossy(name), &lossy(value))?;
        }
        Ok(settings)
    }

    /// Takes one variable. Others' variables, and empty ones, change nothing.
    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        const TIME: &str = "a time above zero such as 90, 1.5, 500ms or 2min, or off";
        let word = value.trim().to_ascii_lowercase();
        let bad = |good: &str| error!(Setting, "{name}={value} is not valid: use {good}");
        let switch = || match word.as_str() {
            "1" | "on" | "yes" | "true" => Ok(true),
            "0" | "off" | "no" | "false" => Ok(false),
            _ => Err(bad("1, on, yes, true, 0, off, no or false")),
        };
        let count = |most: usize| {
            let count = word.parse().ok().filter(|n| (1..=most).contains(n));
            count.ok_or_else(|| bad(&format!("a whole number from 1 to {most}")))
        };
        match name {
            _ if word.is_empty() => {}
            "OSC_PATH" => {
                self.path = match word.as_str() {
                    "auto" | "direct" => None,
                    "batched" => Some(Path::Batched),
                    "native" => Some(Path::Native),
                    _ => return Err(bad("auto, direct, batched or native")),
                }
            }
            "OSC_STATS" => self.stats = switch()?,
            "OSC_AGENT_NETWORK" => self.agent_network = switch()?,
            "OSC_GPU_KERNELS" => self.gpu_kernels = switch()?,
            "OSC_GPU_RDMA" => self.gpu_rdma = switch()?,
            "OSC_MAX_WORKERS" => self.max_workers = count(WORKER_LIMIT)?,
            "OSC_RECEIVE_WORKERS" => self.receive_workers = count(RECEIVE_WORKER_LIMIT)?,
            "OSC_RANKS_PER_NODE" => {
                let ranks = count(usize::MAX).map_err(|_| bad("a whole number from 1 up"))?;
                self.ranks_per_node = Some(ranks);
            }
            "OSC_STALL_WARN" => self.stall_warn = time(&word).ok_or_else(|| bad(TIME))?,
            "OSC_PEER_TIMEOUT" => self.peer_timeout = time(&word).ok_or_else(|| bad(TIME))?,
            _ => {}
        }
        Ok(())
    }
}

/// Parses `off`, a number of seconds, or a time with units.
fn time(word: &str) -> Option<Option<Duration>> {
    if word == "off" {
        return Some(None);
    }
    let time = match word.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => humantime::parse_duration(word).ok()?,
    };
    (!time.is_zero()).then_some(Some(time))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.set(name, value).map(|()| settings)
    }

    #[test]
    fn times_are_seconds_unless_they_have_a_unit() {
        for (text, millis) in [("90", 90_000), ("1.5", 1_500), ("500ms", 500), (" 2min ", 120_000)]
        {
            let settings = with("OSC_STALL_WARN", text).unwrap();
            assert_eq!(settings.stall_warn, Some(Duration::from_millis(millis)));
        }
        assert_eq!(with("OSC_PEER_TIMEOUT", "OFF").unwrap().peer_timeout, None);
    }

    #[test]
    fn a_bad_value_is_named_with_the_good_ones() {
        for (name, value, good) in [
            ("OSC_PATH", "fast", "batched or native"),
            ("OSC_STATS", "2", "0, off"),
            ("OSC_MAX_WORKERS", "0", "1 to 1024"),
            ("OSC_RECEIVE_WORKERS", "33", "1 to 32"),
            ("OSC_RANKS_PER_NODE", "-1", "from 1 up"),
            ("OSC_STALL_WARN", "nan", "500ms"),
            ("OSC_PEER_TIMEOUT", "0", "or off"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.contains(&format!("{name}={value}")), "{message}");
            assert!(message.contains(good), "{message}");
        }
    }

    #[test]
    fn an_empty_value_means_the_default() {
        assert_eq!(with("OSC_MAX_WORKERS", "").unwrap(), Settings::default());
    }
}
