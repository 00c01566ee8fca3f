//! PMI-1: lines of text over an inherited socket, one reply to each request.
//!
//! MPICH's `mpiexec`, `srun --mpi=pmi2` and the [`Spawner`](crate::Spawner) serve it.

mod channel;
mod client;
pub(crate) mod line;
mod mapping;
mod server;

pub(super) use channel::Channel;
pub(super) use client::Client;
pub(super) use server::Server;

/// The name of the spawner's key-value store, by which its ranks recognise it.
const LOCAL_STORE: &str = "osc-local";

/// The field by which the spawner names the rank that a barrier waits for in vain.
const GONE: &str = "gone";
