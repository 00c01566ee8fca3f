//! Linking the library changes no signal's effect, though UCX takes several as it is loaded.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::thread;

use osc_core::World;
use osc_tests::{Job, Launcher};

fn alone() -> Job {
    // Under `nohup`, the signal would be ignored with or without the library.
    Job::new(1).launcher(Launcher::None).wrapper(["env", "--default-signal=HUP"])
}

fn hang_up() -> anyhow::Result<()> {
    let world = World::init()?;
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(libc::SIGHUP) };
    Ok(world.finalize().map_err(osc_core::Error::from)?)
}

fn overflow() -> anyhow::Result<()> {
    fn recurse(depth: u64) -> u64 {
        if black_box(false) { 0 } else { black_box([depth; 64])[3] + black_box(recurse(depth + 1)) }
    }
    let _world = World::init()?;
    println!("{:?}", thread::spawn(|| recurse(0)).join());
    Ok(())
}

#[test]
fn a_hang_up_ends_the_process_unless_the_user_gave_it_to_ucx() {
    alone().launch(hang_up, |outcome| assert_eq!(outcome.status.signal(), Some(libc::SIGHUP)));
    alone().env("UCX_DEBUG_SIGNO", "HUP").launch(hang_up, |outcome| outcome.assert_success());
}

#[test]
fn rust_reports_a_stack_overflow_unless_the_user_gave_faults_to_ucx() {
    for (job, is_reported) in [(alone(), true), (alone().env("UCX_HANDLE_ERRORS", "bt"), false)] {
        job.launch(overflow, |outcome| {
            assert!(outcome.status.signal().is_some());
            assert_eq!(outcome.stderr().contains("overflowed its stack"), is_reported);
        });
    }
}
