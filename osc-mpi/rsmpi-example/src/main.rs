//! An rsmpi program that makes a `World` from one of its communicators, and uses both.
//!
//! ```text
//! cargo build && mpirun -n 4 target/debug/rsmpi-example
//! ```

use anyhow::{Context, Result, ensure};
use mpi::Count;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use osc_core::{Bootstrap, Error, Op, World};

/// A communicator of the library's own, so that its messages cannot meet the program's.
struct OverMpi(SimpleCommunicator);

// SAFETY: a bootstrap is used only by the thread that initialises or finalizes the `World`, which
// here is the one that initialised MPI.
unsafe impl Send for OverMpi {}

impl Bootstrap for OverMpi {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    fn all_gather(&mut self, mine: &[u8]) -> osc_core::Result<Vec<Vec<u8>>> {
        let mut lens: Vec<Count> = vec![0; self.size()];
        self.0.all_gather_into(&(mine.len() as Count), &mut lens[..]);
        let starts = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
        let starts: Vec<Count> = starts.collect();
        let mut all = vec![0; lens.iter().sum::<Count>() as usize];
        if !all.is_empty() {
            let mut parts = PartitionMut::new(&mut all[..], &lens[..], &starts[..]);
            self.0.all_gather_varcount_into(mine, &mut parts);
        }
        let part = |(&start, &len)| all[start as usize..][..len as usize].to_vec();
        Ok(starts.iter().zip(&lens).map(part).collect())
    }

    fn name(&self) -> &str {
        "rsmpi"
    }
}

fn main() -> Result<()> {
    let universe = mpi::initialize().context("MPI has been initialised before")?;
    let comm = universe.world();
    let world = World::builder().bootstrap(OverMpi(comm.duplicate())).init()?;

    // Every rank draws a ticket from rank 0, one-sidedly, and MPI adds them up.
    let window = world.allocate::<u64>(1)?;
    let epoch = window.lock_all()?;
    let ticket = epoch.fetch_op(Op::Sum, 1, 0, 0)?;
    epoch.unlock()?;
    let (mut sum, ranks) = (0, world.size() as u64);
    comm.all_reduce_into(&ticket, &mut sum, SystemOperation::sum());
    ensure!(sum == ranks * (ranks - 1) / 2, "a ticket was drawn twice");
    println!("rank {} drew ticket {ticket}", world.rank());

    // All of osc goes before MPI ends, which it does when `universe` is dropped.
    window.free().map_err(Error::from)?;
    Ok(world.finalize().map_err(Error::from)?)
}
