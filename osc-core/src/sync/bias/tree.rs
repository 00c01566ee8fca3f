//! The protocol of the lock bias. It takes messages and returns messages, and does no I/O.
//!
//! The ranks form a binary tree in which each subtree is a range of ranks. The root sends one
//! [`Command`] at a time down the tree, and the replies are combined on the way up:
//!
//! ```text
//!           a writer or a try-lock waits          nobody is in a lock_all
//!   Open ───────────────────────────────► Close ──────────────────────────► Release
//!    ▲  ◄─────────────────────────────────  │ ▲ a try-lock waits           ▲    │
//!    │    somebody is, and no writer waits  ▼ │                            │    │ a lock_all
//!    │                                     Drain ──────────────────────────┘    │ waits
//!    └────────────── Ready ◄────────────── Acquire ◄────────────────────────────┘
//! ```
//!
//! An `Acquire` goes on down as a `Try`, and as itself only if that fails.
//!
//! A rank that needs the next command sends one request up, which its ancestors merge with others.
//! Each command has a number on its edge of the tree. Replies and requests repeat it, and are
//! ignored once a later command has been sent, so messages may overtake each other.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::memory::ticket::LockKind::Shared;
use crate::memory::ticket::{BiasWords, Ticket, TicketLock};

/// The rank's own lock.
type Lock<'a> = (TicketLock<'a>, &'a BiasWords);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Command {
    /// Grants `lock_all`s, now and from now on.
    #[default]
    Open,
    /// Grants no more. The reply is `BLOCKED` if one is held, and has `WRITER` if a writer waits.
    Close,
    /// Replies once no `lock_all` is held.
    Drain,
    /// Gives up the shared lock.
    Release,
    /// Takes the shared lock if it is free. The reply is `BLOCKED` if it is not.
    Try,
    /// Takes the shared locks of the whole subtree. It tries all at once. If that fails it gives
    /// them back and waits for them in rank order, so it cannot deadlock with locks that ascend.
    Acquire,
    /// Stops refusing try-locks. It comes before `Open`, since a `lock_all` that one rank has been
    /// granted may be over before the next rank hears of that.
    Ready,
}

use Command::{Acquire, Close, Drain, Open, Ready, Release, Try};

const COMMANDS: [Command; 7] = [Open, Close, Drain, Release, Try, Acquire, Ready];
const REPLY: u32 = 7;
const REQUEST: u32 = 8;
const BLOCKED: u32 = 1;
const WRITER: u32 = 2;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Message {
    /// A command's index, [`REPLY`] or [`REQUEST`].
    kind: u32,
    flags: u32,
    number: u64,
}

/// What the caller of [`Node::advance`] has to do.
#[derive(Default)]
pub(super) struct Effects {
    /// Each with the rank that it is for.
    pub messages: SmallVec<[(usize, Message); 4]>,
    /// Whether to wake those who wait at this rank for a lock, a `lock_all` or an answer.
    pub wakes: bool,
}

/// What a node does once its children have replied.
#[derive(Clone, Copy, Default)]
enum Step {
    /// Nothing: it has replied itself.
    #[default]
    Idle,
    Reply,
    /// The steps of an `Acquire`, in order.
    Tried,
    Released,
    InLine(Ticket),
    NextChild(usize),
}

/// This rank's own `lock_all`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LockAll {
    #[default]
    None,
    Waiting,
    Held,
}

#[derive(Default)]
pub(super) struct Node {
    parent: Option<usize>,
    children: SmallVec<[usize; 2]>,
    /// The latest command from above and its number, and the number of the latest sent down.
    command: Command,
    received: u64,
    sent: u64,
    step: Step,
    /// The replies to come, and the flags so far.
    awaited: usize,
    flags: u32,
    /// Whether a child has asked for the next command, and whether this node has.
    was_asked: bool,
    has_asked: bool,
    lock_all: LockAll,
    holds_lock: bool,
    /// The try-locks that had asked when the `Close` before the latest came, and when the latest
    /// did. Its outcome refuses only the former: it may stem from before the others asked.
    questions: [u64; 2],
}

/// The parent and the children of `rank`. Each edge spans a power of two, so collectives use the
/// same connections.
fn relatives(rank: usize, size: usize) -> (Option<usize>, SmallVec<[usize; 2]>) {
    let (mut parent, mut root, mut end) = (None, 0, size);
    loop {
        let second = root + (end - root).next_power_of_two() / 2;
        if rank == root {
            let children = [root + 1, second].into_iter().skip(usize::from(second == root + 1));
            return (parent, children.filter(|_| end - root > 1).collect());
        }
        parent = Some(root);
        (root, end) = if rank < second { (root + 1, second) } else { (second, end) };
    }
}

impl Node {
    /// A node that is open, and holds the shared lock that a biased lock starts with.
    pub fn new(rank: usize, size: usize) -> Self {
        let (parent, children) = relatives(rank, size);
        Self { parent, children, holds_lock: true, ..Self::default() }
    }

    /// Begins a `lock_all`. If that returns false, [`advance`](Self::advance) until it has entered.
    pub fn enter(&mut self) -> bool {
        self.lock_all = if self.command == Open { LockAll::Held } else { LockAll::Waiting };
        self.has_entered()
    }

    pub fn has_entered(&self) -> bool {
        self.lock_all == LockAll::Held
    }

    /// Ends it, and says whether to [`advance`](Self::advance).
    pub fn leave(&mut self) -> bool {
        self.lock_all = LockAll::None;
        self.command == Drain
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.step, Step::Idle)
    }

    /// Whether it waits for its own lock, so that it has to be advanced without a message.
    pub fn is_in_line(&self) -> bool {
        matches!(self.step, Step::InLine(_))
    }

    /// Takes a message, if there is one, and does all that can be done now.
    pub fn advance(&mut self, message: Option<Message>, lock: Lock<'_>) -> Effects {
        let mut effects = Effects::default();
        match message {
            Some(Message { kind: REPLY, flags, number }) if number == self.sent => {
                (self.awaited, self.flags) = (self.awaited.saturating_sub(1), self.flags | flags);
            }
            Some(Message { kind: REQUEST, number, .. }) => self.was_asked |= number == self.sent,
            Some(Message { kind: kind @ ..REPLY, number, .. }) if number > self.received => {
                self.received = number;
                self.start(COMMANDS[kind as usize], lock, &mut effects);
            }
            _ => {}
        }
        while self.take_step(lock, &mut effects) || self.ask_for_next(lock, &mut effects) {}
        if matches!(self.command, Release | Try | Acquire) {
            // The bias is gone, or a `lock_all` is being granted.
            effects.wakes |= lock.1.answer(lock.1.asked());
        }
        effects
    }

    fn start(&mut self, command: Command, lock: Lock<'_>, effects: &mut Effects) {
        (self.command, self.was_asked, self.has_asked) = (command, false, false);
        self.step = if command == Acquire { Step::Tried } else { Step::Reply };
        self.broadcast(if command == Acquire { Try } else { command }, lock, effects);
    }

    fn broadcast(&mut self, command: Command, lock: Lock<'_>, effects: &mut Effects) {
        self.flags = self.carry_out(command, lock, effects);
        self.send_down(command, 0..self.children.len(), effects);
    }

    fn send_down(&mut self, command: Command, children: Range<usize>, effects: &mut Effects) {
        (self.sent, self.awaited) = (self.sent + 1, children.len());
        let message = Message { kind: command as u32, flags: 0, number: self.sent };
        effects.messages.extend(self.children[children].iter().map(|&child| (child, message)));
    }

    /// Does this rank's own part of a command, and returns the flags of its reply.
    fn carry_out(&mut self, command: Command, lock: Lock<'_>, effects: &mut Effects) -> u32 {
        let (lock, words) = lock;
        match command {
            Open | Drain => {
                effects.wakes |= words.answer(self.questions[0]);
                if command == Open && self.lock_all == LockAll::Waiting {
                    (self.lock_all, effects.wakes) = (LockAll::Held, true);
                }
            }
            Close => {
                self.questions = [self.questions[1], words.asked()];
                return u32::from(self.has_entered()) * BLOCKED
                    + u32::from(lock.has_writer()) * WRITER;
            }
            Release => {
                effects.wakes |= std::mem::take(&mut self.holds_lock) && lock.release(Shared);
                words.set_held(false);
            }
            Try | Acquire => {
                words.set_held(true);
                self.holds_lock = lock.try_acquire(Shared);
                words.set_held(self.holds_lock);
                return u32::from(!self.holds_lock) * BLOCKED;
            }
            Ready => {}
        }
        0
    }

    /// Takes the next step of the command, if it can, and says whether it did.
    fn take_step(&mut self, lock: Lock<'_>, effects: &mut Effects) -> bool {
        match self.step {
            _ if self.awaited != 0 => return false,
            Step::Idle => return false,
            Step::Reply if self.command == Drain && self.has_entered() => return false,
            Step::Tried if self.flags & BLOCKED != 0 => {
                self.step = Step::Released;
                self.broadcast(Release, lock, effects);
            }
            Step::Released => {
                lock.1.set_held(true);
                self.step = Step::InLine(lock.0.request(Shared));
            }
            Step::InLine(ticket) if !lock.0.is_granted(ticket) => return false,
            Step::InLine(_) => (self.holds_lock, self.step) = (true, Step::NextChild(0)),
            Step::NextChild(child) if child < self.children.len() => {
                self.step = Step::NextChild(child + 1);
                self.send_down(Acquire, child..child + 1, effects);
            }
            Step::Reply | Step::Tried | Step::NextChild(_) => {
                (self.step, effects.wakes) = (Step::Idle, true);
                self.finish(lock, effects);
            }
        }
        true
    }

    /// Replies to the parent, or at the root starts the command that follows.
    fn finish(&mut self, lock: Lock<'_>, effects: &mut Effects) {
        if let Some(parent) = self.parent {
            let reply = Message { kind: REPLY, flags: self.flags, number: self.received };
            return effects.messages.push((parent, reply));
        }
        match self.command {
            Close if self.flags & BLOCKED == 0 => self.start(Release, lock, effects),
            Close if self.flags & WRITER != 0 => self.start(Drain, lock, effects),
            Drain => self.start(Release, lock, effects),
            Acquire => self.start(Ready, lock, effects),
            Close | Ready => self.start(Open, lock, effects),
            Open | Release | Try => {}
        }
    }

    /// Passes on that somebody in this subtree needs the next command. At the root it starts that
    /// command if it may, and says whether it did.
    fn ask_for_next(&mut self, lock: Lock<'_>, effects: &mut Effects) -> bool {
        let has_question = || !lock.1.is_answered(lock.1.asked());
        let (is_needed_here, next) = match self.command {
            Open => (lock.0.has_writer() || has_question(), Close),
            Drain => (has_question(), Close),
            Release => (self.lock_all == LockAll::Waiting, Acquire),
            Close | Try | Acquire | Ready => return false,
        };
        match self.parent {
            _ if self.has_asked || !(is_needed_here || self.was_asked) => {}
            Some(parent) => {
                self.has_asked = true;
                let request = Message { kind: REQUEST, flags: 0, number: self.received };
                effects.messages.push((parent, request));
            }
            // A try-lock cannot wait for a drain to end.
            None if self.is_idle() || self.command == Drain => {
                self.start(next, lock, effects);
                return true;
            }
            None => {}
        }
        false
    }
}

#[cfg(test)]
mod tests;
