//! A death on verbs is an error within the time that docs/failures.md states, and crashes nobody.

use std::thread;
use std::time::{Duration, Instant};

use osc_core::{Result, World};
use osc_tests::rank;

use super::{has_rdma, job};
use crate::process::{Process, meet};
use crate::verdicts::{assert_survived, error_of};

const ON_RC: Duration = Duration::from_secs(15);
/// Datagrams have no connection to break, so only silence tells. That is `OSC_PEER_TIMEOUT`.
const ON_UD: Duration = Duration::from_secs(5);

fn survives(call: fn(&World, &osc_core::Epoch<'_, u8>) -> Result<()>) {
    let body = || {
        let world = World::init()?;
        let window = world.allocate::<u8>(1 << 20)?;
        let epoch = window.lock_all()?;
        meet("ready", 2);
        if rank() == 1 {
            thread::sleep(Duration::from_millis(300));
            Process::this().kill();
        }
        let start = Instant::now();
        let error = error_of(call(&world, &epoch));
        let most = if has_rdma() { ON_RC } else { 2 * ON_UD };
        assert_eq!(error.failed_rank(), Some(1), "{error}");
        assert!(start.elapsed() < most, "it took {:?}", start.elapsed());
        Ok(())
    };
    let timeout = if has_rdma() { 60 } else { ON_UD.as_secs() };
    let job = job().env("OSC_PEER_TIMEOUT", timeout.to_string()).grace(2 * ON_RC);
    job.launch(body, |outcome| assert_survived(outcome, 1));
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_rank_killed_during_a_barrier_is_named() {
    survives(|world, _| world.barrier());
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_rank_killed_amid_puts_and_gets_is_named() {
    survives(|_, epoch| {
        let mut buffer = vec![0; 1 << 20];
        loop {
            epoch.put(&buffer, 1, 0)?;
            epoch.get(&mut buffer, 1, 0)?;
            epoch.fetch_op(osc_core::Op::Sum, 1, 1, 0)?;
        }
    });
}
