//! The choice of the code that runs a workload.

use anyhow::Result;
use osc_core::{Op, World};

use crate::case::{Case, Workload};
use crate::memory::Arena;
use crate::outcome::Outcome;
use crate::{micro, programs};

/// Runs a case, collectively. The outcome is verified only if it is on every rank.
pub fn run_case(case: &Case, world: &World) -> Result<Outcome> {
    let run = match case.workload {
        #[cfg(feature = "device")]
        _ if case.memory != crate::case::Memory::Host => micro::device::run,
        Workload::PutRate | Workload::PutLat | Workload::BusyTarget => micro::transfer::put,
        Workload::GetRate | Workload::GetLat => micro::transfer::get,
        Workload::AccRate => micro::atomic::accumulate::<Arena<_>>,
        Workload::FaddLat | Workload::CasLat => micro::atomic::count::<Arena<_>>,
        Workload::NotifyLat => micro::sync::notify,
        Workload::LockPut => micro::sync::lock_put,
        Workload::Fence => micro::sync::fence,
        Workload::Pscw => micro::sync::pscw,
        Workload::WinCreate => micro::sync::win_create,
        Workload::Gups => programs::gups::run,
        Workload::HashTable => programs::hash_table::run,
        Workload::Halo | Workload::HaloNotify => programs::halo::run,
        Workload::Histogram => programs::lists::histogram,
        Workload::IndexGather => programs::lists::index_gather,
        Workload::Bfs => programs::bfs::run,
        Workload::Kmer => programs::kmer::run,
        Workload::Matmul => programs::matmul::run,
        Workload::AllReduce => programs::collectives::all_reduce,
        Workload::AllToAll => programs::collectives::all_to_all,
        Workload::Broadcast => programs::collectives::broadcast,
        Workload::Pieces => micro::pieces::run,
    };
    let outcome = run(world, case)?;
    let mut verified = [u8::from(outcome.verified)];
    world.all_reduce(Op::Min, &mut verified)?;
    Ok(Outcome { verified: verified == [1], ..outcome })
}
