//! The path follows what UCX has chosen, and a flush holds on every rail.

use std::env;
use std::sync::atomic::Ordering::Relaxed;

use osc_core::{Error, Path, World};
use osc_tests::{Job, Outcome};

use super::{has_rdma, job};
use crate::interposed::GETS;

/// Checks that a put takes `path`, over a transport whose name starts with `transport`.
fn assert_takes(job: Job, transport: &str, path: Path) {
    let body = || {
        let world = World::builder().stats(true).init()?;
        let (window, peer) = (world.allocate::<u8>(1)?, 1 - world.rank());
        let fence = window.fence()?;
        fence.put(&[1], peer, 0)?;
        fence.flush(peer)?;
        fence.end()?;
        assert_eq!(window.local().load(0)?, 1);
        assert!(world.transport(peer)?.starts_with(transport), "{:?}", world.transport(peer));
        assert_eq!(window.path(peer)?, path);
        assert_eq!(world.stats().unwrap().native, u64::from(path == Path::Native));
        Ok(world.finalize().map_err(Error::from)?)
    };
    job.launch(body, Outcome::assert_success);
}

#[test]
#[ignore = "ci/rdma runs it"]
fn puts_are_native_only_where_the_endpoint_has_rdma() {
    match has_rdma() {
        true => assert_takes(job(), "rc", Path::Native),
        false => assert_takes(job(), "ud", Path::Batched),
    }
}

/// UCX gives up `rc` in a job of more endpoints than its limit, which is lowered here.
#[test]
#[ignore = "ci/rdma runs it"]
fn threads_count_as_endpoints_and_a_job_too_large_for_rc_is_batched() {
    let job = job().env("UCX_TLS", "rc,ud,self").env("UCX_RC_MAX_NUM_EPS", "3");
    assert_takes(job.clone().env("OSC_MAX_WORKERS", "1"), "rc", Path::Native);
    assert_takes(job.env("OSC_MAX_WORKERS", "2"), "ud", Path::Batched);
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_flush_reads_back_only_if_a_signal_could_take_another_rail() {
    let both = env::var("OSC_TEST_RAILS").expect("ci/rdma lists the devices");
    let several = both.contains(',').then(|| (job().env("UCX_NET_DEVICES", &both), has_rdma()));
    for (job, reads_back) in [(job(), false)].into_iter().chain(several) {
        job.run(|world| {
            let (window, peer) = (world.allocate::<u8>(100)?, 1 - world.rank());
            let epoch = window.lock_all()?;
            (0..100).try_for_each(|at| epoch.put(&[1], peer, at))?;
            epoch.flush(peer)?;
            epoch.flush(peer)?;
            assert_eq!(GETS.load(Relaxed), usize::from(reads_back));
            world.barrier()?;
            osc_tests::same(&window.local().to_vec(), &[1; 100])
        });
    }
}
