//! The progress thread never stops tending a channel whose ring holds a word that nobody will send.

use super::explore;
use crate::protocol::aggregated::ring::Ring;
use crate::shim::Mutex;
use crate::sys::fence;

struct Channel {
    ring: Ring<4>,
    state: Mutex<State>,
}

struct State {
    is_tended: bool,
    ring_is_open: bool,
}

impl Channel {
    /// A channel that has just been used.
    fn new() -> Self {
        let ring = Ring::new();
        ring.renew();
        Self { ring, state: Mutex::new(State { is_tended: true, ring_is_open: true }) }
    }

    fn add_word(&self) {
        if !self.ring.add([0; 3]) {
            let mut state = self.state.lock();
            self.ring.drain(|_| ());
            self.ring.renew();
            *state = State { is_tended: true, ring_is_open: true };
        }
    }

    fn tend_twice(&self) {
        for _ in 0..2 {
            let mut state = self.state.lock();
            self.ring.drain(|_| ());
            if std::mem::take(&mut state.ring_is_open) {
                self.ring.revoke();
                drop(state);
                fence::heavy();
            } else {
                state.is_tended = false;
            }
        }
    }
}

#[test]
fn a_word_added_as_the_channel_goes_idle_is_seen_or_brings_the_progress_thread_back() {
    explore(4, Channel::new, &[Channel::add_word, Channel::tend_twice], |it| {
        assert!(it.state.lock().is_tended || it.ring.is_empty());
    });
}
