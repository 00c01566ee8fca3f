//! The lock bias, which makes `lock_all` local in a window that spans nodes.
//!
//! Every rank holds a shared lock on its own window, on behalf of all. While all do, a `lock_all`
//! needs no message. An exclusive lock queues behind that one like behind any other, and has the
//! ranks give theirs up, once no `lock_all` is left. From then on exclusive locks cost what they
//! would without a bias, until the next `lock_all` has the ranks take their locks again. That
//! queues behind the exclusive ones, so neither kind starves.
//!
//! [`tree`] is the protocol, and this module carries its messages.

mod tree;

use std::sync::Arc;

use self::tree::{Effects, Message, Node};
use crate::protocol::aggregated::applier::Applier;
use crate::protocol::aggregated::receiver;
use crate::runtime::Runtime;
use crate::runtime::message::{Address, Envelope, Handler, Resumed, system};
use crate::runtime::wait::Wait;
use crate::runtime::worker::WorkerState;
use crate::shim::BriefMutex;
use crate::{Result, wire};

/// One rank's part in the bias of one window. It is a keyed handler of the main receive worker.
pub(crate) struct Bias {
    key: u64,
    /// Each rank's rank in the world.
    members: Arc<[usize]>,
    applier: Arc<Applier>,
    /// Whoever advances it holds that worker's lock first. Only entering and leaving do not.
    node: BriefMutex<Node>,
}

impl Bias {
    pub fn new(key: u64, members: Arc<[usize]>, rank: usize, applier: Arc<Applier>) -> Self {
        let node = Node::new(rank, members.len());
        Self { key, members, applier, node: BriefMutex::new(node) }
    }

    /// Returns once this rank's `lock_all` is granted.
    pub(super) fn lock_all(&self, runtime: &Runtime) -> Result<()> {
        if !self.node.lock().enter() {
            self.alert(runtime, runtime.topology.rank);
            runtime.progress.send_deferred();
            let what = "the end of the exclusive locks that hold up its lock_all";
            self.wait(runtime, what, Node::has_entered)?;
        }
        Ok(())
    }

    pub(super) fn unlock_all(&self, runtime: &Runtime) {
        if self.node.lock().leave() {
            self.alert(runtime, runtime.topology.rank);
        }
    }

    /// Waits until this rank owes the others no message, so that none is sent after finalize.
    pub fn finish(&self, runtime: &Runtime) -> Result<()> {
        let what = "the end of a change between lock_all and exclusive locks";
        self.wait(runtime, what, Node::is_idle)
    }

    /// Has the world's `rank` look at who is waiting for its lock.
    pub(super) fn alert(&self, runtime: &Runtime, rank: usize) {
        let worker = runtime.workers.receiver();
        if rank == runtime.topology.rank {
            worker.with_state(|state| self.advance(state, None));
            worker.poll();
        } else {
            let key = self.key.to_ne_bytes();
            worker.with_state(|it| {
                it.connections.post(Address::receiver(rank), system::KEYED, &[&key])
            });
        }
    }

    fn wait(&self, runtime: &Runtime, what: &str, done: fn(&Node) -> bool) -> Result<()> {
        let wait = Wait::new(runtime, what, &Vec::new).on(runtime.workers.receiver());
        wait.until(|| done(&self.node.lock())).map(drop)
    }

    fn advance(&self, worker: &WorkerState, message: Option<Message>) -> Resumed {
        let (control, mut node) = (&self.applier.control, self.node.lock());
        let Effects { messages, wakes } = node.advance(message, (control.lock(), &control.bias));
        let resumed = Resumed::new(!node.is_in_line(), wakes || !messages.is_empty());
        drop(node);
        for (to, message) in messages {
            let parts = [&self.key.to_ne_bytes(), bytemuck::bytes_of(&message)];
            worker.connections.post(Address::receiver(self.members[to]), system::KEYED, &parts);
        }
        if wakes {
            worker.runtime.node.ring_all();
            receiver::wake_parked(worker, worker.runtime.topology.rank, control);
        }
        control.set_bias_waiting(resumed != Resumed::Done);
        if resumed != Resumed::Done {
            worker.handlers.watch_keyed(self.key);
        }
        resumed
    }
}

impl Handler for Bias {
    /// An empty message is an [alert](Self::alert).
    fn deliver(&self, worker: &WorkerState, _: Envelope, mut body: &[u8]) {
        self.advance(worker, wire::take(&mut body));
    }

    fn resume(&self, worker: &WorkerState) -> Resumed {
        self.advance(worker, None)
    }
}
