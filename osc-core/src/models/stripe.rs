//! Single updates and sweeps exclude each other on every stripe that they share.

use std::ops::Range;

use loom::cell::Cell;

use super::explore;
use crate::memory::stripe::{STRIPE, Stripes};

#[derive(Default)]
struct Window {
    stripes: Box<Stripes>,
    elements: [Cell<u32>; 4],
}

impl Window {
    fn add(&self, indices: Range<usize>) {
        self.elements[indices].iter().for_each(|element| element.set(element.get() + 1));
    }

    fn try_one(&self, index: usize) {
        let stripe = self.stripes.at(index * STRIPE);
        if stripe.try_lock(0) {
            self.add(index..index + 1);
            stripe.unlock();
        }
    }

    fn try_many(&self, wanted: Range<usize>) {
        if let Ok(run) = self.stripes.take(wanted.clone(), 1, false) {
            self.add(wanted.start..wanted.start + run.len());
        }
    }

    fn is_free(&self) {
        assert!((0..4).all(|index| self.stripes.at(index * STRIPE).holder().is_none()));
        assert_eq!(self.stripes.take(0..4, 2, false).map(|run| run.len()).ok(), Some(4));
    }
}

#[test]
fn a_sweep_excludes_single_updates_and_other_sweeps() {
    let one: fn(&Window) = |it| it.try_one(1);
    let (low, high): (fn(&Window), fn(&Window)) = (|it| it.try_many(0..3), |it| it.try_many(1..4));
    explore(3, Window::default, &[one, low], Window::is_free);
    explore(2, Window::default, &[one, low, high], Window::is_free);
}
