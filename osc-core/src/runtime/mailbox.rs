//! The messages of collectives that travel over UCX, kept until their collective asks for them.

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Runtime;
use super::message::system;
use crate::{ucp, wire};

/// Letters go in pieces of this size, since UCX reassembles each message in a buffer of its own.
const PIECE: usize = 1 << 20;
/// Verbs would register a longer one, which can fail.
const VERBS_PIECE: usize = ucp::ZERO_COPY_FROM - 256;

/// Names one message of one collective.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Label {
    pub group: u64,
    pub collective: u64,
    pub round: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    label: Label,
    head: [u64; 2],
    total: u64,
    offset: u64,
}

/// The first message of a barrier, which has no bytes, for another way than a letter's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Arrival {
    pub group: u64,
    pub collective: u64,
    pub head: [u64; 2],
}

pub(crate) struct Letter {
    pub head: [u64; 2],
    pub bytes: Vec<u8>,
}

/// Each letter with the number of its bytes that have yet to come.
#[derive(Default)]
pub(crate) struct Mailbox(Mutex<FxHashMap<Label, (Letter, usize)>>);

impl Mailbox {
    /// Files a piece of a letter, unless it is malformed.
    pub(super) fn accept(&self, mut message: &[u8]) -> Option<()> {
        let Piece { label, head, total, offset } = wire::take(&mut message)?;
        let mut letters = self.0.lock();
        let empty = || (Letter { head, bytes: Vec::new() }, total as usize);
        let (letter, missing) = letters.entry(label).or_insert_with(empty);
        if letter.bytes.is_empty() {
            letter.bytes.try_reserve_exact(*missing).ok()?;
            letter.bytes.resize(*missing, 0);
        }
        letter.bytes.get_mut(offset as usize..)?.get_mut(..message.len())?.copy_from_slice(message);
        *missing = missing.checked_sub(message.len())?;
        Some(())
    }

    pub fn accept_arrival(&self, Arrival { group, collective, head }: Arrival) {
        let label = Label { group, collective, round: 0 };
        self.0.lock().insert(label, (Letter { head, bytes: Vec::new() }, 0));
    }

    /// Removes a letter, if all of it has come.
    pub fn take(&self, label: &Label) -> Option<Letter> {
        let mut letters = self.0.lock();
        letters.get(label).filter(|(_, missing)| *missing == 0)?;
        letters.remove(label).map(|(letter, _)| letter)
    }
}

impl Runtime {
    pub fn send_letter(&self, rank: usize, label: Label, head: [u64; 2], bytes: &[u8]) {
        let most = if self.topology.has_verbs { VERBS_PIECE } else { PIECE };
        self.pool.receiver().with_port(|port| {
            for offset in (0..bytes.len().max(1)).step_by(most) {
                let piece = Piece { label, head, total: bytes.len() as u64, offset: offset as u64 };
                let part = &bytes[offset..bytes.len().min(offset + most)];
                port.post(rank, system::LETTER, &[bytemuck::bytes_of(&piece), part]);
            }
        });
    }
}
