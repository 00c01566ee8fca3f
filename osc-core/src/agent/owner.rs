//! The owner's side of a link: it checks transfers and carries them out, in order. It does no I/O,
//! and trusts nothing that it is sent.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::frame::{self, Begin, Done, Refusal, Span, Writer, action, garbled, kind};
use super::frame::{LONGEST_PAYLOAD, MOST_PIECES};
use super::notification::{Notification, Notifications};
use super::region::{Progress, Region};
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
    /// Those of the jobs before it.
    replies: VecDeque<Reply>,
}

struct Reply {
    done: Done,
    /// Its notification's.
    payload: Option<Vec<u8>>,
    /// A write's, until a GPU has unpacked it.
    landing: Option<Box<(Arc<Region>, Progress)>>,
}

impl Reply {
    fn refusal(refusal: Refusal) -> Self {
        Self { done: Done { refusal: refusal as u64, old: [0; 8] }, payload: None, landing: None }
    }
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
    progress: Progress,
    /// Whether it is a read whose next bytes a GPU, at the last look, had yet to pack.
    is_stalled: bool,
}

impl Owner {
    pub fn new(exposed: Arc<Exposed>) -> Self {
        Self { exposed, sender: 0, job: None, replies: VecDeque::new() }
    }

    fn is_reading(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.begin.action == action::READ && job.unlisted == 0)
    }

    pub fn has_output(&self) -> bool {
        (!self.replies.is_empty() || self.is_reading()) && !self.awaits_gpu()
    }

    pub fn awaits_gpu(&self) -> bool {
        let is_stalled = || self.job.as_ref().is_some_and(|job| job.is_stalled);
        self.replies.front().map_or_else(is_stalled, |reply| reply.landing.is_some())
    }

    /// Notes what a GPU has done, and gives it more.
    #[inline]
    pub fn poll_gpu(&mut self) {
        for reply in self.replies.iter_mut().filter(|reply| reply.landing.is_some()) {
            match reply.landing.as_deref().and_then(|(region, it)| region.has_landed(it)) {
                Some(true) => reply.landing = None,
                Some(false) => break,
                None => *reply = Reply::refusal(Refusal::Device),
            }
        }
        if let (true, Some(job)) = (self.is_reading(), &mut self.job) {
            job.prepare();
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.replies.is_empty() || self.job.is_some()
    }

    /// Takes frames off `message` until it has to send something first.
    pub fn receive(&mut self, message: &mut &[u8]) -> Result<()> {
        while !(message.is_empty() || self.is_reading() || self.replies.len() >= MOST_REPLIES) {
            let (kind, body) = frame::take(message)?;
            match (kind, &mut self.job) {
                (kind::BEGIN, None) => {
                    let job = self.job.insert(Job::begin(&self.exposed, body)?);
                    // Only on one stream does it stay behind the writes that have yet to land.
                    let stream = job.region.as_ref().map_or(0, |region| region.stream());
                    let latest = self.replies.iter().rev().find_map(|it| it.landing.as_deref());
                    latest.filter(|it| it.0.stream() != stream).inspect(|it| it.0.settle());
                }
                (kind::LIST, Some(job)) => job.list(body)?,
                (kind::DATA, Some(job)) if job.unlisted == 0 && body.len() <= job.bytes => {
                    job.bytes -= body.len();
                    let rest = job.bytes;
                    job.copy(|region, list| region.scatter(list, (body, rest)));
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
            while let Some(Reply { done, landing, .. }) = self.replies.front() {
                if landing.is_some() || message.push(kind::DONE, done, &[]).is_none() {
                    return;
                }
                // Only now, so that a program which closes its agent on seeing it has answered.
                if let Some(Reply { payload: Some(payload), .. }) = self.replies.pop_front() {
                    self.exposed.notifications.push(Notification { sender: self.sender, payload });
                }
            }
            let (true, Some(job), Some(room @ 1..)) =
                (self.is_reading(), &mut self.job, message.room())
            else {
                return;
            };
            let len = room.min(job.prepare());
            if job.is_stalled {
                return;
            }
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
        let Some(Job { begin, payload, region, spans, progress, .. }) = self.job.take_if(is_over)
        else {
            return;
        };
        let is_landing = |it: &&Arc<Region>| begin.action == action::WRITE && it.gpu.is_some();
        let landing =
            region.as_ref().ok().filter(is_landing).map(|it| Box::new((it.clone(), progress)));
        let outcome =
            region.and_then(|region| match (Kernel::by_id(begin.kernel, &[]), &spans[..]) {
                _ if begin.action != action::UPDATE => Ok([0; 8]),
                (Some(kernel), &[word]) => region.update(kernel, word, &begin.operands),
                _ => Err(Refusal::NotWord),
            });
        self.replies.push_back(match outcome {
            Ok(old) => Reply { done: Done { refusal: 0, old }, payload, landing },
            Err(refusal) => Reply::refusal(refusal),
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
        let (spans, unlisted, progress) = (Vec::new(), begin.spans as usize, Progress::default());
        Ok(Self { begin, payload, region, spans, unlisted, bytes: 0, progress, is_stalled: false })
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

    /// Notes whether a read is stalled, and gives the bytes that can be sent now.
    #[inline]
    fn prepare(&mut self) -> usize {
        let left = self.bytes;
        let ready = self.copy(|region, list| region.prepare(list, left));
        self.is_stalled = ready == Some(0);
        ready.unwrap_or(left)
    }

    /// Makes a `copy` with the region, unless the job is refused. If that fails, it is from now on.
    fn copy<T>(
        &mut self,
        copy: impl FnOnce(&Region, (&[Span], &mut Progress)) -> Option<T>,
    ) -> Option<T> {
        let region = self.region.as_ref().ok()?;
        let copied = copy(region, (&self.spans, &mut self.progress));
        if copied.is_none() {
            self.region = Err(region.refusal());
        }
        copied
    }
}
