//! Operations that can be waited for one by one.

use std::fmt;
use std::sync::Arc;

use super::target::Target;
use super::{Completion, Operation, Shape, Window};
use crate::Result;
use crate::path::Outcome;
use crate::path::channel::{Channel, Mark};
use crate::runtime::wait::Wait;

/// An operation that may still be using the origin's buffers. It may outlive its epoch and window.
///
/// Dropping it waits for that to end.
#[doc(alias = "MPI_Request")]
#[must_use = "dropping a request waits for it"]
pub struct Request {
    pending: Option<(Arc<Channel>, Mark)>,
    outcome: Option<Box<Outcome>>,
}

impl Window {
    /// Issues an operation, sends it at once, and returns a request that says when it is done with
    /// the buffers. As ever, only a flush says that an update has reached the target.
    ///
    /// # Safety
    ///
    /// As for [`issue`](Self::issue), with the request's end as a further way for the buffers to
    /// become free.
    #[doc(
        alias = "MPI_Rput",
        alias = "MPI_Rget",
        alias = "MPI_Raccumulate",
        alias = "MPI_Rget_accumulate"
    )]
    pub unsafe fn request(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: usize,
        displacement: usize,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        unsafe { self.request_at(operation, shape, self.target(target)?, displacement) }
    }

    /// # Safety
    ///
    /// As for [`request`](Self::request), and `target` is this window's.
    pub(crate) unsafe fn request_at(
        &self,
        operation: Operation,
        shape: Shape<'_>,
        target: &Target,
        displacement: usize,
    ) -> Result<Request> {
        // SAFETY: the caller vouches for the buffers.
        self.request_of(|completion| unsafe {
            self.perform(operation, shape, target, (displacement, target.unit), completion)
        })
    }

    /// The request of the one operation that `issue` issues, which has its outcome for long enough.
    pub(super) fn request_of<'w>(
        &'w self,
        issue: impl FnOnce(Completion<'_, 'w>) -> Result<()>,
    ) -> Result<Request> {
        let tracker = self.tracker().sending_at_once();
        issue(Completion::Tracked(&tracker))?;
        let pending = tracker.channel.get().map(|channel| (channel.clone(), channel.local_mark()));
        Ok(Request { pending, outcome: tracker.outcome })
    }
}

impl Request {
    /// Whether the operation is done with its buffers, as it also is after an error.
    #[doc(alias = "MPI_Test")]
    pub fn test(&mut self) -> Result<bool> {
        if let Some(channel) = self.unfinished() {
            channel.runtime().glance(Some(channel.worker()))?;
        }
        if self.unfinished().is_some() { Ok(false) } else { self.wait().map(|()| true) }
    }

    /// Waits until the operation is done with its buffers, as it also is after an error.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(&mut self) -> Result<()> {
        if let Some((channel, mark)) = &self.pending {
            channel.wait(*mark)?;
            self.pending = None;
        }
        self.outcome.as_ref().and_then(|outcome| outcome.get().cloned()).map_or(Ok(()), Err)
    }

    /// Waits until one of `requests` would not have to wait, and returns its index, if there is any.
    #[doc(alias = "MPI_Waitany")]
    pub fn wait_any<'a>(requests: impl Iterator<Item = &'a Self> + Clone) -> Option<usize> {
        let channels = || requests.clone().filter_map(Self::unfinished);
        let finished = || requests.clone().position(|request| request.unfinished().is_none());
        let Some(first) = channels().next().filter(|_| finished().is_none()) else {
            return finished();
        };
        let peers = || channels().map(Channel::peer).collect();
        let wait = Wait::new("any of several requests", &peers).on(first.worker()).unannounced();
        let look = || {
            let mut polled = first.worker_index();
            for worker in channels().map(Channel::worker) {
                let is_next = std::mem::replace(&mut polled, worker.index) != worker.index;
                if is_next && !first.runtime().is_inherited() {
                    worker.poll();
                }
            }
            finished()
        };
        // If the job fails, the first request is as ready as any to say so.
        first
            .runtime()
            .wait_for(wait, look)
            .ok()
            .or_else(|| requests.clone().position(|it| it.pending.is_some()))
    }

    fn unfinished(&self) -> Option<&Channel> {
        let (channel, mark) = self.pending.as_ref()?;
        (!channel.has_reached(*mark)).then_some(channel)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.unfinished().is_none()).finish()
    }
}
