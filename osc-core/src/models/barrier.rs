//! No rank leaves a pass before all have entered it, and no message is overwritten unread.

use loom::cell::Cell;

use super::{explore, wait_for};
use crate::Result;
use crate::collective::dissemination::{self, Message, Transport};
use crate::runtime::doorbell::Doorbell;
use crate::runtime::slots::Slots;

struct Node<const RANKS: usize, const PASSES: usize> {
    slots: Vec<(Slots, Doorbell)>,
    /// Each rank's own mark that it has entered each pass.
    entered: [[Cell<bool>; RANKS]; PASSES],
}

/// One rank's part in one pass.
struct Pass<'a> {
    slots: &'a [(Slots, Doorbell)],
    rank: usize,
    number: u64,
}

impl Transport for Pass<'_> {
    fn send(&self, round: usize, to: usize, message: Message<&[u8]>) -> Result<()> {
        let head = [message.signature, message.mismatch.into()];
        let (slots, doorbell) = &self.slots[to];
        slots.slot(round, self.number).write(self.number, head, message.bytes);
        doorbell.ring();
        Ok(())
    }

    fn receive(&self, round: usize, _: usize) -> Result<Message<Vec<u8>>> {
        let (slots, doorbell) = &self.slots[self.rank];
        let slot = slots.slot(round, self.number);
        let [signature, mismatch] = wait_for(doorbell, || slot.head(self.number));
        Ok(Message { signature, mismatch: mismatch != 0, bytes: Vec::new() })
    }
}

impl<const RANKS: usize, const PASSES: usize> Node<RANKS, PASSES> {
    fn new() -> Self {
        let entered = std::array::from_fn(|_| std::array::from_fn(|_| Cell::new(false)));
        Self { slots: (0..RANKS).map(|_| Default::default()).collect(), entered }
    }

    /// Makes every pass as `rank`, with a signature that is `call` more than the pass's number.
    fn run(&self, rank: usize, call: u64, all_agree: bool) {
        for (entered, number) in self.entered.iter().zip(1..) {
            entered[rank].set(true);
            let transport = Pass { slots: &self.slots, rank, number };
            let agreed = dissemination::pass((rank, RANKS), number + call, &transport, &mut ());
            assert_eq!(agreed.unwrap(), all_agree);
            assert!(entered.iter().all(Cell::get));
        }
    }
}

#[test]
fn two_ranks_reuse_their_slots_over_three_passes() {
    let ranks: [fn(&Node<2, 3>); 2] = [|it| it.run(0, 0, true), |it| it.run(1, 0, true)];
    explore(2, Node::new, &ranks, |_| ());
}

#[test]
fn four_ranks_wait_for_and_learn_of_a_mismatch_from_one_that_they_never_hear_from() {
    let ranks: [fn(&Node<4, 1>); 4] = [
        |it| it.run(0, 0, false),
        |it| it.run(1, 0, false),
        |it| it.run(2, 0, false),
        |it| it.run(3, 7, false),
    ];
    explore(1, Node::new, &ranks, |_| ());
}
