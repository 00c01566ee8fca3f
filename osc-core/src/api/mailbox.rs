//! Typed mailboxes.

use std::marker::PhantomData;

use super::element::describe;
use super::{Element, Group};
use crate::Result;
use crate::collective::mailbox::{self, LONGEST_MESSAGE, sender};
use crate::error::ensure;

/// Messages of type `M` from any rank of a group to any other, which are aggregated on the way and
/// handled by the receiver's own threads.
///
/// Each thread that takes part has a [`Sender`] with a handler. Messages go in rounds, which all
/// ranks end by [`Sender::finish`]. They are handled once each, in no particular order.
///
/// ```
/// # let world = osc_core::World::init()?;
/// let (mailbox, mut sum) = (world.mailbox::<u64>()?, 0);
/// let mut sender = mailbox.sender(|number, outbox| {
///     sum += number;
///     if number > 1 { outbox.send(0, number - 1) } else { Ok(()) }
/// })?;
/// sender.send(0, 4)?;
/// sender.finish()?;
/// drop(sender);
/// assert_eq!(sum, 4 + 3 + 2 + 1);
/// # world.finalize()?;
/// # Ok::<(), osc_core::Error>(())
/// ```
///
/// Its memory is bounded: a few packets for each rank that this one exchanges them with. In a group of
/// more than 32 those are about 2√P ranks, and a message takes two hops. Only what handlers send is
/// never held up, and is kept for as long as flow control needs.
///
/// A rank handles messages only within the calls of its senders. While others may be sending, it must
/// not wait for them in any other way, such as in a barrier. Dropping a mailbox does not communicate.
#[doc(alias = "conveyor", alias = "active messages")]
#[derive(derive_more::Debug)]
#[debug("Mailbox {{ .. }}")]
pub struct Mailbox<M> {
    inner: mailbox::Mailbox,
    message: PhantomData<M>,
}

/// One thread's way into a [`Mailbox`], with the handler `H` that it runs for this rank's messages.
///
/// Dropping it sends what it has buffered, and does not wait.
#[derive(derive_more::Debug)]
#[debug("Sender {{ .. }}")]
pub struct Sender<'m, M, H> {
    inner: sender::Sender<'m>,
    handler: Handler<H>,
    message: PhantomData<M>,
}

/// What a handler sends its own messages through.
#[derive(derive_more::Debug)]
#[debug("Outbox {{ .. }}")]
pub struct Outbox<'s, 'm, M> {
    inner: &'s mut sender::Sender<'m>,
    message: PhantomData<M>,
}

impl Group {
    /// Makes a mailbox, together with the other members. A message has from 1 to 4,096 bytes.
    pub fn mailbox<M: Element>(&self) -> Result<Mailbox<M>> {
        let what = describe::<M>();
        let inner = mailbox::Mailbox::new(self.duplicate()?.team, &what)?;
        let fits = (1..=LONGEST_MESSAGE).contains(&size_of::<M>());
        ensure!(
            fits,
            Argument,
            "a message has from 1 to {LONGEST_MESSAGE} bytes, so it cannot be {what}"
        );
        Ok(Mailbox { inner, message: PhantomData })
    }
}

impl<M: Element> Mailbox<M> {
    /// A sender whose calls run `handler` for the messages that reach this rank. With several, each
    /// message goes to the handler of one. Make them all before any calls [`finish`](Sender::finish).
    ///
    /// An error of the handler's is returned by the call that ran it. Its message counts as handled,
    /// and the next call goes on with the others.
    pub fn sender<H>(&self, handler: H) -> Result<Sender<'_, M, H>>
    where
        H: FnMut(M, &mut Outbox<'_, '_, M>) -> Result<()>,
    {
        let inner = sender::Sender::new(&self.inner)?;
        Ok(Sender { inner, handler: Handler(handler), message: PhantomData })
    }
}

impl<M: Element, H: FnMut(M, &mut Outbox<'_, '_, M>) -> Result<()>> Sender<'_, M, H> {
    /// Buffers `message` for `rank`. When that begins a packet, it handles the messages that have
    /// come, and goes on doing so for as long as flow control holds its own packets back.
    #[inline]
    pub fn send(&mut self, rank: usize, message: M) -> Result<()> {
        match self.inner.push(rank, message)? {
            true => self.inner.wait_for_room(&mut self.handler),
            false => Ok(()),
        }
    }

    /// Handles the messages that have come and sends those that are buffered, without waiting.
    pub fn progress(&mut self) -> Result<()> {
        self.inner.progress(&mut self.handler)
    }

    /// Handles messages until the round is over: every sender of every rank is in this call or has
    /// been dropped, and all their messages are handled, also those that handlers sent. Each rank
    /// has at least one that calls it. Whatever is sent afterwards belongs to the next round.
    pub fn finish(&mut self) -> Result<()> {
        self.inner.finish(&mut self.handler)
    }
}

impl<M: Element> Outbox<'_, '_, M> {
    /// Buffers `message` for `rank`. It never waits.
    #[inline]
    pub fn send(&mut self, rank: usize, message: M) -> Result<()> {
        self.inner.push(rank, message).map(drop)
    }
}

struct Handler<H>(H);

impl<M, H: FnMut(M, &mut Outbox<'_, '_, M>) -> Result<()>> sender::Handle<M> for Handler<H> {
    #[inline(always)]
    fn handle(&mut self, message: M, inner: &mut sender::Sender<'_>) -> Result<()> {
        (self.0)(message, &mut Outbox { inner, message: PhantomData })
    }
}
