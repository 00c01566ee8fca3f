//! An exchange of values, made of what every launcher offers: a key-value store with a fence.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::error::error;

/// A launcher's key-value store.
pub(super) trait Store: Send {
    /// The ranks that the launcher has put on this machine, if it tells.
    fn host_ranks(&mut self, me: Identity) -> Option<Vec<usize>>;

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

/// This process's place in its job, and what the launcher has said of its store.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub rank: usize,
    pub size: usize,
    pub launcher: &'static str,
    /// The most bytes that one value may have, two at least.
    pub capacity: usize,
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
    Identity { rank: me, capacity, .. }: Identity,
    round: u64,
    mine: &[u8],
    ranks: &[usize],
) -> Result<Vec<Vec<u8>>> {
    let key = |rank: usize, part: usize| format!("osc-{round}-{rank}-{part}");

    let room = capacity - 1;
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

    use super::*;

    const CAPACITY: usize = 4;

    /// What has been put, and what a fence has made visible.
    impl Store for [HashMap<String, Vec<u8>>; 2] {
        fn host_ranks(&mut self, _: Identity) -> Option<Vec<usize>> {
            None
        }

        fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
            assert!(value.len() <= CAPACITY && self[0].insert(key.into(), value.into()).is_none());
            Ok(())
        }

        fn fence(&mut self) -> Result<()> {
            self[1] = self[0].clone();
            Ok(())
        }

        fn get(&mut self, _rank: usize, key: &str) -> Result<Vec<u8>> {
            Ok(self[1][key].clone())
        }

        fn is_lost(&self) -> bool {
            false
        }

        fn finalize(&mut self) {}

        fn abort(&mut self) {}
    }

    #[test]
    fn values_shorter_and_longer_than_the_stores_limit_arrive_whole() {
        let mut store = [HashMap::new(), HashMap::new()];
        for (round, rank) in (0..20).map(|turn| (turn / 10, turn as usize % 10)) {
            let value = |&rank: &usize| Vec::from_iter((round as u8..).take(rank));
            let so_far = Vec::from_iter(0..=rank);
            let me = Identity { rank, size: 10, launcher: "map", capacity: CAPACITY };
            let got = exchange(&mut store, me, round, &value(&rank), &so_far).unwrap();
            assert_eq!(got, Vec::from_iter(so_far.iter().map(value)));
        }
    }
}
