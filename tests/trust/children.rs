//! A rank's child processes neither act for it nor keep its connections open.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, panic, thread};

use anyhow::Result;
use osc_core::{Error, ErrorKind, LockKind, Op, World};
use osc_tests::{Launcher, Transport, on_threads, rank};

use crate::process::{Process, meet, until};
use crate::verdicts::{
    assert_blames, assert_quiet_success, assert_says, assert_survived, error_of, mortal_job,
    scattered_job, soon,
};

/// Runs `work` in a forked child, which then exits with 0, or with 1 if it panicked.
fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the C library's allocator works in a child, which leaves without unwinding.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(panic::catch_unwind(panic::AssertUnwindSafe(work)).is_err().into()),
            child => child,
        }
    }
}

fn assert_succeeds(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: the pointer is to an integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0, "the child failed");
}

/// Has a child drop its copy of `object`, and returns the parent's.
fn dropped_by_child<T>(object: T) -> T {
    let mut object = Some(object);
    assert_succeeds(fork(|| drop(object.take())));
    object.unwrap()
}

#[test]
fn a_forked_childs_drops_do_nothing() {
    let body = || {
        let world = dropped_by_child(World::init()?);
        let group = dropped_by_child(world.duplicate()?);
        let window = dropped_by_child(group.allocate::<u64>(1)?);
        let is_kept_out = || -> Result<()> {
            group.barrier()?;
            assert!(rank() == 0 || window.try_lock(1, LockKind::Exclusive)?.is_none());
            Ok(group.barrier()?)
        };

        let lock = (rank() == 0).then(|| window.try_lock(1, LockKind::Exclusive)).transpose()?;
        let lock = dropped_by_child(lock);
        is_kept_out()?;
        drop(lock);
        group.barrier()?;
        let all = dropped_by_child((rank() == 0).then(|| window.lock_all()).transpose()?);
        is_kept_out()?;
        if let Some(all) = all {
            let request = dropped_by_child(all.request_fetch_op(Op::Sum, 1, 1, 0)?);
            assert_eq!(request.wait().map_err(Error::from)?, [0]);
        }
        group.barrier()?;

        let mut exposure = dropped_by_child(window.post(&[1 - rank()])?);
        let access = dropped_by_child(window.start(&[1 - rank()])?);
        group.barrier()?;
        assert!(!exposure.test()?, "a child has completed its parent's epoch");
        group.barrier()?;
        access.complete()?;
        exposure.wait()?;
        dropped_by_child(window.fence()?).end()?;
        assert_eq!(window.local().load(0)?, rank() as u64);
        Ok(world.finalize().map_err(Error::from)?)
    };
    let job = mortal_job(2).transports([Transport::Shm, Transport::Tcp]);
    job.launch(body, assert_quiet_success);
}

#[test]
fn a_forked_childs_calls_are_refused() {
    mortal_job(2).transports([Transport::Shm, Transport::Tcp]).run(|world| {
        let window = world.create(vec![0u8])?;
        let epoch = window.lock_all()?;
        (0..2).try_for_each(|rank| epoch.put(&[0], rank, 0))?;
        assert_succeeds(fork(|| {
            let puts = [0, 1].map(|rank| epoch.put(&[1], rank, 0));
            let others = [epoch.flush_all(), world.barrier(), world.pick(&[0, 1]).map(drop)];
            for result in puts.into_iter().chain(others) {
                assert_says(&error_of(result), ErrorKind::Finalized, "was forked from rank");
            }
        }));
        Ok(world.barrier()?)
    });
}

#[test]
fn a_child_that_returns_from_a_scope_does_not_send_its_parents_batch() {
    mortal_job(2).transports([Transport::Shm, Transport::Tcp]).run(|world| {
        let window = world.create(vec![0u64])?;
        let (epoch, mut before, mut child) = (window.lock_all()?, [9], -1);
        let ended = epoch.scope(|scope| {
            scope.get_accumulate(Op::Sum, &[1], &mut before, 1 - rank(), 0)?;
            // SAFETY: as in `fork`.
            child = unsafe { libc::fork() };
            Result::<_, Error>::Ok(())
        });
        if child == 0 {
            let is_refused = ended.is_err_and(|error| error.kind() == ErrorKind::Finalized);
            // SAFETY: it has no conditions.
            unsafe { libc::_exit((!is_refused).into()) }
        }
        assert_succeeds(child);
        ended?;
        epoch.unlock()?;
        world.barrier()?;
        assert_eq!((before, window.local().load(0)?), ([0], 1));
        Ok(())
    });
}

#[test]
fn a_child_that_outlives_a_rank_does_not_hide_its_death() {
    // It outlasts the time allowed, and then ends by itself.
    const LIFE: Duration = Duration::from_secs(8);
    let runs_a_program = || drop(Command::new("sleep").arg(LIFE.as_secs().to_string()).spawn());
    let only_forks = || _ = fork(|| thread::sleep(LIFE));
    for start_child in [runs_a_program as fn(), only_forks] {
        let body = || {
            let world = World::init()?;
            meet("started", 2);
            if rank() == 1 {
                start_child();
                Process::this().kill();
            }
            let start = Instant::now();
            assert_blames(&error_of(world.barrier()), 1, "died");
            assert!(start.elapsed() < soon(), "it took {:?}", start.elapsed());
            Ok(())
        };
        scattered_job(2).launch(body, |outcome| assert_survived(outcome, 1));
    }
}

#[test]
fn a_child_inherits_no_tcp_socket_of_any_worker() {
    let inherited = || {
        let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout;
        let (listing, table) = (
            String::from_utf8(listing).unwrap(),
            fs::read_to_string("/proc/self/net/tcp").unwrap(),
        );
        let inodes = table.lines().skip(1).map(|row| row.split_whitespace().nth(9).unwrap());
        inodes.filter(|inode| listing.contains(&format!("socket:[{inode}]"))).count()
    };
    scattered_job(3).run(|world| {
        let window = world.allocate::<u8>(1)?;
        let epoch = window.lock_all()?;
        on_threads(2, |_| Ok((0..3).try_for_each(|rank| epoch.get(&mut [0], rank, 0))?))?;
        world.barrier()?;
        // The progress thread gets to a new connection within a tenth of a second.
        until(|| inherited() == 0);
        Ok(world.barrier()?)
    });
}

#[test]
fn a_program_that_a_rank_starts_is_refused_the_ranks_place() {
    const NESTED: &str = "OSC_TEST_NESTED";
    if env::var_os(NESTED).is_some() {
        return assert_says(&error_of(World::init()), ErrorKind::Launcher, "a rank started this");
    }
    let launchers = [Launcher::OpenMpi, Launcher::OpenMpi5, Launcher::Mpich, Launcher::Spawner];
    for launcher in launchers.into_iter().filter(|launcher| launcher.is_installed()) {
        mortal_job(2).launcher(launcher).run(|world| {
            let mut nested = Command::new(env::current_exe()?);
            nested.args(env::args_os().skip(1)).env(NESTED, "1").stdin(Stdio::null());
            // SAFETY: `alarm` may be called in a child. It ends one that hangs.
            unsafe { nested.pre_exec(|| Ok(_ = libc::alarm(20))) };
            assert!(world.rank() != 0 || nested.status()?.success());
            Ok(world.barrier()?)
        });
    }
}
