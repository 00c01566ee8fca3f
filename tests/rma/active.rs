//! Active-target epochs: fence, and post, start, complete and wait.

use osc_core::{ErrorKind, Op};
use osc_tests::{Arena, Flavor, Job, on_threads, same};

use crate::{everywhere, mixed, neighbours, pattern, pause, refused, sleep_until};

#[test]
fn each_phase_of_a_fence_sees_all_threads_operations_of_the_one_before() {
    mixed(4).run(|world| {
        Arena::each(world, Flavor::ALL, 4, |window| {
            let ((left, right), mut fence) = (neighbours(world), window.fence()?);
            for phase in 0..10 {
                let (half, mut found) = (window.at(phase % 2 * 2), [0; 2]);
                let data = pattern(10 * phase + world.rank(), 2);
                on_threads(2, |thread| Ok(fence.put(&[data[thread]], right, half + thread)?))?;
                fence.next_phase()?;
                fence.get(&mut found, world.rank(), half)?;
                same(&found, &pattern(10 * phase + left, 2))?;
            }
            Ok(fence.end()?)
        })
    });
}

#[test]
fn operations_wait_for_the_post_and_the_exposure_for_every_complete() {
    mixed(3).run(|world| {
        Arena::<u64>::each(world, Flavor::BASIC, 2, |window| {
            for round in 1..=3 {
                if world.rank() != 0 {
                    let access = window.start(&[0])?;
                    world.barrier()?;
                    access.put(&[round], 0, world.rank() - 1)?;
                    access.flush(0)?;
                    world.barrier()?;
                    access.complete()?;
                    continue;
                }
                world.barrier()?;
                pause();
                same(&window.contents()?, &[round - 1; 2])?;
                let mut exposure = window.post(&[2, 1])?;
                sleep_until(|| Ok(window.contents()? == [round; 2]))?;
                assert!(!exposure.test()?);
                world.barrier()?;
                if round == 2 { sleep_until(|| Ok(exposure.test()?))? } else { exposure.wait()? }
            }
            Ok(())
        })
    });
}

#[test]
fn an_origin_cannot_run_ahead_into_the_next_exposure() {
    mixed(4).run(|world| {
        Arena::<u64>::each(world, Flavor::BASIC, 1, |window| {
            for round in 1..=100 {
                if world.rank() == 0 {
                    window.post(&[1, 2, 3])?.wait()?;
                    same(&window.contents()?, &[2 * round])?;
                } else {
                    let access = window.start(&[0])?;
                    // Rank 3 has nothing to say but that it is done.
                    if world.rank() != 3 {
                        access.accumulate(Op::Sum, &[1], 0, 0)?;
                    }
                }
            }
            Ok(())
        })
    });
}

#[test]
fn one_thread_waits_for_an_exposure_while_another_posts_a_second_window() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 1, |a| {
            let b = Arena::new(world, a.flavor(), 1)?;
            if world.rank() == 0 {
                on_threads(2, |thread| {
                    (0..thread).for_each(|_| pause());
                    let window = [a, &b][thread];
                    window.post(&[1])?.wait()?;
                    same(&window.contents()?, &[1 + thread as u64])
                })?;
            } else {
                for (window, value) in [(&b, 2), (a, 1)] {
                    let access = window.start(&[0])?;
                    access.put(&[value], 0, window.at(0))?;
                    access.complete()?;
                }
            }
            b.free()
        })
    });
}

#[test]
fn dropped_guards_do_not_communicate_and_leave_the_window_usable() {
    Job::new(2).run(|world| {
        let (mut window, (_, peer)) = (world.allocate::<u8>(2)?, neighbours(world));
        window.fence()?.put(&[1], peer, 0)?;
        refused(window.with_local(|_| ()), ErrorKind::Sync, "a fence epoch is open");
        window.fence()?.end()?;

        drop(window.post(&[peer])?);
        refused(window.with_local(|_| ()), ErrorKind::Sync, "a post");
        world.barrier()?;
        window.start(&[peer])?.put(&[2], peer, 1)?;
        world.barrier()?;
        assert_eq!(window.with_local(|local| local.to_vec())?, [1, 2]);
        drop(window.fence()?);
        window.free()?;
        Ok(())
    });
}
