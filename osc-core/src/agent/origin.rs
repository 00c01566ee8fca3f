//! The origin's side of a link: it turns transfers into frames, and takes the replies. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cursor::{Cursor, Piece};
use super::frame::{self, Begin, Done, Refusal, Span, Writer, action, garbled, kind};
use super::ticket::Ticket;
use super::token::Key;
use crate::memory::reduction::Kernel;
use crate::{Error, Result, wire};

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Write,
    Read,
    Update(&'static Kernel, [u8; 16]),
}

/// A transfer whose pieces are within both regions.
pub(crate) struct Request {
    pub action: Action,
    pub pieces: Vec<Piece>,
    /// The sum of their lengths.
    pub bytes: usize,
    pub payload: Option<Vec<u8>>,
}

struct Job {
    /// `bytes` counts down as they move.
    request: Request,
    ticket: Arc<Ticket>,
    /// `None` once it is sent.
    begin: Option<Begin>,
    listed: usize,
    cursor: Cursor,
}

#[derive(Default)]
pub(super) struct Origin {
    unsent: VecDeque<Job>,
    unanswered: VecDeque<Job>,
}

impl Origin {
    pub fn push(&mut self, key: &Key, request: Request, ticket: Arc<Ticket>) {
        let (action, kernel, operands) = match request.action {
            Action::Write => (action::WRITE, 0, [0; 16]),
            Action::Read => (action::READ, 0, [0; 16]),
            Action::Update(kernel, operands) => (action::UPDATE, kernel.id, operands),
        };
        let (spans, notifies) = (request.pieces.len() as u32, request.payload.is_some().into());
        let (region, secret) = (key.number, key.secret);
        let begin = Some(Begin { region, secret, spans, action, kernel, notifies, operands });
        self.unsent.push_back(Job { request, ticket, begin, listed: 0, cursor: Cursor::default() });
    }

    pub fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.has_output() || !self.unanswered.is_empty()
    }

    pub fn fill(&mut self, message: &mut Writer<'_>) {
        while let Some(job) = self.unsent.front_mut() {
            if job.begin.is_some() && job.ticket.is_finished() {
                self.unsent.pop_front();
            } else if job.fill(message).is_some() {
                self.unanswered.extend(self.unsent.pop_front());
            } else {
                break;
            }
        }
    }

    pub fn receive(&mut self, message: &mut &[u8]) -> Result<()> {
        while !message.is_empty() {
            let (kind, mut body) = frame::take(message)?;
            let Job { request, ticket, cursor, .. } =
                self.unanswered.front_mut().ok_or_else(|| garbled("a reply to nothing"))?;
            let awaited = if let Action::Read = request.action { request.bytes } else { 0 };
            match kind {
                kind::DATA if body.len() <= awaited => {
                    request.bytes -= body.len();
                    ticket.copy(|region| region.scatter((&request.pieces, cursor), body));
                }
                kind::DONE => {
                    ticket.finish(match wire::take(&mut body) {
                        Some(Done { refusal: 0, old }) if awaited == 0 => Ok(old),
                        Some(Done { refusal: code @ 1.., .. }) => Err(Refusal::error(code)),
                        _ => return Err(garbled("the end of a transfer before its data")),
                    });
                    self.unanswered.pop_front();
                }
                _ => return Err(garbled("a reply that fits no transfer")),
            }
        }
        Ok(())
    }

    pub fn fail_all(&mut self, error: &Error) {
        for job in self.unanswered.drain(..).chain(self.unsent.drain(..)) {
            job.ticket.finish(Err(error.clone()));
        }
    }
}

impl Job {
    /// Adds as many of its frames as there is room for. Gives `None` if some are left.
    fn fill(&mut self, message: &mut Writer<'_>) -> Option<()> {
        const SPAN: usize = size_of::<Span>();
        let Self { request: Request { action, pieces, bytes, payload }, ticket, .. } = self;
        if let Some(begin) = &self.begin {
            message.push(kind::BEGIN, begin, payload.as_deref().unwrap_or_default())?;
            self.begin = None;
        }
        loop {
            let rest = &pieces[self.listed..];
            let has_data = matches!(action, Action::Write) && *bytes != 0;
            if rest.is_empty() && !has_data {
                return Some(());
            }
            if ticket.is_finished() {
                return message.push(kind::CANCEL, &(), &[]);
            }
            let room = message.room().filter(|&room| room >= SPAN)?;
            if rest.is_empty() {
                let (len, list) = (room.min(*bytes), (&pieces[..], &mut self.cursor));
                let gather = |body: &mut [u8]| ticket.copy(|region| region.gather(list, body));
                *bytes -= message.frame((kind::DATA, len), gather).map_or(0, |()| len);
            } else {
                let count = rest.len().min(room / SPAN);
                message.frame((kind::LIST, count * SPAN), |body| {
                    for (entry, piece) in body.as_chunks_mut::<SPAN>().0.iter_mut().zip(rest) {
                        *entry = bytemuck::cast(Span { offset: piece.remote, len: piece.len });
                    }
                    Some(())
                });
                self.listed += count;
            }
        }
    }
}
