//! An exchange of values, made of what every launcher offers: a key-value store with a fence.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::error::error;

/// A launcher's key-value store.
pub(super) trait Store: Send {
    fn identity(&self) -> Identity;

    /// The ranks that the launcher has put on this machine, if it tells.
    fn host_ranks(&mut self) -> Option<Vec<usize>>;

    /// The most bytes that one value may have, two at least.
    fn capacity(&self) -> usize;

    /// Stores a value that is not empty under a key that no rank has used.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for all ranks, and makes what they have put visible.
    fn fence(&mut self) -> Result<()>;

    /// Reads what `rank` put before the last fence.
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>>;

    /// Whether the connection to the launcher has closed. It does not wait.
    fn is_lost(&self) -> bool;

    /// Tells the launcher that this process ends in good order. It waits for no other rank.
    fn finalize(&mut self);

    /// Makes sure that the launcher fails the job, though this process may exit with 0. It does
    /// not wait.
    fn abort(&mut self);
}

/// This process's place in its job.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub rank: usize,
    pub size: usize,
    pub launcher: &'static str,
}

// A value travels in parts, each of which ends in one of these.
const LAST: u8 = 0;
const MORE: u8 = 1;

static REQUESTS: AtomicU64 = AtomicU64::new(0);

/// The puts, fences and gets that this process has asked of its launcher.
pub(crate) fn requests() -> u64 {
    REQUESTS.load(Relaxed)
}

/// Publishes `mine`, and returns the values of `ranks` once all have done so. Keys are written
/// once, so `round` must not repeat in a job.
pub(super) fn exchange(
    store: &mut dyn Store,
    round: u64,
    mine: &[u8],
    ranks: &[usize],
) -> Result<Vec<Vec<u8>>> {
    let me = store.identity().rank;
    let key = |rank: usize, part: usize| format!("osc-{round}-{rank}-{part}");

    let room = store.capacity() - 1;
    for (part, start) in (0..mine.len().max(1)).step_by(room).enumerate() {
        let end = mine.len().min(start + room);
        let mark = if end == mine.len() { LAST } else { MORE };
        REQUESTS.fetch_add(1, Relaxed);
        store.put(&key(me, part), &[&mine[start..end], &[mark]].concat())?;
    }
    REQUESTS.fetch_add(1, Relaxed);
    store.fence()?;

    let mut value_of = |rank| {
        let mut value = Vec::new();
        for part in 0.. {
            REQUESTS.fetch_add(1, Relaxed);
            let mut bytes = store.get(rank, &key(rank, part))?;
            let mark = bytes.pop();
            value.append(&mut bytes);
            match mark {
                Some(MORE) => {}
                Some(LAST) => break,
                _ => return Err(error!(Launcher, "the launcher garbled a value of rank {rank}")),
            }
        }
        Ok(value)
    };
    ranks.iter().map(|&rank| if rank == me { Ok(mine.to_vec()) } else { value_of(rank) }).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::{Barrier, Mutex};
    use std::thread;

    use super::*;

    const SIZE: usize = 10;
    const CAPACITY: usize = 4;

    struct Shared<'a>(usize, &'a Mutex<HashMap<String, Vec<u8>>>, &'a Barrier);

    impl Store for Shared<'_> {
        fn identity(&self) -> Identity {
            Identity { rank: self.0, size: SIZE, launcher: "threads" }
        }

        fn host_ranks(&mut self) -> Option<Vec<usize>> {
            None
        }

        fn capacity(&self) -> usize {
            CAPACITY
        }

        fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
            // A panic would leave the other threads in the barrier, so spoil the value instead.
            let value = value.iter().take(CAPACITY).copied().collect();
            self.1.lock().unwrap().entry(key.into()).or_insert(value);
            Ok(())
        }

        fn fence(&mut self) -> Result<()> {
            self.2.wait();
            Ok(())
        }

        fn get(&mut self, _rank: usize, key: &str) -> Result<Vec<u8>> {
            Ok(self.1.lock().unwrap().get(key).cloned().unwrap_or_default())
        }

        fn is_lost(&self) -> bool {
            false
        }

        fn finalize(&mut self) {}

        fn abort(&mut self) {}
    }

    #[test]
    fn values_shorter_and_longer_than_the_stores_limit_arrive_whole() {
        let (values, barrier) = (Mutex::default(), Barrier::new(SIZE));
        let value = |round: u64, rank: usize| (round as u8..).take(rank).collect::<Vec<u8>>();
        thread::scope(|threads| {
            for rank in 0..SIZE {
                let mut store = Shared(rank, &values, &barrier);
                threads.spawn(move || {
                    let all = Vec::from_iter(0..SIZE);
                    let got =
                        [0, 1].map(|round| exchange(&mut store, round, &value(round, rank), &all));
                    for (round, got) in (0..).zip(got) {
                        let expected: Vec<_> = (0..SIZE).map(|rank| value(round, rank)).collect();
                        assert_eq!(got.unwrap(), expected);
                    }
                });
            }
        });
    }
}
