//! The local spawner: how it reports its ranks, and that it leaves none behind.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitCode};
use std::time::{Duration, Instant};
use std::{fs, thread};

use osc_core::{ErrorKind, Spawner, World};
use osc_tests::{Job, Launcher, Outcome, rank};
use rustix::process::{Signal, getppid, kill_process};

fn shell(ranks: usize, script: &str) -> Spawner {
    Spawner::new(ranks).program("sh").args(["-c", script])
}

#[test]
fn ranks_get_their_arguments_and_variables() {
    let job = shell(3, r#"test "$PMI_SIZE $WORD" = "3 yes""#).env("WORD", "yes").run().unwrap();
    assert_eq!((job.failed_rank(), job.ranks().len()), (None, 3));
    assert_eq!(ExitCode::from(job), ExitCode::SUCCESS);
}

#[test]
fn survivors_may_end_by_themselves_within_the_grace_period() {
    let job = shell(2, r#"test "$PMI_RANK" = 1 && exit 7; sleep 0.5"#).run().unwrap();
    assert!(job.ranks()[0].success());
    assert_eq!(job.to_string(), "rank 1 ended with exit status: 7");
    assert_eq!(ExitCode::from(job), ExitCode::from(7));
}

#[test]
fn survivors_are_killed_after_the_grace_period() {
    let (start, grace) = (Instant::now(), Duration::from_millis(300));
    let script = r#"test "$PMI_RANK" = 1 && kill -TERM $$; exec sleep 60"#;
    let job = shell(3, script).grace(grace).run().unwrap();
    assert!(start.elapsed() >= grace);
    let signals: Vec<_> = job.ranks().iter().map(|status| status.signal().unwrap()).collect();
    assert_eq!(signals, [libc::SIGKILL, libc::SIGTERM, libc::SIGKILL]);
    assert_eq!(ExitCode::from(job), ExitCode::from(128 + 15));
}

#[test]
fn no_ranks_or_no_program_is_an_error() {
    assert_eq!(Spawner::new(0).run().unwrap_err().kind(), ErrorKind::Argument);
    let error = Spawner::new(2).program("/no/such/program").run().unwrap_err();
    assert!(error.to_string().contains("/no/such/program as rank 0: No such file"), "{error}");
}

#[test]
fn start_up_names_a_rank_that_will_never_come() {
    for code in [0, 3] {
        let body = || {
            if rank() == 1 {
                process::exit(code);
            }
            let Err(error) = World::init() else { panic!("it started") };
            assert_eq!((error.kind(), error.failed_rank()), (ErrorKind::PeerFailed, Some(1)));
            Ok(())
        };
        Job::new(3).launcher(Launcher::Spawner).launch(body, |outcome| {
            assert!(outcome.ranks[0].finished && outcome.ranks[2].finished);
            assert!(!outcome.status.success());
        });
    }
}

#[test]
fn a_rank_can_spawn_a_job_that_does_not_see_its_launcher() {
    let body = || {
        let job = shell(2, r#"test -z "$PMIX_RANK$OMPI_COMM_WORLD_SIZE""#).run()?;
        assert!(job.success());
        Ok(())
    };
    Job::new(1).launcher(Launcher::OpenMpi).launch(body, Outcome::assert_success);
}

/// Whether the process exists and is more than an entry that nobody has waited for.
fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn no_rank_outlives_a_spawner_that_is_interrupted_or_killed() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let body = || {
            // Once one rank has a world, all have started. Whatever happens next, they stay.
            let world = World::init();
            if rank() == 0 && world.is_ok() {
                kill_process(getppid().unwrap(), signal)?;
            }
            loop {
                thread::park();
            }
        };
        Job::new(3).launcher(Launcher::Spawner).launch(body, |outcome| {
            assert_eq!(outcome.status.signal(), Some(signal.as_raw()));
            let start = Instant::now();
            while outcome.ranks.iter().any(|rank| is_running(rank.pid.unwrap())) {
                assert!(start.elapsed() < Duration::from_secs(30), "a rank was left running");
                thread::sleep(Duration::from_millis(5));
            }
        });
    }
}

#[test]
fn a_process_that_ignores_sigchld_learns_how_its_ranks_ended() {
    let body = || {
        // SAFETY: neither action runs any code.
        let set = |action| unsafe { libc::signal(libc::SIGCHLD, action) };
        set(libc::SIG_IGN);
        assert!(shell(2, "true").run()?.success());
        assert_eq!(ExitCode::from(shell(2, "exit 7").run()?), ExitCode::from(7));
        assert_eq!(set(libc::SIG_DFL), libc::SIG_IGN);
        Ok(())
    };
    Job::new(1).launcher(Launcher::None).launch(body, Outcome::assert_success);
}
