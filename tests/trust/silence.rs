//! Telling a rank that does not answer from one that is busy. `hosts` cuts a real link.

use std::thread;
use std::time::{Duration, Instant};

use osc_core::World;
use osc_tests::Job;

use crate::process::{Process, compute_for, meet};
use crate::verdicts::{assert_blames, assert_survived, error_of, scattered_job, soon};

/// The emulated machine can take more than a second just to connect.
fn timeout() -> Duration {
    Duration::from_secs(if osc_tests::verbs().is_some() { 5 } else { 1 })
}

fn impatient_job(ranks: usize) -> Job {
    scattered_job(ranks).env("OSC_PEER_TIMEOUT", timeout().as_secs().to_string())
}

#[test]
fn a_rank_that_stops_answering_is_named_after_the_timeout() {
    let body = || {
        let world = World::init()?;
        let window = world.allocate::<u8>(1)?;
        let silent = Process::of_rank(&world, 1)?;
        meet("ready", 3);
        let start = Instant::now();
        if world.rank() == 0 {
            silent.stop();
        }
        // This wait is for no rank in particular.
        let error = error_of(window.wait_notify(0, 1, None));
        if world.rank() == 0 {
            silent.kill();
            assert!((timeout() / 2..timeout() + soon()).contains(&start.elapsed()));
        }
        assert_blames(&error, 1, "did not answer rank 0 within OSC_PEER_TIMEOUT");
        Ok(())
    };
    impatient_job(3).launch(body, |outcome| assert_survived(outcome, 1));
}

fn computing_is_not_silence(job: Job, time: Duration) {
    job.run(|world| {
        if world.rank() == 1 {
            compute_for(time);
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn a_rank_that_computes_for_three_timeouts_is_not_taken_for_dead() {
    computing_is_not_silence(impatient_job(2), 3 * timeout());
}

#[test]
#[ignore = "takes 2 minutes"]
fn a_rank_that_computes_for_minutes_is_not_taken_for_dead() {
    let time = Duration::from_secs(120);
    computing_is_not_silence(scattered_job(2).time_limit(2 * time), time);
}

#[test]
fn a_job_that_is_suspended_as_a_whole_goes_on_when_resumed() {
    impatient_job(2).run(|world| {
        let pids = world.all_gather(&[std::process::id()])?;
        if world.rank() == 0 {
            let pids = format!("{} {}", pids[0], pids[1]);
            let pause = 1.5 * timeout().as_secs_f64();
            let script = format!("kill -STOP {pids} && sleep {pause} && kill -CONT {pids}");
            assert!(std::process::Command::new("sh").args(["-c", &script]).status()?.success());
            thread::sleep(timeout() / 4);
        }
        Ok(world.barrier()?)
    });
}
