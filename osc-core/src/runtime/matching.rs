//! Tag matching: the messages of collectives that travel over UCX, kept until they are asked for.

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Runtime;
use super::message::{Address, system};
use crate::sys::ucp;
use crate::wire;

/// Messages go in pieces of this size, since UCX reassembles each message in a buffer of its own.
const PIECE: usize = 1 << 20;
/// Verbs would register a longer one, which can fail.
const VERBS_PIECE: usize = ucp::ZERO_COPY_FROM - 256;

/// Names one message of one collective.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tag {
    pub group: u64,
    pub collective: u64,
    pub round: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    tag: Tag,
    head: [u64; 2],
    total: u64,
    offset: u64,
}

/// The first message of a barrier, when it travels in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Arrival {
    pub group: u64,
    pub collective: u64,
    pub head: [u64; 2],
}

pub(crate) struct Received {
    pub head: [u64; 2],
    pub bytes: Vec<u8>,
}

/// Each message with the number of its bytes that have yet to come.
#[derive(Default)]
pub(crate) struct Matching(Mutex<FxHashMap<Tag, (Received, usize)>>);

impl Matching {
    /// Files a piece of a message, unless it is malformed.
    pub(super) fn accept(&self, mut message: &[u8]) -> Option<()> {
        let Piece { tag, head, total, offset } = wire::take(&mut message)?;
        let mut received = self.0.lock();
        let empty = || (Received { head, bytes: Vec::new() }, total as usize);
        let (whole, missing) = received.entry(tag).or_insert_with(empty);
        if whole.bytes.is_empty() {
            whole.bytes.try_reserve_exact(*missing).ok()?;
        }
        let end =
            (offset as usize).checked_add(message.len()).filter(|&end| end as u64 <= total)?;
        if offset as usize == whole.bytes.len() {
            whole.bytes.extend_from_slice(message);
        } else {
            whole.bytes.resize(end.max(whole.bytes.len()), 0);
            whole.bytes[offset as usize..end].copy_from_slice(message);
        }
        *missing = missing.checked_sub(message.len())?;
        Some(())
    }

    pub fn accept_arrival(&self, Arrival { group, collective, head }: Arrival) {
        let tag = Tag { group, collective, round: 0 };
        self.0.lock().insert(tag, (Received { head, bytes: Vec::new() }, 0));
    }

    /// Removes a message, if all of it has come.
    pub fn take(&self, tag: &Tag) -> Option<Received> {
        let mut received = self.0.lock();
        received.get(tag).filter(|(_, missing)| *missing == 0)?;
        received.remove(tag).map(|(whole, _)| whole)
    }
}

/// Sends a message of a collective to `rank`.
pub(crate) fn send(runtime: &Runtime, rank: usize, tag: Tag, head: [u64; 2], bytes: &[u8]) {
    let most = if runtime.topology.has_verbs { VERBS_PIECE } else { PIECE };
    runtime.workers.receiver().with_state(|state| {
        for offset in (0..bytes.len().max(1)).step_by(most) {
            let piece = Piece { tag, head, total: bytes.len() as u64, offset: offset as u64 };
            let parts =
                [bytemuck::bytes_of(&piece), &bytes[offset..bytes.len().min(offset + most)]];
            state.connections.post(Address::receiver(rank), system::COLLECTIVE, &parts);
        }
    });
}
