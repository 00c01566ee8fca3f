//! Clean-up callbacks, starting again, and leaving without finalize.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, mem, process, thread};

use osc_core::{Error, ErrorKind, Op, World};
use osc_tests::{Job, Launcher, Outcome, Transport};

use crate::process::{descriptors, heap, mappings, meet};
use crate::verdicts::{assert_blames, assert_quiet_success, assert_survived, error_of, mortal_job};

#[test]
fn callbacks_run_newest_first_while_windows_still_work() {
    let body = || {
        let world = World::init()?;
        let window = Arc::new(world.allocate::<u64>(1)?);
        let (right, order) = ((world.rank() + 1) % 3, Arc::new(Mutex::new(Vec::new())));
        for number in 0..3 {
            let (window, order) = (window.clone(), order.clone());
            world.on_finalize(move || {
                let ticket = window.lock_all().unwrap().fetch_op(Op::Sum, 1, right, 0).unwrap();
                order.lock().unwrap().push((number, ticket));
            });
        }
        world.finalize().map_err(Error::from)?;
        assert_eq!(*order.lock().unwrap(), [(2, 0), (1, 1), (0, 2)]);
        assert_eq!(window.local().load(0)?, 3);
        assert_eq!(error_of(window.lock_all()).kind(), ErrorKind::Finalized);
        Ok(())
    };
    Job::new(3).transports([Transport::Mixed]).launch(body, assert_quiet_success);
}

#[test]
fn a_dropped_world_does_not_wait_in_a_callback_that_is_collective() {
    let body = || {
        let world = World::init()?;
        let (kept, other) = (world.allocate::<u8>(1)?, world.allocate::<u8>(1)?);
        let (freed, outcome) = mpsc::channel();
        world.on_finalize(move || freed.send(kept.free().is_ok()).unwrap());
        if world.rank() == 0 {
            assert_blames(&error_of(other.wait_notify(0, 1, None)), 1, "left without finalizing");
        }
        drop(world);
        assert_eq!(outcome.try_recv(), Ok(false));
        Ok(())
    };
    mortal_job(2).launch(body, |outcome| {
        assert_survived(outcome, 1);
        assert!(outcome.ranks[1].finished);
    });
}

#[test]
fn a_hundred_worlds_that_are_used_leave_no_descriptor_mapping_thread_or_heap() {
    let cycle = || {
        let world = World::init()?;
        let (window, other) = (world.allocate::<u64>(1)?, 1 - world.rank());
        let epoch = window.lock_all()?;
        let add = || epoch.fetch_op(Op::Sum, 1, other, 0);
        assert_eq!((add()?, thread::scope(|threads| threads.spawn(add).join().unwrap())?), (0, 1));
        epoch.unlock()?;
        anyhow::Ok(world.finalize().map_err(Error::from)?)
    };
    // A thread that has been joined can stay listed for a moment.
    let held = || {
        [descriptors().len(), mappings().len(), fs::read_dir("/proc/self/task").unwrap().count()]
    };
    let body = || {
        (0..10).try_for_each(|_| cycle())?;
        let (before, heap_before) = (held(), heap());
        // The emulated machine takes seconds for each.
        let more = if osc_tests::verbs().is_some() { 25 } else { 90 };
        (0..more).try_for_each(|_| cycle())?;
        let after = held();
        assert!(before.iter().zip(after).all(|(b, a)| a < b + 20), "{before:?} became {after:?}");
        // PMIx keeps 4 KB of each start-up. A context of UCX's takes 20 KB.
        let growth = heap().saturating_sub(heap_before);
        assert!(growth < more * 12_000, "the heap grew by {growth} bytes");
        Ok(())
    };
    Job::new(2).transports([Transport::Shm, Transport::Tcp]).launch(body, assert_quiet_success);
}

/// Leaves threads at work in the library for good.
fn start_traffic(world: &World) -> anyhow::Result<()> {
    let epoch = Arc::new(world.create(vec![0u8; 1 << 20])?.into_lock_all()?);
    let (report, reached_all) = mpsc::channel();
    for len in [8, 1 << 20] {
        let (epoch, size, report) = (epoch.clone(), world.size(), report.clone());
        thread::spawn(move || {
            let data = vec![1; len];
            let round =
                || (0..size).try_for_each(|to| epoch.put(&data, to, 0).and(epoch.flush(to)));
            report.send(round()).unwrap();
            while round().is_ok() {}
        });
    }
    Ok(reached_all.iter().take(2).collect::<Result<(), Error>>()?)
}

#[test]
fn exit_while_threads_communicate_fails_the_job_and_crashes_no_rank() {
    let body = || {
        let world = World::init()?;
        start_traffic(&world)?;
        meet("busy", 3);
        process::exit(0)
    };
    mortal_job(3).transports(Transport::ALL).launch(body, |outcome| {
        assert!(outcome.ranks.iter().all(|rank| rank.status.unwrap().code().is_some()));
        assert!(!outcome.status.success());
    });
}

#[test]
fn a_process_alone_keeps_its_exit_status_if_it_never_finalizes() {
    let body = || {
        let world = World::init()?;
        start_traffic(&world)?;
        mem::forget(world);
        Ok(())
    };
    let job = Job::new(1).launcher(Launcher::None).paths([osc_core::Path::Batched]);
    job.launch(body, assert_quiet_success);
}

#[test]
fn every_launcher_fails_a_job_whose_ranks_all_exit_with_a_live_world() {
    use Launcher::{Mpich, Mpich5, OpenMpi, OpenMpi5};
    let body = || {
        let _world = World::init()?;
        process::exit(0)
    };
    for launcher in [OpenMpi, OpenMpi5, Mpich, Mpich5].into_iter().filter(|it| it.is_installed()) {
        let check = |outcome: &Outcome| assert!(!outcome.status.success());
        Job::new(2).launcher(launcher).launch(body, check);
    }
}

#[test]
fn a_forked_child_that_exits_does_not_end_its_parents_job() {
    Job::new(2).transports([Transport::Shm, Transport::Tcp]).run(|world| {
        // SAFETY: the child only exits, which runs the hooks that this is a test of.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::exit(0);
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
        // Longer than it takes to notice a death.
        thread::sleep(Duration::from_millis(250));
        Ok(world.barrier()?)
    });
}
