//! The owner's side of a link: it checks transfers and carries them out, in order. It does no I/O,
//! and trusts nothing that it is sent.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::frame::{self, Begin, Done, Refusal, Span, Writer, action, garbled, kind};
use super::frame::{LONGEST_PAYLOAD, MOST_PIECES};
use super::notification::{Notification, Notifications};
use super::region::Region;
use crate::memory::reduction::Kernel;
use crate::{Result, wire};

/// With this many replies unsent, it takes no further transfer.
const MOST_REPLIES: usize = 256;

/// What all links to one agent share.
#[derive(Default)]
pub(crate) struct Exposed {
    /// By their keys' numbers.
    pub regions: Mutex<FxHashMap<u64, Arc<Region>>>,
    pub notifications: Notifications,
}

pub(super) struct Owner {
    exposed: Arc<Exposed>,
    /// The id of the origin's agent.
    pub sender: u64,
    job: Option<Job>,
    /// Those of the jobs before it, each with its notification's payload.
    replies: VecDeque<(Done, Option<Vec<u8>>)>,
}

struct Job {
    begin: Begin,
    payload: Option<Vec<u8>>,
    /// A job that is refused still takes its frames.
    region: Result<Arc<Region>, Refusal>,
    spans: Vec<Span>,
    unlisted: usize,
    /// The bytes of the spans so far that have yet to move.
    bytes: usize,
    cursor: Cursor,
}

impl Owner {
    pub fn new(exposed: Arc<Exposed>) -> Self {
        Self { exposed, sender: 0, job: None, replies: VecDeque::new() }
    }

    fn is_reading(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.begin.action == action::READ && job.unlisted == 0)
    }

    pub fn has_output(&self) -> bool {
        !self.replies.is_empty() || self.is_reading()
    }

    pub fn is_busy(&self) -> bool {
        !self.replies.is_empty() || self.job.is_some()
    }

    /// Takes frames off `message` until it has to send something first.
    pub fn receive(&mut self, message: &mut &[u8]) -> Result<()> {
        while !(message.is_empty() || self.is_reading() || self.replies.len() >= MOST_REPLIES) {
            let (kind, body) = frame::take(message)?;
            match (kind, &mut self.job) {
                (kind::BEGIN, None) => self.job = Some(Job::begin(&self.exposed, body)?),
                (kind::LIST, Some(job)) => job.list(body)?,
                (kind::DATA, Some(job)) if job.unlisted == 0 && body.len() <= job.bytes => {
                    job.bytes -= body.len();
                    job.copy(|region, list| region.scatter(list, body));
                }
                (kind::CANCEL, Some(job)) => {
                    (job.region, job.unlisted, job.bytes) = (Err(Refusal::Cancelled), 0, 0)
                }
                _ => return Err(garbled("a frame that fits no transfer")),
            }
            self.end_job_if_over();
        }
        Ok(())
    }

    pub fn fill(&mut self, message: &mut Writer<'_>) {
        loop {
            while let Some((done, _)) = self.replies.front() {
                if message.push(kind::DONE, done, &[]).is_none() {
                    return;
                }
                // Only now, so that a program which closes its agent on seeing it has answered.
                if let Some((_, Some(payload))) = self.replies.pop_front() {
                    self.exposed.notifications.push(Notification { sender: self.sender, payload });
                }
            }
            let (true, Some(job), Some(room @ 1..)) =
                (self.is_reading(), &mut self.job, message.room())
            else {
                return;
            };
            let len = room.min(job.bytes);
            job.bytes -= len;
            message.frame((kind::DATA, len), |body| {
                job.copy(|region, list| region.gather(list, body))
            });
            self.end_job_if_over();
        }
    }

    fn end_job_if_over(&mut self) {
        let is_over = |job: &mut Job| {
            job.unlisted == 0
                && match job.begin.action {
                    action::WRITE => job.bytes == 0,
                    action::READ => job.bytes == 0 || job.region.is_err(),
                    _ => true,
                }
        };
        let Some(Job { begin, payload, region, spans, .. }) = self.job.take_if(is_over) else {
            return;
        };
        let outcome =
            region.and_then(|region| match (Kernel::by_id(begin.kernel, &[]), &spans[..]) {
                _ if begin.action != action::UPDATE => Ok([0; 8]),
                (Some(kernel), &[word]) => region.update(kernel, word, &begin.operands),
                _ => Err(Refusal::NotWord),
            });
        self.replies.push_back(match outcome {
            Ok(old) => (Done { refusal: 0, old }, payload),
            Err(refusal) => (Done { refusal: refusal as u64, old: [0; 8] }, None),
        });
    }
}

impl Job {
    fn begin(exposed: &Exposed, mut body: &[u8]) -> Result<Self> {
        let begin = wire::take::<Begin>(&mut body).filter(|begin| {
            (action::WRITE..=action::UPDATE).contains(&begin.action)
                && begin.spans as usize <= MOST_PIECES
        });
        let begin = begin
            .filter(|_| body.len() <= LONGEST_PAYLOAD)
            .ok_or_else(|| garbled("a transfer that none can be"))?;
        let payload = (begin.notifies != 0).then(|| body.to_vec());
        let found = exposed.regions.lock().get(&begin.region).cloned();
        let region = match found.filter(|region| region.key.secret.matches(begin.secret)) {
            None => Err(Refusal::Revoked),
            Some(it) if begin.action != action::READ && !it.is_writable() => Err(Refusal::ReadOnly),
            _ if payload.is_some() && exposed.notifications.is_full() => {
                Err(Refusal::TooManyNotifications)
            }
            Some(region) => Ok(region),
        };
        let (spans, unlisted, cursor) = (Vec::new(), begin.spans as usize, Cursor::default());
        Ok(Self { begin, payload, region, spans, unlisted, bytes: 0, cursor })
    }

    fn list(&mut self, body: &[u8]) -> Result<()> {
        let (entries, odd) = body.as_chunks::<{ size_of::<Span>() }>();
        let unlisted = self.unlisted.checked_sub(entries.len()).filter(|_| odd.is_empty());
        self.unlisted = unlisted.ok_or_else(|| garbled("more of a list than it has"))?;
        // The peer may change its bytes meanwhile, so what is checked is a copy.
        let first = self.spans.len();
        self.spans.extend(entries.iter().map(|&entry| bytemuck::cast::<_, Span>(entry)));
        let added = &self.spans[first..];
        let bytes = added.iter().try_fold(self.bytes, |sum, span| sum.checked_add(span.len));
        self.bytes = bytes.ok_or_else(|| garbled("a list of more bytes than can be counted"))?;
        if self.region.as_ref().is_ok_and(|it| !added.iter().all(|&span| it.contains(span))) {
            self.region = Err(Refusal::Range);
        }
        if self.region.is_err() {
            self.spans.clear();
        }
        Ok(())
    }

    /// Makes a `copy` with the region, unless the job is refused. If that fails, it is from now on.
    fn copy(
        &mut self,
        copy: impl FnOnce(&Region, (&[Span], &mut Cursor)) -> Option<()>,
    ) -> Option<()> {
        let copied = copy(self.region.as_ref().ok()?, (&self.spans, &mut self.cursor));
        if copied.is_none() {
            self.region = Err(Refusal::Revoked);
        }
        copied
    }
}
