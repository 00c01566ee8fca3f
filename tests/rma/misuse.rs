//! A call that the open epochs forbid gets an error, and leaves the window usable.

use std::mem;

use anyhow::Result;
use osc_core::ErrorKind::Sync;
use osc_core::LockKind::{Exclusive, Shared};
use osc_core::{Op, Window};
use osc_tests::{Job, same};

use crate::bad_input::all_refused;
use crate::{mixed, neighbours, refused};

/// Asserts that no epoch on all ranks, and no start, can be opened.
#[track_caller]
fn nothing_else_opens(window: &Window<u64>, words: &str) {
    refused(window.lock_all(), Sync, words);
    refused(window.fence(), Sync, words);
    refused(window.start(&[0]), Sync, words);
}

#[track_caller]
fn no_lock_opens(window: &Window<u64>, words: &str) {
    nothing_else_opens(window, words);
    refused(window.lock(0, Shared), Sync, words);
    refused(window.try_lock(0, Exclusive), Sync, words);
}

fn misuse_every_epoch(window: &Window<u64>) -> Result<()> {
    let (left, right) = neighbours(window.group());

    let epoch = window.lock_all()?;
    no_lock_opens(window, "a lock_all epoch is open");
    epoch.accumulate(Op::Sum, &[1], right, 0)?;
    epoch.unlock()?;

    for (held, second) in [(Exclusive, Shared), (Shared, Exclusive), (Exclusive, Exclusive)] {
        let lock = window.lock(right, held)?;
        nothing_else_opens(window, &format!("locks on ranks [{right}]"));
        refused(window.lock(right, second), Sync, &format!("already has a lock on rank {right}"));
        let words = format!("a lock on rank {right} gives no access to rank {left}");
        all_refused(&lock, (left, 0), Sync, &words);
        refused(lock.flush(left), Sync, &words);
        lock.accumulate(Op::Sum, &[1], right, 0)?;
    }

    let fence = window.fence()?;
    no_lock_opens(window, "a fence epoch is open");
    refused(window.post(&[left]), Sync, "a fence epoch is open");
    fence.accumulate(Op::Sum, &[1], right, 0)?;
    fence.end()?;

    let exposure = window.post(&[left])?;
    refused(window.post(&[right]), Sync, "a post has not been waited for");
    refused(window.fence(), Sync, "a post has not been waited for");
    let access = window.start(&[right])?;
    let words = format!("started on ranks [{right}]");
    refused(window.start(&[left]), Sync, &words);
    refused(window.lock(right, Shared), Sync, &words);
    refused(window.lock_all(), Sync, &words);
    all_refused(&access, (left, 0), Sync, &format!("no epoch gives access to rank {left}"));
    refused(access.notify(left, 0), Sync, &words);
    refused(access.flush(left), Sync, &words);
    access.accumulate(Op::Sum, &[1], right, 0)?;
    access.complete()?;
    exposure.wait()?;
    same(&window.local().to_vec(), &[6])
}

#[test]
fn every_epoch_refuses_what_does_not_belong_in_it_and_goes_on() {
    mixed(3).run(|world| {
        misuse_every_epoch(&world.allocate(1)?)?;
        misuse_every_epoch(&world.create(vec![0])?)
    });
}

#[test]
fn a_forgotten_guard_keeps_safe_code_from_the_memory() {
    let forgets: [fn(&Window<u8>); 5] = [
        |window| mem::forget(window.lock_all()),
        |window| mem::forget(window.lock(0, Shared)),
        |window| mem::forget(window.start(&[0])),
        |window| mem::forget(window.post(&[0])),
        |window| mem::forget(window.fence()),
    ];
    let body = || {
        let world = osc_core::World::init()?;
        for (kind, forget) in forgets.iter().enumerate() {
            let mut window = world.create(vec![1])?;
            forget(&window);
            refused(window.with_local(|_| ()), Sync, "with_local is not allowed");
            // Freeing ends a fence epoch, since all ranks take part in it.
            if kind < 4 {
                let (error, window) = window.free().unwrap_err().into_parts();
                refused(Err::<(), _>(error), Sync, "free is not allowed");
                assert_eq!(window.local().to_vec(), [1]);
            }
        }
        refused(world.finalize(), Sync, "finalize is not allowed");
        Ok(())
    };
    Job::new(1).launcher(osc_tests::Launcher::None).launch(body, |it| it.assert_success());
}
