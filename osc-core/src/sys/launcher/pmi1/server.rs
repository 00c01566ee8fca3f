//! The spawner's end of PMI-1. It takes requests and returns replies, and does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use super::line::Line;
use super::{GONE, LOCAL_STORE};

/// Lines to send, each with the rank that it is for.
type Replies = Vec<(usize, Line)>;

pub(crate) struct Server {
    values: HashMap<String, String>,
    /// For each rank, whether it has initialised and not finalized.
    pub active: Vec<bool>,
    in_barrier: BTreeSet<usize>,
    /// The first rank to leave. No barrier can complete after that.
    pub gone: Option<usize>,
}

impl Server {
    pub(crate) fn new(size: usize) -> Self {
        let active = vec![false; size];
        Self { values: HashMap::new(), active, in_barrier: BTreeSet::new(), gone: None }
    }

    pub(crate) fn request(&mut self, rank: usize, request: &Line) -> Replies {
        let done = |command| Line::new(command).with("rc", 0);
        let refused = |command, why| Line::new(command).with("rc", -1).with("msg", why);
        let key = request.field::<String>("key");
        let reply = match request.command() {
            "init" => {
                self.active[rank] = true;
                done("response_to_init").with("pmi_version", 1).with("pmi_subversion", 1)
            }
            "get_maxes" => done("maxes")
                .with("kvsname_max", 256)
                .with("keylen_max", 64)
                .with("vallen_max", 1024),
            "get_my_kvsname" => done("my_kvsname").with("kvsname", LOCAL_STORE),
            "put" => match key.zip(request.field("value")) {
                Some((key, value)) => {
                    self.values.insert(key, value);
                    done("put_result")
                }
                None => refused("put_result", "no_key_or_value"),
            },
            "get" => match key.and_then(|key| self.values.get(&key)) {
                Some(value) => done("get_result").with("value", value),
                None => refused("get_result", "no_such_key"),
            },
            "barrier_in" => {
                self.in_barrier.insert(rank);
                return self.release();
            }
            "abort" => return self.leave(rank),
            "finalize" => {
                self.active[rank] = false;
                done("finalize_ack")
            }
            _ => refused("error", "unknown_command"),
        };
        vec![(rank, reply)]
    }

    /// Notes that `rank` will send nothing more.
    pub(crate) fn leave(&mut self, rank: usize) -> Replies {
        self.gone.get_or_insert(rank);
        self.in_barrier.remove(&rank);
        self.release()
    }

    /// Ends the barrier if all have entered it, or if they never will.
    fn release(&mut self) -> Replies {
        let reply = match self.gone {
            Some(rank) => Line::new("barrier_out").with("rc", -1).with(GONE, rank),
            None if self.in_barrier.len() == self.active.len() => Line::new("barrier_out"),
            None => return Vec::new(),
        };
        mem::take(&mut self.in_barrier).into_iter().map(|rank| (rank, reply.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enter(server: &mut Server, rank: usize) -> Vec<(usize, Option<usize>)> {
        blamed(server.request(rank, &Line::new("barrier_in")))
    }

    fn blamed(replies: Replies) -> Vec<(usize, Option<usize>)> {
        replies.into_iter().map(|(rank, line)| (rank, line.field(GONE))).collect()
    }

    #[test]
    fn a_barrier_ends_when_every_rank_has_entered() {
        let mut server = Server::new(2);
        assert_eq!(enter(&mut server, 1), []);
        assert_eq!(enter(&mut server, 1), []);
        assert_eq!(enter(&mut server, 0), [(0, None), (1, None)]);
    }

    #[test]
    fn early_and_late_waiters_learn_who_left_first() {
        let mut server = Server::new(3);
        assert_eq!(enter(&mut server, 0), []);
        assert_eq!(blamed(server.leave(2)), [(0, Some(2))]);
        assert_eq!(blamed(server.leave(0)), []);
        assert_eq!(enter(&mut server, 1), [(1, Some(2))]);
    }
}
