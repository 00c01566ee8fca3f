//! The notifications that have come to an agent.

use std::collections::VecDeque;

use parking_lot::Mutex;

/// While this many have not been taken, transfers that would add one are refused.
const MOST: usize = 1 << 16;

/// What a [`Transfer`](crate::Transfer) tells the region's owner once all its data has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The [id](crate::Agent::id) that its agent gave.
    pub sender: u64,
    /// The bytes that it was given.
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Notifications(Mutex<VecDeque<Notification>>);

impl Notifications {
    pub(super) fn is_full(&self) -> bool {
        self.0.lock().len() >= MOST
    }

    pub(super) fn push(&self, notification: Notification) {
        self.0.lock().push_back(notification);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn pop(&self) -> Option<Notification> {
        self.0.lock().pop_front()
    }
}
