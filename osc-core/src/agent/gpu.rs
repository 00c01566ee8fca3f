//! Regions in a GPU's memory. Their bytes pass through pinned chunks, which the GPU packs and unpacks
//! as lists while the link goes on. One stream does that for all of an agent's regions on a GPU, so
//! transfers keep their order, and waiting for it is all that a revocation has to add.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::slice;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::memory::reduction::Kernel;
use crate::protocol::gpu::{Lane, Slot};
use crate::sys::gpu::handles::{Event, OwnStream};
use crate::sys::gpu::{Device, Move, Stream, classify};
use crate::{Error, Result};

const CHUNK: usize = 1 << 20;
/// The chunks that one transfer has packed ahead, and that all together have being unpacked.
const MOST_AHEAD: usize = 3;
const MOST_UNPACKING: usize = 16;

/// Takes the next bytes of a list, and gives each stretch of the region that they are.
pub(super) type Walk<'a> = &'a mut dyn FnMut(usize, &mut dyn FnMut(*mut u8, usize));

/// The GPUs that an agent has regions on.
#[derive(Default)]
pub(crate) struct Gpus(Mutex<Vec<Arc<Gpu>>>);

impl Gpus {
    /// That of the `len` bytes at `base`, unless they are on the host.
    pub fn of(&self, base: *const u8, len: usize, may_launch: bool) -> Result<Option<Arc<Gpu>>> {
        let info = if len == 0 { return Ok(None) } else { classify(base)? };
        let Some(device) = info.device() else { return Ok(None) };
        info.check_len(base, len)?;
        let mut all = self.0.lock();
        if !all.iter().any(|it| it.device() == device) {
            let lane = Lane::new(device, may_launch, Arc::default())?;
            let (stream, (spare, unpacking, unpacked, failure)) =
                (lane.stream.clone(), Default::default());
            all.push(Arc::new(Gpu {
                stream,
                state: Mutex::new(State { lane, spare, unpacking, unpacked }),
                failure,
            }));
        }
        Ok(all.iter().find(|it| it.device() == device).cloned())
    }
}

/// Each method gives `None` if the GPU fails, which [`failure`](Self::failure) then explains.
pub(crate) struct Gpu {
    stream: Arc<OwnStream>,
    state: Mutex<State>,
    failure: OnceLock<Error>,
}

struct State {
    lane: Lane,
    spare: Vec<Slot>,
    /// Oldest first, and how many chunks came before those.
    unpacking: VecDeque<Slot>,
    unpacked: usize,
}

/// One transfer's way through the chunks. Dropping it waits for the GPU to be done with them.
#[derive(Default)]
pub(super) struct Flow {
    gpu: Option<Arc<Gpu>>,
    /// Those that have been packed, or the one that is being filled.
    chunks: VecDeque<Chunk>,
    /// How many chunks must have been unpacked for all of its own to be.
    awaited: usize,
}

struct Chunk {
    slot: Slot,
    len: usize,
    /// How much has been taken from it, or put in it.
    done: usize,
}

impl Drop for Flow {
    fn drop(&mut self) {
        let Some(gpu) = &self.gpu else { return };
        self.chunks.iter_mut().for_each(|chunk| _ = chunk.slot.wait());
        if gpu.has_unpacked(self) != Some(true) {
            gpu.settle();
        }
        gpu.state.lock().spare.extend(self.chunks.drain(..).map(|chunk| chunk.slot));
    }
}

impl Gpu {
    pub fn device(&self) -> Device {
        self.stream.device()
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Waits for all the work that it has been given.
    pub(super) fn settle(&self) {
        self.noting(self.stream.wait());
    }

    /// Packs ahead some of the `left` bytes that `flow` has yet to give, and says how many can be taken.
    ///
    /// # Safety
    ///
    /// What `walk` gives is this GPU's memory, and stays valid until the next [`settle`](Self::settle).
    pub(super) unsafe fn pack(
        self: &Arc<Self>,
        flow: &mut Flow,
        left: usize,
        walk: Walk<'_>,
    ) -> Option<usize> {
        let mut unpacked = left - flow.chunks.iter().map(|it| it.len - it.done).sum::<usize>();
        while unpacked != 0 && flow.chunks.len() < MOST_AHEAD {
            let mut chunk = self.chunk(flow, unpacked)?;
            unpacked -= chunk.len;
            let reads =
                moves(&chunk, walk).into_iter().map(|it| Move { from: it.to, to: it.from, ..it });
            // SAFETY: the caller's promise.
            self.noting(unsafe {
                self.state.lock().start(&Vec::from_iter(reads), &mut chunk.slot)
            })?;
            flow.chunks.push_back(chunk);
        }
        let Some(first) = flow.chunks.front_mut() else { return Some(0) };
        Some(if self.noting(first.slot.is_idle())? { first.len - first.done } else { 0 })
    }

    /// Fills `into` with bytes that [`pack`](Self::pack) has said can be taken.
    pub(super) fn take(&self, flow: &mut Flow, into: &mut [u8]) -> Option<()> {
        let chunk = flow.chunks.front_mut()?;
        self.noting(chunk.slot.wait())?;
        // SAFETY: the slot is idle, and the GPU has filled this much of it.
        let packed = unsafe { slice::from_raw_parts(chunk.slot.base(), chunk.len) };
        into.copy_from_slice(&packed[chunk.done..][..into.len()]);
        chunk.done += into.len();
        if chunk.done == chunk.len {
            self.state.lock().spare.extend(flow.chunks.pop_front().map(|it| it.slot));
        }
        Some(())
    }

    /// Takes `data`, after which `flow` has `rest` more, and starts to unpack each chunk that is full.
    ///
    /// # Safety
    ///
    /// As for [`pack`](Self::pack).
    pub(super) unsafe fn unpack(
        self: &Arc<Self>,
        flow: &mut Flow,
        (mut data, rest): (&[u8], usize),
        walk: Walk<'_>,
    ) -> Option<()> {
        while !data.is_empty() {
            let mut chunk =
                flow.chunks.pop_front().or_else(|| self.chunk(flow, data.len() + rest))?;
            let part = data.split_off(..data.len().min(chunk.len - chunk.done))?;
            // SAFETY: the slot is idle, and has room for the chunk.
            unsafe {
                chunk
                    .slot
                    .base()
                    .add(chunk.done)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            chunk.done += part.len();
            if chunk.done < chunk.len {
                flow.chunks.push_back(chunk);
                continue;
            }
            let (writes, state) = (moves(&chunk, walk), &mut *self.state.lock());
            // SAFETY: the caller's promise.
            self.noting(unsafe { state.start(&writes, &mut chunk.slot) })?;
            state.unpacking.push_back(chunk.slot);
            flow.awaited = state.unpacked + state.unpacking.len();
        }
        Some(())
    }

    /// Whether the chunks that `flow` has filled are in the region.
    pub(super) fn has_unpacked(&self, flow: &Flow) -> Option<bool> {
        let state = &mut *self.state.lock();
        if state.unpacked < flow.awaited {
            self.noting(state.reap())?;
        }
        // After a failure, a slot may seem idle whose copy was lost.
        self.failure.get().is_none().then_some(state.unpacked >= flow.awaited)
    }

    /// Updates a word on the host, between two copies, and gives its old value.
    ///
    /// # Safety
    ///
    /// `at` is an element of `kernel`'s, of at most 8 bytes, in this GPU's memory.
    pub(super) unsafe fn update(
        &self,
        kernel: &Kernel,
        at: *mut u8,
        operands: &[u8; 16],
    ) -> Option<[u8; 8]> {
        let (state, len, mut old) = (&mut *self.state.lock(), kernel.size(), [0; 8]);
        let mut slot = self.noting(state.slot(len))?;
        let word = slot.base();
        // SAFETY: the caller vouches for the word, and the slot has room for it and is idle after each copy.
        unsafe {
            self.noting(
                state.start(&[Move::block(at, word, len)], &mut slot).and_then(|()| slot.wait()),
            )?;
            old[..len].copy_from_slice(slice::from_raw_parts(word, len));
            kernel.combine(slice::from_raw_parts_mut(word, len), operands);
            if slice::from_raw_parts(word, len) != &old[..len] {
                self.noting(
                    state
                        .start(&[Move::block(word, at, len)], &mut slot)
                        .and_then(|()| slot.wait()),
                )?;
            }
        }
        state.spare.push(slot);
        Some(old)
    }

    fn chunk(self: &Arc<Self>, flow: &mut Flow, left: usize) -> Option<Chunk> {
        flow.gpu.get_or_insert_with(|| self.clone());
        let len = left.min(CHUNK);
        Some(Chunk { slot: self.noting(self.state.lock().slot(len))?, len, done: 0 })
    }

    fn noting<T>(&self, outcome: Result<T>) -> Option<T> {
        let note = |error| {
            self.failure
                .set(error)
                .map(|()| tracing::warn!(error = ?self.failure.get(), "an agent's GPU has failed"))
        };
        outcome.map_err(note).ok()
    }
}

impl State {
    /// An idle slot with room for `len` bytes.
    fn slot(&mut self, len: usize) -> Result<Slot> {
        if self.unpacking.len() >= MOST_UNPACKING {
            self.unpacking[0].wait()?;
        }
        if self.spare.is_empty() || self.unpacking.len() >= MOST_UNPACKING {
            self.reap()?;
        }
        let mut slot = self.spare.pop().map_or_else(|| Slot::new(self.lane.device()), Ok)?;
        slot.reserve(len).map(|_| slot)
    }

    fn reap(&mut self) -> Result<()> {
        while self.unpacking.front_mut().map_or(Ok(false), Slot::is_idle)? {
            self.spare.extend(self.unpacking.pop_front());
            self.unpacked += 1;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// One side of each move is in `slot`, and the other is this GPU's and valid until that is idle.
    unsafe fn start(&mut self, moves: &[Move], slot: &mut Slot) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.lane.copy(moves) }.and_then(|()| slot.lend(&self.lane.stream))
    }
}

/// From `chunk` to the region.
fn moves(chunk: &Chunk, walk: Walk<'_>) -> Vec<Move> {
    let (mut moves, mut packed) = (Vec::new(), chunk.slot.base());
    walk(chunk.len, &mut |at, len| {
        moves.extend((len != 0).then(|| Move::block(packed, at, len)));
        packed = packed.wrapping_add(len);
    });
    moves
}

/// The work of a program's stream that a transfer starts after.
pub(crate) struct After(Event);

impl After {
    pub fn new(stream: Stream) -> Result<Self> {
        stream.end().map(Self)
    }

    pub(super) fn is_over(&self) -> Result<bool> {
        self.0.has_passed()
    }
}
