//! The progress thread never stops tending a channel whose tray holds a word that nobody will send.

use super::explore;
use crate::path::tray::Tray;
use crate::shim::Mutex;
use crate::sys::fence;

struct Channel {
    tray: Tray<4>,
    state: Mutex<State>,
}

struct State {
    is_tended: bool,
    tray_is_open: bool,
}

impl Channel {
    /// A channel that has just been used.
    fn new() -> Self {
        let tray = Tray::new();
        tray.renew();
        Self { tray, state: Mutex::new(State { is_tended: true, tray_is_open: true }) }
    }

    fn add_word(&self) {
        if !self.tray.add([0; 3]) {
            let mut state = self.state.lock();
            self.tray.empty(|_| ());
            self.tray.renew();
            *state = State { is_tended: true, tray_is_open: true };
        }
    }

    fn tend_twice(&self) {
        for _ in 0..2 {
            let mut state = self.state.lock();
            self.tray.empty(|_| ());
            if std::mem::take(&mut state.tray_is_open) {
                self.tray.revoke();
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
        assert!(it.state.lock().is_tended || it.tray.is_empty());
    });
}
