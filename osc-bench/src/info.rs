//! What the job runs on, as rank 0 sees it.

use anyhow::Result;
use osc_core::World;

use crate::report::{Record, Report};

/// Prints a line for each peer, with the path that each flavour of window takes to it.
pub fn run(world: &World, report: &mut Report) -> Result<()> {
    let (ucx, transports) = (osc_core::ucx_version(), world.transports().join(" "));
    if report.is_table() {
        report.say(&format!("osc-bench   {}", env!("CARGO_PKG_VERSION")))?;
        report.say(&format!("UCX         {ucx}"))?;
        report.say(&format!("launcher    {}", world.launcher()))?;
        report.say(&format!("transports  {transports}\n"))?;
    }
    let allocated = world.allocate::<u64>(1)?;
    let created = world.create(vec![0_u64])?;
    for peer in 0..world.size() {
        let record = Record::default()
            .field("ucx", ucx.as_str())
            .field("launcher", world.launcher())
            .field("transports", transports.as_str())
            .count("peer", peer)
            .text("transport", 0, world.transport(peer)?)
            .text("allocate_path", 0, allocated.path(peer)?)
            .text("create_path", 0, created.path(peer)?);
        report.print(&record)?;
    }
    allocated.free()?;
    created.free()?;
    Ok(())
}
