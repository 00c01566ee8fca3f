//! The loop that serves the spawned ranks and watches them end.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::rank::Rank;
use super::status::JobStatus;
use crate::sys::launcher::pmi1::Server;
use crate::sys::launcher::pmi1::line::Line;

// Without a SIGCHLD handler, exits are found by looking. A rank's socket closes just before it can
// be waited for, so the loop looks soon after any event, and ever more rarely while there is none.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(50);

pub(super) struct Job {
    ranks: Vec<Rank>,
    server: Server,
    /// The rank that failed first, and when.
    failure: Option<(usize, Instant)>,
}

impl Job {
    pub(super) fn new(ranks: Vec<Rank>) -> Self {
        Self { server: Server::new(ranks.len()), ranks, failure: None }
    }

    /// Returns when every rank has ended, by itself or `grace` after the first failure.
    pub(super) fn supervise(mut self, grace: Duration) -> io::Result<JobStatus> {
        let mut nap = SHORTEST_NAP;
        loop {
            nap = if self.wait(nap)? { SHORTEST_NAP } else { LONGEST_NAP.min(nap * 2) };
            for rank in 0..self.ranks.len() {
                self.serve(rank);
                self.reap(rank)?;
            }
            if let Some(ranks) = self.ranks.iter().map(|rank| rank.status).collect() {
                // Those who fail for want of a rank can be waited for before that rank is.
                let cause = self.server.gone.filter(|&rank| self.has_failed(rank));
                let failed_rank = cause.or(self.failure.map(|(rank, _)| rank));
                return Ok(JobStatus { ranks, failed_rank });
            }
            if self.failure.is_some_and(|(_, since)| since.elapsed() >= grace) {
                self.ranks.iter_mut().try_for_each(|rank| rank.process.kill())?;
            }
        }
    }

    /// Sleeps for at most `nap`, and tells whether a socket has news.
    fn wait(&self, nap: Duration) -> io::Result<bool> {
        let channels = self.ranks.iter().filter_map(|rank| rank.channel.as_ref());
        let mut sockets: Vec<_> = channels
            .map(|channel| PollFd::from_borrowed_fd(channel.socket(), PollFlags::IN))
            .collect();
        match poll(&mut sockets, Timespec::try_from(nap).ok().as_ref()) {
            Ok(ready) => Ok(ready > 0),
            Err(Errno::INTR) => Ok(false),
            Err(why) => Err(why.into()),
        }
    }

    fn serve(&mut self, rank: usize) {
        while let Some(channel) = &mut self.ranks[rank].channel {
            match channel.receive() {
                Ok(request) => {
                    let replies = self.server.request(rank, &request);
                    self.deliver(replies);
                }
                Err(why) if why.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => self.hang_up(rank),
            }
        }
    }

    fn deliver(&mut self, replies: Vec<(usize, Line)>) {
        for (rank, reply) in replies {
            let channel = self.ranks[rank].channel.as_ref();
            if channel.is_some_and(|channel| channel.send(&reply).is_err()) {
                self.hang_up(rank);
            }
        }
    }

    fn hang_up(&mut self, rank: usize) {
        self.ranks[rank].channel = None;
        let replies = self.server.leave(rank);
        self.deliver(replies);
    }

    fn reap(&mut self, rank: usize) -> io::Result<()> {
        if self.ranks[rank].status.is_none()
            && let Some(status) = self.ranks[rank].process.try_wait()?
        {
            self.ranks[rank].status = Some(status);
            // A child of the rank may still hold its socket.
            self.hang_up(rank);
            if self.has_failed(rank) {
                self.failure.get_or_insert((rank, Instant::now()));
            }
        }
        Ok(())
    }

    fn has_failed(&self, rank: usize) -> bool {
        self.ranks[rank].status.is_some_and(|exit| !exit.success() || self.server.active[rank])
    }
}
