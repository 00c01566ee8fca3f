//! The workloads, and one run of one.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::ValueEnum;
use osc_core::Group;

/// What is timed.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// 64 puts (4 above 8 KiB), then a flush
    PutRate,
    /// 64 overlapped gets (4 above 8 KiB), then a flush
    GetRate,
    /// 64 sums of f64 (4 above 8 KiB), then a flush
    AccRate,
    /// One put and a flush
    PutLat,
    /// One get and a flush
    GetLat,
    /// One fetch-and-add and a flush
    FaddLat,
    /// One compare-and-swap and a flush
    CasLat,
    /// Half a round trip of put_notify and wait_notify
    NotifyLat,
    /// One put and a flush, while the target computes
    BusyTarget,
    /// An exclusive lock, one put and the unlock
    LockPut,
    /// One put and a fence
    Fence,
    /// One put between post, start, complete and wait
    Pscw,
    /// A window of 1 MiB made, used once and freed
    WinCreate,
    /// Random xor updates from every rank; the size is a rank's table
    Gups,
    /// Inserts by compare-and-swap and look-ups by get; the size is a rank's table
    HashTable,
    /// Cell updates of a 2-D Jacobi stencil, by fence; the size is a tile's edge
    Halo,
    /// The same stencil, by put_notify
    HaloNotify,
    /// Random increments by index lists on a distributed array; the size is a rank's table
    Histogram,
    /// Random reads, likewise
    IndexGather,
    /// Edges of a breadth-first search by a mailbox; the size is a rank's vertices
    Bfs,
    /// k-mers counted by a mailbox; the size is a rank's bases
    Kmer,
    /// Multiply-adds of a matrix product by tiles of arrays; the size is the edge
    Matmul,
    /// One sum of f64 over all ranks
    AllReduce,
    /// One all-to-all; the size is a block
    AllToAll,
    /// One broadcast, from each rank in turn
    Broadcast,
    /// An agent's write of up to 10,000 scattered pieces or 64 MiB, for each piece
    Pieces,
}

/// The sizes that a workload takes.
pub struct Sizes {
    pub range: RangeInclusive<usize>,
    pub multiple_of: usize,
    /// The one to use when none is asked for, unless the workload sweeps.
    pub default: Option<usize>,
}

impl Workload {
    pub fn sizes(self, threads: usize) -> Sizes {
        let (range, multiple_of, default) = match self {
            Self::FaddLat | Self::CasLat | Self::WinCreate => (8..=8, 8, Some(8)),
            Self::AccRate | Self::AllReduce => (8..=1 << 30, 8, None),
            Self::Gups | Self::Histogram | Self::IndexGather => (8..=16 << 30, 8, Some(8 << 20)),
            Self::HashTable => (32 * threads..=16 << 30, 16, Some(64 << 10)),
            Self::Halo | Self::HaloNotify => (8..=32 << 10, 8, Some(1 << 10)),
            Self::Bfs => (1..=16 << 20, 1, Some(64 << 10)),
            Self::Kmer => (1..=64 << 20, 1, Some(256 << 10)),
            Self::Matmul => (1..=16 << 10, 1, Some(256)),
            Self::Pieces => (1..=256 << 20, 1, None),
            _ => (1..=1 << 30, 1, None),
        };
        Sizes { range, multiple_of, default }
    }

    /// Whether every rank works, however many there are, rather than rank 0 on rank 1.
    pub fn is_program(self) -> bool {
        matches!(self, Self::Gups | Self::HashTable | Self::Halo | Self::HaloNotify)
            || !(self.takes_flavor() || self == Self::Pieces)
    }

    fn is_collective(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllToAll | Self::Broadcast)
    }

    /// Whether it makes a plain window, which can be of the program's own memory.
    pub fn takes_flavor(self) -> bool {
        !(self.is_collective()
            || matches!(
                self,
                Self::Histogram
                    | Self::IndexGather
                    | Self::Bfs
                    | Self::Kmer
                    | Self::Matmul
                    | Self::Pieces
            ))
    }

    /// Whether operations overlap, so that no single one has a latency.
    pub fn is_rate(self) -> bool {
        matches!(self, Self::PutRate | Self::GetRate | Self::AccRate | Self::Pieces)
            || (self.is_program() && !self.is_collective())
    }

    /// Whether an operation moves the case's size, so that there is a bandwidth.
    pub fn moves_size(self) -> bool {
        self.is_collective() || (!self.is_program() && self != Self::WinCreate)
    }

    /// Whether it can run on a GPU's memory: it is operations and flushes, and nothing else.
    pub fn takes_gpu(self) -> bool {
        (self.takes_threads() && !self.is_program())
            || matches!(self, Self::BusyTarget | Self::Pieces)
    }

    pub fn takes_threads(self) -> bool {
        let is_serial = matches!(self, Self::Bfs | Self::Kmer | Self::Matmul | Self::Pieces);
        (self.is_rate() && !is_serial)
            || matches!(self, Self::PutLat | Self::GetLat | Self::FaddLat | Self::CasLat)
    }
}

/// Whose memory a window is.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Flavor {
    /// The library's
    Allocate,
    /// The program's own
    Create,
}

/// Where a window and its buffers are.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// The processor's memory
    Host,
    /// An NVIDIA GPU's: the ranks of a node take its GPUs in turn
    Cuda,
    /// An AMD GPU's, likewise
    Rocm,
}

impl Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One run of a workload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Case {
    pub workload: Workload,
    pub size: usize,
    pub threads: usize,
    pub flavor: Flavor,
    pub memory: Memory,
    pub duration: Duration,
}

/// The peer whose transport and path a result names: for rank 0, the target.
pub fn next_rank(group: &Group) -> usize {
    (group.rank() + 1) % group.size()
}
