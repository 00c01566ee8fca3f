//! A flush waits for what came before it, and not for what other threads go on issuing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use osc_core::{Epoch, Error, Result, World};
use osc_tests::{Job, Launcher, Transport};

use crate::process::{Process, until};
use crate::verdicts::paths_that_need_the_target;

/// Both targets are stopped, with a get on its way to one. Once `flush` waits for that, another
/// thread gets from the second, which stays stopped until the flush has returned.
fn outruns_a_later_get(flush: fn(&Epoch<u8>) -> Result<()>) {
    static HAS_WAITED: AtomicBool = AtomicBool::new(false);
    let body = || {
        let world = World::builder().wait_hook(|| HAS_WAITED.store(true, SeqCst)).init()?;
        let window = world.create(vec![world.rank() as u8])?;
        let ranks = [0, 1, 2].map(|rank| Process::of_rank(&world, rank).unwrap());
        if world.rank() == 0 {
            let epoch = window.lock_all()?;
            let get = |target| epoch.request_get(vec![0], target, 0).map_err(Error::from);
            for (early, late) in [(1, 2), (2, 1)] {
                for target in [early, late] {
                    get(target)?.wait().map_err(Error::from)?;
                    ranks[target].stop();
                }
                let mut early_get = get(early)?;
                HAS_WAITED.store(false, SeqCst);
                let mut late_get = thread::scope(|threads| {
                    let flusher = threads.spawn(|| flush(&epoch));
                    until(|| HAS_WAITED.load(SeqCst));
                    let late_get = get(late);
                    assert!(!flusher.is_finished());
                    ranks[early].resume();
                    flusher.join().unwrap().and(late_get)
                })?;
                assert_eq!((early_get.test()?, late_get.test()?), (true, false));
                ranks[late].resume();
                assert_eq!(early_get.wait().map_err(Error::from)?, [early as u8]);
                assert_eq!(late_get.wait().map_err(Error::from)?, [late as u8]);
            }
        }
        world.barrier()?;
        window.free()?;
        Ok(world.finalize().map_err(Error::from)?)
    };
    let job = Job::new(3).transports([Transport::Tcp]).paths(paths_that_need_the_target());
    job.launcher(Launcher::Spawner).launch(body, |outcome| outcome.assert_success());
}

#[test]
fn a_flush_does_not_wait_for_an_operation_issued_after_it_began() {
    outruns_a_later_get(|epoch| epoch.flush_all());
}

#[test]
fn a_local_flush_does_not_wait_for_an_operation_issued_after_it_began() {
    outruns_a_later_get(|epoch| epoch.flush_local_all());
}
