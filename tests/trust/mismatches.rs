//! Ranks that make different collective calls all get an error, and can go on.

use osc_core::{Error, ErrorKind, Op, Result, World};
use osc_tests::{Job, Transport};

use crate::verdicts::{assert_says, error_of};

type Call = fn(&World) -> Result<()>;

/// Calls that all differ, each with how an error describes it.
const CALLS: [(&str, Call); 12] = [
    ("a barrier", |world| world.barrier()),
    ("broadcast of 1 x u8 (1 bytes) from rank 0", |world| world.broadcast(&mut [0u8], 0)),
    ("broadcast of 1 x u8 (1 bytes) from rank 1", |world| world.broadcast(&mut [0u8], 1)),
    ("broadcast of 1 x u8 (1 bytes) from rank 99", |world| world.broadcast(&mut [0u8], 99)),
    ("broadcast of 9000 x u8", |world| world.broadcast(&mut [0u8; 9000], 0)),
    ("all-gather of u8", |world| world.all_gather(&[0u8; 300]).map(drop)),
    ("1 x u64 (8 bytes) by Sum", |world| world.all_reduce(Op::Sum, &mut [0u64])),
    ("1 x u64 (8 bytes) by Max", |world| world.all_reduce(Op::Max, &mut [0u64])),
    ("a split", |world| world.duplicate().map(drop)),
    ("allocate::<u64", |world| world.allocate::<u64>(1).map(drop)),
    ("allocate::<f64", |world| world.allocate::<f64>(1).map(drop)),
    ("dynamic::<u64", |world| world.dynamic::<u64>().map(drop)),
];

#[track_caller]
fn assert_names_both(error: Error, calls: [&str; 2]) {
    calls.iter().for_each(|call| assert_says(&error, ErrorKind::Mismatch, call));
}

fn assert_in_step(world: &World) -> Result<()> {
    assert!(world.all_gather(&[world.rank()])?.into_iter().eq(0..world.size()));
    Ok(())
}

#[test]
fn one_rank_in_another_call_is_an_error_on_all_that_names_both_calls() {
    Job::new(5).transports(Transport::ALL).run(|world| {
        let pairs = CALLS.iter().flat_map(|usual| CALLS.iter().map(move |odd| [usual, odd]));
        for (turn, [usual, odd]) in pairs.filter(|[a, b]| a.0 != b.0).enumerate() {
            let (_, call) = if world.rank() == turn % world.size() { odd } else { usual };
            assert_names_both(error_of(call(world)), [usual.0, odd.0]);
        }
        Ok(assert_in_step(world)?)
    });
}

#[test]
fn freeing_or_fencing_different_windows_is_an_error_and_leaves_both_usable() {
    Job::new(3).transports(Transport::ALL).run(|world| {
        let mut windows = vec![world.allocate::<u8>(1)?, world.allocate(1)?];
        let own = usize::from(world.rank() == 2);
        assert_names_both(error_of(windows[own].fence()), ["fence of window 1", "of window 2"]);
        let (error, window) = windows.remove(own).free().unwrap_err().into_parts();
        assert_names_both(error, ["free of window 1", "free of window 2"]);
        windows.insert(own, window);
        for window in windows {
            let fence = window.fence()?;
            fence.put(&[7], (world.rank() + 1) % 3, 0)?;
            fence.end()?;
            assert_eq!(window.local().load(0)?, 7);
            window.free()?;
        }
        Ok(())
    });
}

#[test]
fn finalize_meeting_a_barrier_is_an_error_and_runs_no_callback() {
    let body = || {
        let mut world = World::init()?;
        let (ran, has_run) = std::sync::mpsc::channel();
        world.on_finalize(move || ran.send(()).unwrap());
        let error;
        match world.rank() {
            1 => (error, world) = world.finalize().unwrap_err().into_parts(),
            _ => error = error_of(world.barrier()),
        }
        assert_names_both(error, ["a barrier", "finalize"]);
        assert!(has_run.try_recv().is_err());
        assert_in_step(&world)?;
        Ok(world.finalize().map_err(Error::from)?)
    };
    Job::new(3).transports([Transport::Mixed]).launch(body, |outcome| outcome.assert_success());
}
