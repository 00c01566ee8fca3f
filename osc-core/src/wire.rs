//! What all messages between ranks have in common. Values travel in this machine's byte order,
//! which start-up checks that every rank shares.

use std::hash::{Hash, Hasher};

use bytemuck::Pod;
use siphasher::sip::SipHasher13;

use crate::error::error;
use crate::{Error, ErrorKind, Result};

/// Changes with any message, and any structure in shared memory.
pub(crate) const VERSION: u32 = 4;

/// Takes a value off the front of `bytes`, which need not be aligned.
#[inline]
pub(crate) fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// A fixed `head`, and after it `tail`.
pub(crate) fn join(head: &impl Pod, tail: &[u8]) -> Vec<u8> {
    [bytemuck::bytes_of(head), tail].concat()
}

/// Undoes [`join`] on what `rank` sent.
pub(crate) fn split<T: Pod>(mut bytes: &[u8], rank: usize) -> Result<(T, &[u8])> {
    let head =
        take(&mut bytes).ok_or_else(|| error!(Protocol, "rank {rank} sent too few bytes"))?;
    Ok((head, bytes))
}

/// A hash of `value` that is the same on every rank, whichever compiler built it.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The kinds of error that keep their kind when another rank is told of them.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Resource,
    ErrorKind::Argument,
    ErrorKind::Setting,
    ErrorKind::Transport,
    ErrorKind::Range,
    ErrorKind::Rank,
    ErrorKind::Device,
];

/// Packs one rank's part in a collective step, so that its failure can be everyone's.
pub(crate) fn pack_outcome(outcome: Result<&[u8], &Error>) -> Vec<u8> {
    match outcome {
        Ok(bytes) => join(&0u8, bytes),
        Err(error) => {
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            join(&(kind as u8 + 1), error.to_string().as_bytes())
        }
    }
}

/// Every rank's part, or the failure of the first that failed at `doing` something.
pub(crate) fn unpack_outcomes(mut packed: Vec<Vec<u8>>, doing: &str) -> Result<Vec<Vec<u8>>> {
    for (rank, bytes) in packed.iter_mut().enumerate() {
        let (tag, rest) = split::<u8>(bytes, rank)?;
        if let Some(kind) = tag.checked_sub(1) {
            let kind = KINDS.get(usize::from(kind)).copied().unwrap_or(ErrorKind::Protocol);
            let why = String::from_utf8_lossy(rest);
            return Err(Error::new(kind, format_args!("{doing} failed on rank {rank}: {why}")));
        }
        bytes.remove(0);
    }
    Ok(packed)
}
