//! The origin's side of a link: it turns transfers into frames, and takes the replies. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cursor::Piece;
use super::frame::{self, Begin, Done, Refusal, Span, Writer, action, garbled, kind};
use super::gpu::After;
use super::region::Progress;
use super::ticket::Ticket;
use super::token::Key;
use crate::memory::reduction::Kernel;
use crate::{Error, Result, wire};

/// The transfers that a GPU packs while those before them are still being sent.
const AHEAD: usize = 8;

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
    /// Its local region's [stream](super::region::Region::stream), and what it must not start before.
    pub stream: usize,
    pub after: Option<After>,
}

struct Job {
    /// `bytes` counts down as they move.
    request: Request,
    ticket: Arc<Ticket>,
    /// `None` once it is sent.
    begin: Option<Begin>,
    listed: usize,
    progress: Progress,
    /// Whether it could send nothing, at the last look, until a GPU has done something.
    is_stalled: bool,
}

#[derive(Default)]
pub(super) struct Origin {
    unsent: VecDeque<Job>,
    unanswered: VecDeque<Job>,
    /// Reads that have all their data, which a GPU has yet to unpack.
    landing: Vec<Job>,
    /// Whether any of them may involve a GPU.
    uses_gpu: bool,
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
        self.uses_gpu |= request.stream != 0 || request.after.is_some();
        let progress = Progress::default();
        self.unsent.push_back(Job {
            request,
            ticket,
            begin,
            listed: 0,
            progress,
            is_stalled: false,
        });
    }

    pub fn has_output(&self) -> bool {
        self.unsent.front().is_some_and(|job| !job.is_stalled)
    }

    pub fn is_busy(&self) -> bool {
        !(self.unsent.is_empty() && self.unanswered.is_empty() && self.landing.is_empty())
    }

    pub fn awaits_gpu(&self) -> bool {
        !self.landing.is_empty() || self.unsent.front().is_some_and(|job| job.is_stalled)
    }

    /// Notes what a GPU has done and gives it more, and says whether any transfer has ended.
    #[inline]
    pub fn poll_gpu(&mut self) -> bool {
        if !self.uses_gpu {
            return false;
        }
        for job in self.unsent.iter_mut().take(AHEAD) {
            job.prepare();
            if job.request.after.is_some() {
                break;
            }
        }
        let ended = self.landing.extract_if(.., |job| job.land()).count();
        self.uses_gpu = self.is_busy();
        ended != 0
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
            let stream = |job: &Job| job.request.stream;
            if self
                .landing
                .last()
                .is_some_and(|it| self.unanswered.front().map(stream) != Some(stream(it)))
            {
                self.finish_landing();
            }
            let Job { request, ticket, progress, .. } =
                self.unanswered.front_mut().ok_or_else(|| garbled("a reply to nothing"))?;
            let awaited = if let Action::Read = request.action { request.bytes } else { 0 };
            match kind {
                kind::DATA if body.len() <= awaited => {
                    request.bytes -= body.len();
                    ticket.copy(|region| {
                        region.scatter((&request.pieces, progress), (body, request.bytes))
                    });
                }
                kind::DONE => {
                    let outcome = match wire::take(&mut body) {
                        Some(Done { refusal: 0, old }) if awaited == 0 => Ok(old),
                        Some(Done { refusal: code @ 1.., .. }) => Err(Refusal::error(code)),
                        _ => return Err(garbled("the end of a transfer before its data")),
                    };
                    if request.stream != 0 && outcome.is_ok() {
                        self.landing.extend(self.unanswered.pop_front().filter(|job| !job.land()));
                    } else {
                        ticket.finish(outcome);
                        self.unanswered.pop_front();
                    }
                }
                _ => return Err(garbled("a reply that fits no transfer")),
            }
        }
        Ok(())
    }

    /// Waits for the GPU, so that what follows on the host or on another does not overtake them.
    fn finish_landing(&mut self) {
        for job in self.landing.drain(..) {
            while !job.land() {
                job.ticket.copy(|region| Some(region).inspect(|it| it.settle()).map(drop));
            }
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        // These need nothing more of the peer.
        self.finish_landing();
        for job in self.unanswered.drain(..).chain(self.unsent.drain(..)) {
            job.ticket.finish(Err(error.clone()));
        }
    }
}

impl Job {
    /// Finishes it if its data is in its region, and says whether it is finished.
    fn land(&self) -> bool {
        if self.ticket.copy(|region| region.has_landed(&self.progress)) == Some(true) {
            self.ticket.finish(Ok([0; 8]));
        }
        self.ticket.is_finished()
    }

    /// Notes whether it is stalled, and gives the bytes of a write that can be sent now.
    #[inline]
    fn prepare(&mut self) -> usize {
        let Self { request: Request { action, pieces, bytes, stream, after, .. }, ticket, .. } =
            self;
        let has_passed =
            |it: &After| it.is_over().map_err(|why| ticket.finish(Err(why))).unwrap_or(true);
        after.take_if(|it| ticket.is_finished() || has_passed(it));
        let packs = *stream != 0 && matches!(action, Action::Write) && *bytes != 0;
        let ready = match after {
            Some(_) => Some(0),
            None if packs => {
                ticket.copy(|region| region.prepare((pieces, &mut self.progress), *bytes))
            }
            None => None,
        };
        self.is_stalled = ready == Some(0);
        ready.unwrap_or(*bytes)
    }

    /// Adds as many of its frames as there is room for. Gives `None` if some are left.
    fn fill(&mut self, message: &mut Writer<'_>) -> Option<()> {
        const SPAN: usize = size_of::<Span>();
        loop {
            let ready = self.prepare();
            let Self { request: Request { action, pieces, bytes, payload, .. }, ticket, .. } = self;
            (!self.is_stalled).then_some(())?;
            if let Some(begin) = &self.begin {
                // It has failed just now, and the owner has heard nothing of it.
                (!ticket.is_finished()).then_some(())?;
                message.push(kind::BEGIN, begin, payload.as_deref().unwrap_or_default())?;
                self.begin = None;
            }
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
                let (len, list) = (room.min(ready), (&pieces[..], &mut self.progress));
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
