//! An all-gather made of what every launcher offers: a key-value store with a fence.

use crate::Result;
use crate::error::error;

/// A launcher's key-value store.
pub(super) trait Store: Send {
    fn identity(&self) -> Identity;

    /// The most bytes that one value may have, two at least.
    fn capacity(&self) -> usize;

    /// Stores a value that is not empty under a key that no rank has used.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for all ranks, and makes what they have put visible.
    fn fence(&mut self) -> Result<()>;

    /// Reads what `rank` put before the last fence.
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>>;

    /// Tells the launcher that this process ends in good order. It waits for no other rank.
    fn finalize(&mut self);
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

/// Gathers `mine` from every rank. Keys are written once, so `round` must not repeat in a job.
pub(super) fn all_gather(store: &mut dyn Store, round: u64, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
    let Identity { rank: me, size, .. } = store.identity();
    let key = |rank: usize, part: usize| format!("osc-{round}-{rank}-{part}");

    let mut rest = mine;
    for part in 0.. {
        let bytes;
        (bytes, rest) = rest.split_at(rest.len().min(store.capacity() - 1));
        let mark = if rest.is_empty() { LAST } else { MORE };
        store.put(&key(me, part), &[bytes, &[mark]].concat())?;
        if mark == LAST {
            break;
        }
    }
    store.fence()?;

    let mut value_of = |rank| {
        let mut value = Vec::new();
        for part in 0.. {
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
    (0..size).map(|rank| if rank == me { Ok(mine.to_vec()) } else { value_of(rank) }).collect()
}
