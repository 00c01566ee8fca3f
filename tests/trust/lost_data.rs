//! Operations on a target that dies: none passes for complete, and none crashes its origin.

use std::thread;
use std::time::Duration;

use osc_core::{Path, Request, Result, World};
use osc_tests::Config;

use crate::process::{Process, meet};
use crate::verdicts::{
    assert_blames, assert_survived, error_of, mortal_job, near_and_far, paths_that_need_the_target,
    scattered_job,
};

/// Far more than the buffers of a socket hold.
const BULK: usize = 32 << 20;

#[test]
fn a_flush_fails_if_its_target_died_before_the_put() {
    let body = || {
        let world = World::init()?;
        // Unlike allocated memory, this is gone with its process.
        let window = world.create(vec![0u8; 1])?;
        let (target, epoch) = (Process::of_rank(&world, 1)?, window.lock_all()?);
        epoch.put(&[1], 1, 0)?;
        epoch.flush(1)?;
        meet("ready", 2);
        if world.rank() == 1 {
            world.barrier()?;
        }
        target.kill();
        assert_blames(&error_of(epoch.put(&[2], 1, 0).and_then(|()| epoch.flush(1))), 1, "died");
        Ok(())
    };
    for job in near_and_far(2) {
        job.paths([None, Some(Path::Native)]).launch(body, |outcome| assert_survived(outcome, 1));
    }
}

#[test]
fn a_flush_fails_if_its_target_dies_with_the_put_unread() {
    let body = || {
        let world = World::init()?;
        let window = world.allocate::<u8>(1)?;
        let (target, epoch) = (Process::of_rank(&world, 1)?, window.lock_all()?);
        epoch.put(&[1], 1, 0)?;
        epoch.flush(1)?;
        meet("ready", 2);
        if world.rank() == 1 {
            world.barrier()?;
        }
        target.stop();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            target.kill();
        });
        assert_blames(&error_of(epoch.put(&[2], 1, 0).and_then(|()| epoch.flush(1))), 1, "died");
        Ok(())
    };
    let check = |outcome: &_| assert_survived(outcome, 1);
    mortal_job(2).paths([Path::Batched]).launch(body, check);
    scattered_job(2).paths(paths_that_need_the_target()).launch(body, check);
}

#[test]
fn a_thread_whose_first_connection_finds_its_target_dead_or_dying_gets_the_error() {
    for delay in [None, Some(Duration::from_millis(100))] {
        let body = || {
            let world = World::init()?;
            let window = world.allocate::<u8>(100_000)?;
            let (target, epoch) = (Process::of_rank(&world, 1)?, window.lock_all()?);
            meet("ready", 2);
            if world.rank() == 1 {
                world.barrier()?;
            }
            let put = || {
                // This gives the thread its worker, which takes longer than a death stays unknown.
                epoch.put(&[1], 0, 0)?;
                target.stop();
                let killer = thread::spawn(move || {
                    delay.inspect(|&delay| thread::sleep(delay));
                    target.kill();
                });
                delay.is_none().then(|| killer.join());
                epoch.put(&[1; 100_000], 1, 0).and_then(|()| epoch.flush(1))
            };
            let put = thread::scope(|threads| threads.spawn(put).join().unwrap());
            assert_blames(&error_of(put), 1, "died");
            Ok(())
        };
        for job in near_and_far(2) {
            job.paths([Path::Batched]).launch(body, |outcome| assert_survived(outcome, 1));
        }
    }
}

/// Rank 0 has bulk puts and gets in flight to rank 1, which has stopped, when `victim` is killed.
fn transfers_in_flight_end_with_the_job(victim: usize) {
    let body = || {
        let world = World::init()?;
        let window = world.create(vec![0u8; 2 * BULK])?;
        let processes = [Process::of_rank(&world, 1)?, Process::of_rank(&world, victim)?];
        let epoch = window.lock_all()?;
        epoch.get(&mut [0], 1, 0)?;
        // Each may have only so many batches in flight. Together they overfill the target's queue.
        let more = (0..20).map(|_| Ok(world.dynamic::<u8>()?.into_lock_all()?));
        let more = more.collect::<Result<Vec<_>>>()?;
        meet("ready", 3);
        if world.rank() != 0 {
            // On verbs, news for a stopped rank ends with its sender, which that rank then finds gone.
            let error = error_of(world.barrier());
            let missed_news = osc_tests::verbs().is_some() && world.rank() == 1;
            let found_gone = error.failed_rank().filter(|&rank| missed_news && rank == 0);
            assert_blames(&error, found_gone.unwrap_or(victim), "died");
            return Ok(());
        }
        processes[0].stop();
        let killer = thread::spawn(move || {
            thread::sleep(Duration::from_millis(200));
            processes[1].kill();
        });
        let _ = more.iter().try_for_each(|epoch| (0..30).try_for_each(|_| epoch.notify(1, 0)));
        let transfer = || -> Result<()> {
            let get = epoch.request_get(vec![0; BULK], 1, BULK)?;
            let small = (0..500).map(|at| epoch.request_put(vec![1; 100], 1, 100 * at));
            let mut requests = small.collect::<Result<Vec<_>, _>>()?;
            requests.extend([get, epoch.request_put(vec![1; BULK], 1, 0)?]);
            Request::wait_all(requests)?;
            epoch.flush(1)
        };
        // Where the kernel copies, a target that has only stopped holds nothing up.
        let error = std::iter::repeat_with(transfer).find_map(Result::err).unwrap();
        killer.join().unwrap();
        if victim != 1 {
            // UCX aborts a target that answers an emulated get after its origin has gone.
            match Config::current().path {
                Some(Path::Native) => processes[0].kill(),
                _ => processes[0].resume(),
            }
        }
        assert_blames(&error, victim, "died");
        Ok(())
    };
    for job in near_and_far(3) {
        job.paths([Path::Batched, Path::Native]).launch(body, |outcome| {
            let ended = |rank: usize| outcome.ranks[rank].status.unwrap().success();
            assert!(ended(0) && (victim == 2 || ended(2)));
            assert!(victim == 1 || outcome.config.path == Some(Path::Native) || ended(1));
        });
    }
}

#[test]
fn transfers_in_flight_to_a_rank_that_dies_end_in_its_error() {
    transfers_in_flight_end_with_the_job(1);
}

#[test]
fn transfers_in_flight_between_survivors_end_in_the_error_too() {
    transfers_in_flight_end_with_the_job(2);
}
