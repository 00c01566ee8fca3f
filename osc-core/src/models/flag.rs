//! A thread that sees a flag also sees what was flushed before the flag was written.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::explore;
use crate::memory::racy;
use crate::memory::transfer::Action;
use crate::protocol::mapped;
use crate::shim::AtomicU64;
use crate::sys::fence;

/// Two words of a window, and one of the program's own by which its threads take turns.
#[derive(Default)]
struct Window {
    data: AtomicU64,
    flag: AtomicU64,
    flushed: AtomicU64,
}

fn bytes(word: &AtomicU64) -> *mut u8 {
    ptr::from_ref(word).cast_mut().cast()
}

/// Carries out `action` between `word` and a buffer that holds 1, and returns what that holds then.
fn perform(action: Action, word: &AtomicU64) -> u64 {
    let buffer = AtomicU64::new(1);
    let (buffers, place) = ((bytes(&buffer).cast_const(), bytes(&buffer)), (bytes(word), 0, 8));
    // SAFETY: under loom, each word that is copied is one of its atomics.
    assert!(unsafe { mapped::try_at_once(action, buffers, place, || unreachable!()) });
    buffer.load(Relaxed)
}

impl Window {
    fn put_and_flush_data(&self) {
        perform(Action::Put, &self.data);
        fence::full();
        self.flushed.store(1, Release);
    }

    fn put_flag_once_flushed(&self) {
        if self.flushed.load(Acquire) == 1 {
            perform(Action::Put, &self.flag);
        }
    }

    fn put_both(&self) {
        self.put_and_flush_data();
        self.put_flag_once_flushed();
    }

    fn store_both(&self) {
        for word in [&self.data, &self.flag] {
            // SAFETY: as in `perform`.
            unsafe { racy::store(bytes(&AtomicU64::new(1)), bytes(word), 8) };
        }
    }

    fn get_both(&self) {
        if perform(Action::Get, &self.flag) == 1 {
            assert_eq!(perform(Action::Get, &self.data), 1);
        }
    }
}

#[test]
fn a_get_that_sees_a_flag_is_followed_by_gets_that_see_the_data() {
    explore(3, Window::default, &[Window::put_both, Window::get_both], |_| ());
    explore(3, Window::default, &[Window::store_both, Window::get_both], |_| ());
}

#[test]
fn the_flag_may_be_put_by_another_thread_than_the_one_that_flushed() {
    let threads = [Window::put_and_flush_data, Window::put_flag_once_flushed, Window::get_both];
    explore(3, Window::default, &threads, |_| ());
}
