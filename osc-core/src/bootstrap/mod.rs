//! How the ranks of a job find each other before UCX can carry messages.

mod connection;
mod environment;
pub(crate) mod pmi1;
mod pmix;
mod spawner;
mod store;

pub(crate) use connection::{abandon, has_lost_launcher};
pub use environment::is_launched;
pub(crate) use pmix::claim_rank;
pub use spawner::{JobStatus, Spawner};

use crate::Result;

/// A way for the ranks of a job to exchange a few bytes without this library.
///
/// Implement it to start from an MPI communicator or any other means that the program has. It is
/// called only by the thread that initialises or finalizes the [`World`](crate::World).
pub trait Bootstrap: Send {
    /// This process's rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives `mine` to every rank and returns what each gave, in rank order. The lengths may
    /// differ and may be zero. It returns on no rank before all have called it.
    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// What to call this launcher in reports.
    fn name(&self) -> &str {
        "custom"
    }
}

impl<B: Bootstrap + ?Sized> Bootstrap for Box<B> {
    fn rank(&self) -> usize {
        (**self).rank()
    }

    fn size(&self) -> usize {
        (**self).size()
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        (**self).all_gather(mine)
    }

    fn name(&self) -> &str {
        (**self).name()
    }
}

/// A job of one rank.
struct Alone;

impl Bootstrap for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }

    fn name(&self) -> &str {
        "none"
    }
}

/// Connects to the launcher that started this process, if one did.
pub(crate) fn detect() -> Result<Box<dyn Bootstrap>> {
    Ok(match connection::Launched::connect()? {
        Some(launched) => Box::new(launched),
        None => Box::new(Alone),
    })
}
