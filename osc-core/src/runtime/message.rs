//! What every active message starts with, and who can be sent one.

use bytemuck::{Pod, Zeroable};

use super::port::Port;

/// Names a [`Subscriber`] of one worker.
pub(crate) type Token = u32;

/// One worker of one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub rank: u32,
    pub worker: u32,
}

impl Address {
    /// The receive worker of `rank`.
    #[inline]
    pub fn receiver(rank: usize) -> Self {
        Self { rank: rank as u32, worker: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub from: Address,
    /// A subscriber's token, or one of the runtime's own in [`system`].
    pub to: Token,
    /// The subscriber that wants the answer, or [`system::NUDGE`] if none does.
    pub reply_to: Token,
    /// The message's place among those between the two subscribers.
    pub sequence: u32,
    /// A value of the sender's, which the answer repeats.
    pub ticket: u32,
}

impl Envelope {
    #[inline]
    pub fn wants_answer(&self) -> bool {
        self.reply_to != system::NUDGE
    }
}

/// The bytes that a message leaves free at its front for the envelope.
pub(crate) const ENVELOPE: usize = size_of::<Envelope>();

/// The runtime's own messages.
pub(crate) mod system {
    use super::Token;

    /// A piece of a worker's greeting: `ticket` is its address's length, `sequence` the offset.
    pub const HELLO: Token = 0;
    /// A piece of a collective's message.
    pub const LETTER: Token = 1;
    pub const PING: Token = 2;
    pub const PONG: Token = 3;
    /// News that a rank has failed.
    pub const FAILURE: Token = 4;
    /// Nothing: its arrival makes the receiver try its parked work again.
    pub const NUDGE: Token = 5;
    /// The first token that is not the runtime's.
    pub const END: Token = 6;
}

/// Something that messages are addressed to. Every method runs under its worker's lock, so none
/// may wait, lock a worker or subscribe.
pub(crate) trait Subscriber: Send + Sync {
    fn deliver(&self, port: &Port, envelope: Envelope, body: &[u8]);

    /// Called after each progress from [`Port::watch`] on, until it returns [`Resumed::Done`].
    fn resume(&self, port: &Port) -> Resumed;

    /// Drops whatever belongs to the worker, which it is about to leave.
    fn leave(&self) {}
}

/// What came of [`Subscriber::resume`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resumed {
    Stuck,
    Advanced,
    Done,
}

impl Resumed {
    pub fn new(done: bool, advanced: bool) -> Self {
        match (done, advanced) {
            (true, _) => Self::Done,
            (false, true) => Self::Advanced,
            (false, false) => Self::Stuck,
        }
    }
}
