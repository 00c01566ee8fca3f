//! A `lock_all` that rests on the node's bias and a writer exclude each other, and the writer is woken.

use loom::cell::Cell;

use super::{explore, wait_for};
use crate::memory::node_bias::{NodeBias, Reader};
use crate::runtime::doorbell::Doorbell;

#[derive(Default)]
struct Window {
    bias: NodeBias,
    reader: Reader,
    doorbell: Doorbell,
    data: Cell<u32>,
}

impl Window {
    fn biased() -> Self {
        let window = Self::default();
        window.bias.turn_on();
        window
    }

    fn read(&self) {
        if self.bias.enter(&self.reader) {
            assert_eq!(self.data.get(), 0);
        }
        if self.reader.is_in() && self.bias.leave(&self.reader) {
            self.doorbell.ring();
        }
    }

    fn write(&self) {
        wait_for(&self.doorbell, || self.bias.revoke([&self.reader].into_iter()).then_some(()));
        self.data.set(1);
    }
}

#[test]
fn a_writer_waits_for_the_readers_and_keeps_later_ones_out() {
    let twice: fn(&Window) = |window| (0..2).for_each(|_| window.read());
    explore(4, Window::biased, &[twice, Window::write], |window| assert!(window.bias.is_off()));
}
