//! A rank dies while its threads first connect, and the rank at the other end survives.

use std::thread;
use std::time::Duration;

use osc_core::{Path, World};
use osc_tests::rank;

use crate::process::{Process, arrive, meet, wait_for};
use crate::verdicts::{assert_blames, assert_survived, error_of, near_and_far};

const SURVIVOR: usize = 0;
const VICTIM: usize = 1;
/// The rank that stops and resumes those two.
const UMPIRE: usize = 2;

/// More round trips than a connection takes.
const ROUNDS: usize = 6;
/// Long enough to answer a message, usually. The test passes either way.
const TURN: Duration = Duration::from_millis(15);

/// The two ranks run in turns, and in each round another of the victim's threads begins. So when
/// the victim is killed, one of its threads is at each step of connecting.
#[test]
fn a_rank_that_dies_at_any_step_of_connecting_does_not_crash_its_peer() {
    let body = || {
        let world = World::init()?;
        let survivor = Process::of_rank(&world, SURVIVOR)?;
        let victim = Process::of_rank(&world, VICTIM)?;
        let window = world.create(vec![0u8; 100_000])?;
        let epoch = window.lock_all()?;
        world.barrier()?;
        let call = |round: usize| -> osc_core::Result<()> {
            // This gives the thread its worker.
            epoch.get(&mut [0], VICTIM, 0)?;
            arrive(&format!("ready for {round}"));
            wait_for(&format!("round {round}"), UMPIRE);
            loop {
                epoch.accumulate(osc_core::Op::Sum, &[1; 1000], SURVIVOR, 0)?;
                epoch.get(&mut [0; 100_000], SURVIVOR, 0)?;
            }
        };
        meet("idle", 3);
        if rank() == VICTIM {
            thread::scope(|threads| (0..ROUNDS).for_each(|n| drop(threads.spawn(move || call(n)))));
        } else if rank() == UMPIRE {
            (0..ROUNDS).for_each(|round| wait_for(&format!("ready for {round}"), VICTIM));
            victim.stop();
            for round in 0..ROUNDS {
                thread::sleep(TURN);
                survivor.stop();
                arrive(&format!("round {round}"));
                victim.resume();
                thread::sleep(TURN);
                if round + 1 < ROUNDS {
                    victim.stop()
                } else {
                    victim.kill()
                }
                survivor.resume();
            }
        }
        assert_blames(&error_of(world.barrier()), VICTIM, "died");
        Ok(())
    };
    for job in near_and_far(3) {
        let job = job.paths([Path::Batched]).env("OSC_MAX_WORKERS", (ROUNDS + 1).to_string());
        job.launch(body, |outcome| assert_survived(outcome, VICTIM));
    }
}
