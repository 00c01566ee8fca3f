//! All-reduce, reduce and scan.
//!
//! | | short | long |
//! |---|---|---|
//! | all-reduce | all ranks reduce all buffers, or else a tree and a broadcast | a reduce-scatter and an all-gather, round a ring |
//! | reduce | a binomial tree | a pipeline along the ranks |
//! | scan | recursive doubling | the same pipeline |

use super::Turn;
use super::broadcast::{Ring, broadcast, is_short};
use super::dissemination::Payload;
use super::stream::{EAGER, Step};
use crate::Result;
use crate::memory::reduction::Kernel;

/// The bytes in one step of a pipeline. It is more than a stream sends unasked, so no rank runs ahead.
const SEGMENT: usize = 2 * EAGER;

/// Each element is reduced at one rank, or in one order, so that all get the very same bits.
pub(crate) fn all_reduce(
    turn: &mut Turn<'_>,
    kernel: &'static Kernel,
    bytes: &mut [u8],
) -> Result<()> {
    let (rank, size, len) = (turn.team.rank, turn.team.size(), bytes.len());
    if len <= turn.team.short() / (size - 1).max(1) {
        let mut payload = Everyone { own: bytes, others: Vec::new(), message: Vec::new(), size };
        turn.carry(&mut payload)?;
        reduce_in_order(kernel, rank, payload.others, bytes);
        return Ok(());
    }
    if is_short(turn, len) {
        let mut partial = reduce_by_tree(turn, kernel, size - 1, bytes)?;
        broadcast(turn, size - 1, &mut partial)?;
        bytes.copy_from_slice(&partial);
        return Ok(());
    }
    let (streams, ring) =
        (turn.open_streams(&mut ())?, Ring { first: 0, count: size, granule: kernel.size() });
    ring.circulate(&streams, (rank, rank), bytes, |number| Step::new(number).reducing(kernel))?;
    ring.circulate(&streams, (rank, (rank + 1) % size), bytes, |number| Step::new(size + number))
}

/// Leaves the result in `root`'s bytes, and the others' as they are.
pub(crate) fn reduce(
    turn: &mut Turn<'_>,
    kernel: &'static Kernel,
    root: usize,
    bytes: &mut [u8],
) -> Result<()> {
    let rank = turn.team.rank;
    if is_short(turn, bytes.len()) {
        let partial = reduce_by_tree(turn, kernel, root, bytes)?;
        if rank == root {
            bytes.copy_from_slice(&partial);
        }
        return Ok(());
    }
    let (to, from) = (turn.team.after(1), turn.team.before(1));
    if rank == root || from == root {
        let (from, to) = ((from != root).then_some(from), (rank != root).then_some(to));
        return pipeline(turn, kernel, from, bytes, to);
    }
    let streams = turn.open_streams(&mut ())?;
    let (mut done, mut current) = (Vec::new(), Vec::new());
    for (number, segment) in bytes.chunks(SEGMENT).chain([&[][..]]).enumerate() {
        segment.clone_into(&mut current);
        let step = Step::staggered(number).send(to, &done).receive(from, &mut current);
        streams.exchange(step.reducing(kernel))?;
        std::mem::swap(&mut done, &mut current);
    }
    Ok(())
}

/// Makes each rank's bytes the reduction of its own and those of all ranks before it.
pub(crate) fn scan(turn: &mut Turn<'_>, kernel: &'static Kernel, bytes: &mut [u8]) -> Result<()> {
    let (rank, size) = (turn.team.rank, turn.team.size());
    if !is_short(turn, bytes.len()) {
        let to = Some(rank + 1).filter(|&to| to < size);
        return pipeline(turn, kernel, rank.checked_sub(1), bytes, to);
    }
    // With each round, the partial result covers twice as many of the ranks up to this one.
    let sends = |distance| rank + distance < size;
    let mut partial = Partial { bytes: bytes.to_vec(), kernel, sends };
    turn.carry(&mut partial)?;
    bytes.copy_from_slice(&partial.bytes);
    Ok(())
}

/// Reduces what comes `from` one rank into `bytes`, and sends the result `to` another.
fn pipeline(
    turn: &mut Turn<'_>,
    kernel: &'static Kernel,
    from: Option<usize>,
    bytes: &mut [u8],
    to: Option<usize>,
) -> Result<()> {
    let (streams, mut done) = (turn.open_streams(&mut ())?, &[][..]);
    for (number, segment) in bytes.chunks_mut(SEGMENT).chain([&mut [][..]]).enumerate() {
        let mut step = Step::staggered(number).reducing(kernel);
        if let Some(to) = to {
            step = step.send(to, done);
        }
        if let Some(from) = from {
            step = step.receive(from, segment);
        }
        streams.exchange(step)?;
        done = segment;
    }
    Ok(())
}

/// Reduces up a binomial tree, and returns the result at `root`.
fn reduce_by_tree(
    turn: &mut Turn<'_>,
    kernel: &Kernel,
    root: usize,
    bytes: &[u8],
) -> Result<Vec<u8>> {
    let size = turn.team.size();
    let before_root = (root + size - turn.team.rank) % size;
    let sends = |distance| before_root % (2 * distance) == distance;
    let mut partial = Partial { bytes: bytes.to_vec(), kernel, sends };
    turn.carry(&mut partial).map(|()| partial.bytes)
}

/// `others` are the buffers of the ranks before `rank`, nearest first and round the team.
fn reduce_in_order(kernel: &Kernel, rank: usize, mut others: Vec<u8>, own: &mut [u8]) {
    let len = own.len();
    if len == 0 || others.len() < rank * len {
        return;
    }
    let (earlier, later) = others.split_at_mut(rank * len);
    let mut earlier = earlier.chunks_mut(len).rev();
    if let Some(first) = earlier.next() {
        earlier.for_each(|next| kernel.combine(first, next));
        kernel.combine(first, own);
        own.copy_from_slice(first);
    }
    later.chunks(len).rev().for_each(|next| kernel.combine(own, next));
}

/// Every rank's buffer goes to every other.
struct Everyone<'a> {
    own: &'a [u8],
    /// Those of the ranks before this one, nearest first.
    others: Vec<u8>,
    message: Vec<u8>,
    size: usize,
}

impl Payload for Everyone<'_> {
    fn outgoing(&mut self, distance: usize) -> &[u8] {
        let further = (distance.min(self.size - distance) - 1) * self.own.len();
        if further == 0 {
            return self.own;
        }
        self.message = [self.own, self.others.get(..further).unwrap_or_default()].concat();
        &self.message
    }

    fn incoming(&mut self, distance: usize, bytes: Vec<u8>) {
        if distance == 1 { self.others = bytes } else { self.others.extend(bytes) }
    }
}

/// The reduction of a run of ranks that ends with this one.
struct Partial<'a, S> {
    bytes: Vec<u8>,
    kernel: &'a Kernel,
    /// Whether it goes to the rank at a distance.
    sends: S,
}

impl<S: Fn(usize) -> bool> Payload for Partial<'_, S> {
    fn outgoing(&mut self, distance: usize) -> &[u8] {
        if (self.sends)(distance) { &self.bytes } else { &[] }
    }

    /// Makes it cover the ranks of `earlier` too, unless that is empty.
    fn incoming(&mut self, _: usize, mut earlier: Vec<u8>) {
        if earlier.len() == self.bytes.len() {
            self.kernel.combine(&mut earlier, &self.bytes);
            self.bytes = earlier;
        }
    }
}
