//! Noticing that a peer is gone.
//!
//! The ranks form a ring, so the cost per rank does not grow with the job. Within a node a rank
//! sees its neighbours' processes end. Elsewhere it pings its successor, and also any rank that it
//! has long been waiting for. The progress thread answers, so a rank that computes is not silent.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::message::system;
use super::{Cause, Runtime};

/// How often the progress thread looks at all this.
const PERIOD: Duration = Duration::from_millis(100);

/// For each rank being pinged, the pings that it has not answered. Counting pings and not time
/// means that a job which was suspended as a whole blames nobody when it resumes.
#[derive(Default)]
pub(super) struct Liveness(Mutex<FxHashMap<usize, u32>>);

impl Liveness {
    pub fn heard(&self, rank: usize) {
        self.0.lock().remove(&rank);
    }
}

/// When the progress thread next has something to do here.
pub(super) struct Schedule {
    review: Instant,
    ping: Instant,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { review: now + PERIOD, ping: now + PERIOD }
    }

    pub fn next(&self) -> Instant {
        self.review.min(self.ping)
    }
}

impl Runtime {
    /// The time between two pings of one rank.
    pub(super) fn ping_interval(&self) -> Duration {
        let timeout = self.settings.peer_timeout.unwrap_or(Duration::MAX);
        (timeout / 10).clamp(Duration::from_millis(10), Duration::from_secs(1))
    }

    /// Pings `rank` until it answers, unless its process can be watched instead.
    pub(super) fn doubt(&self, rank: usize) {
        if self.node.mate(rank).is_none() {
            self.liveness.0.lock().entry(rank).or_default();
        }
    }

    pub(super) fn check_liveness(&self, schedule: &mut Schedule, now: Instant) {
        self.review_shortage();
        if now >= schedule.review {
            schedule.review = now + PERIOD;
            // A mate that left because of another's failure reported that before it went.
            let departed = self.node.departed();
            self.review_reports(now);
            departed.inspect(|&rank| self.fail(rank, Cause::Died, ""));
            if crate::bootstrap::has_lost_launcher() {
                self.fail(self.topology.rank, Cause::Orphaned, "");
            }
            self.guard_connections();
        }
        if now >= schedule.ping {
            schedule.ping = now + self.ping_interval();
            if !self.is_closing() {
                self.ping();
            }
        }
    }

    /// A child that held this rank's connections would keep them open after its death.
    fn guard_connections(&self) {
        if self.progress.has_new_links.swap(false, Relaxed) {
            for worker in self.pool.others().chain([self.pool.receiver()]) {
                worker.with_port(|port| port.guard_connections());
            }
        }
    }

    fn ping(&self) {
        self.doubt((self.topology.rank + 1) % self.topology.peers.len());
        // One interval may pass before a rank is doubted, one before it is pinged, and one is slack.
        let patience = self.settings.peer_timeout.map_or(f64::INFINITY, |timeout| {
            (timeout.div_duration_f64(self.ping_interval()) - 3.0).max(1.0)
        });
        self.pool.receiver().with_port(|port| {
            // On verbs only a send finds a peer dead, and the one that pings it may be stopped.
            let size = self.topology.peers.len();
            let before = (self.topology.rank + size - 1) % size;
            if self.topology.has_verbs && size > 2 && self.node.mate(before).is_none() {
                port.post(before, system::NUDGE, &[]);
            }
            for (&rank, unanswered) in self.liveness.0.lock().iter_mut() {
                if f64::from(*unanswered) >= patience {
                    return self.fail(rank, Cause::Silent, "");
                }
                *unanswered = unanswered.saturating_add(1);
                port.post(rank, system::PING, &[]);
            }
        });
    }
}
