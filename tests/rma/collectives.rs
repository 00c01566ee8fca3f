//! Collectives, and the groups that make them.

use std::sync::{Barrier, Mutex};

use anyhow::Result;
use osc_core::{Error, ErrorKind, Group, LockKind, Op, Path};
use osc_tests::{Arena, Flavor, Transport, on_threads, same};

use crate::{mixed, neighbours, pattern, refused};

/// Lengths that fit a collective slot, just miss one, and take several messages.
const LENS: [usize; 5] = [0, 1, 29, 30, 140_000];

fn check_collectives(group: &Group, lens: &[usize]) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    for &len in lens {
        for root in (0..size).rev().take(if len > 100 { 1 } else { size }) {
            let mut data = pattern(rank, len);
            group.broadcast(&mut data, root)?;
            same(&data, &pattern(root, len))?;
        }
        let part = |rank: usize| pattern(rank, len / (1 + rank));
        same(&group.all_gather(&part(rank))?, &Vec::from_iter((0..size).flat_map(part)))?;
        let mut sums = pattern(rank, len);
        group.all_reduce(Op::Sum, &mut sums)?;
        let ranks = ((0..size as u64).sum::<u64>()) << 32;
        same(&sums, &Vec::from_iter((1..=len as u64).map(|index| ranks + index * size as u64)))?;
    }
    let mut greatest = [rank as i8, -(rank as i8)];
    group.all_reduce(Op::Max, &mut greatest)?;
    same(&greatest, &[size as i8 - 1, 0])?;
    // The order of these additions shows in the result.
    let mut sum = [0.1f32 * 7f32.powi(rank as i32)];
    group.all_reduce(Op::Sum, &mut sum)?;
    same(&group.all_gather(&sum)?, &vec![sum[0]; size])
}

/// Checks that no member leaves a barrier before the last has entered it.
fn check_barrier(group: &Group) -> Result<()> {
    Arena::<u64>::each(group, [Flavor::Allocate], 1, |window| {
        let epoch = window.lock_all()?;
        for late in 0..group.size() {
            if group.rank() == late {
                std::thread::sleep(std::time::Duration::from_millis(2));
                epoch.fetch_op(Op::Sum, 1, 0, 0)?;
            }
            group.barrier()?;
            assert!(epoch.fetch_op(Op::NoOp, 0, 0, 0)? > late as u64);
        }
        Ok(())
    })
}

#[test]
fn collectives_are_right_on_one_to_seven_ranks() {
    for job in [osc_tests::Job::new(7), mixed(7).paths([None, Some(Path::Batched)])] {
        job.run(|world| {
            for size in (world.rank() + 1..=7).rev() {
                let group = if size == 7 {
                    (**world).clone()
                } else {
                    world.pick(&Vec::from_iter(0..size))?
                };
                check_collectives(&group, if size % 4 == 3 { &LENS } else { &LENS[..4] })?;
                check_barrier(&group)?;
            }
            Ok(())
        });
    }
}

fn check_group(group: &Group, members: &[usize], world_rank: usize) -> Result<()> {
    assert_eq!((group.members(), group.size()), (members, members.len()));
    assert_eq!(members[group.rank()], world_rank);
    same(&group.all_gather(&[world_rank])?, members)?;
    Arena::each(group, Flavor::ALL, 1, |window| {
        let (left, right) = neighbours(window.group());
        let (exposure, access) = (window.post(&[left])?, window.start(&[right])?);
        access.put(&[world_rank], right, window.at(0))?;
        access.complete()?;
        exposure.wait()?;
        same(&window.contents()?, &[members[left]])
    })
}

#[test]
fn groups_have_the_members_asked_for_and_windows_of_their_own() {
    mixed(4).run(|world| {
        let rank = world.rank();
        let reversed = world.split(Some(9), -(rank as i64))?.unwrap();
        check_group(&reversed, &[3, 2, 1, 0], rank)?;
        match reversed.split((rank != 1).then_some(0), 0)? {
            Some(three) => check_group(&three, &[3, 2, 0], rank)?,
            None => assert_eq!(rank, 1),
        }
        check_group(&reversed.split_by_node()?, &[rank | 1, rank & !1], rank)?;
        // The others are already in the next collective.
        if rank % 3 == 0 {
            check_group(&world.pick(&[3, 0])?, &[3, 0], rank)?;
            check_group(&world.pick(&[3, 0])?, &[3, 0], rank)?;
        }
        check_group(&world.duplicate()?, &[0, 1, 2, 3], rank)?;
        check_group(&world.pick(&[rank])?, &[rank], rank)
    });
}

#[test]
fn different_groups_work_from_different_threads_at_once() {
    mixed(3).run(|world| {
        let groups = [(**world).clone(), world.duplicate()?];
        on_threads(4, |thread| {
            let pick = || world.pick_tagged(&[0, 1, 2], thread as u64);
            let group = groups.get(thread).cloned().map_or_else(pick, Ok)?;
            check_collectives(&group, &LENS[..4])?;
            check_group(&group, &[0, 1, 2], world.rank())
        })
    });
}

#[test]
fn groups_keep_working_beyond_the_number_that_shared_memory_has_room_for() {
    osc_tests::Job::new(2).run(|world| {
        // Rank 0 runs out first.
        let own = (0..100 * (1 - world.rank())).map(|_| world.pick(&[0]));
        let _own = own.collect::<Result<Vec<_>, _>>()?;
        let groups = (0..1100).map(|_| world.duplicate()).collect::<Result<Vec<_>, _>>()?;
        groups.iter().try_for_each(|group| same(&group.all_gather(&[group.rank()])?, &[0, 1]))
    });
}

#[test]
fn a_bad_argument_of_a_collective_is_refused_and_the_group_goes_on() {
    osc_tests::Job::new(2).run(|world| {
        let mut data = [1.0];
        refused(world.broadcast(&mut data, 2), ErrorKind::Rank, "rank 2 is not in a group of 2");
        refused(world.all_reduce(Op::BitOr, &mut data), ErrorKind::Operation, "BitOr");
        refused(world.all_gather(&[()]), ErrorKind::Argument, "nothing to gather");
        refused(world.pick(&[0, 1, 5]), ErrorKind::Rank, "rank 5");
        refused(world.pick(&[1, 0, 1]), ErrorKind::Rank, "rank 1 is listed twice");
        refused(world.pick(&[1 - world.rank()]), ErrorKind::Rank, "is not among");
        refused(world.transport(2), ErrorKind::Rank, "rank 2");
        assert_eq!(data, [1.0]);
        check_group(&world.pick(&[0, 1])?, &[0, 1], world.rank())
    });
}

/// The two threads of one rank may meet the other rank's in either order.
#[test]
fn windows_that_two_threads_make_at_once_each_reach_the_memory_whose_length_they_have() {
    let job = osc_tests::Job::new(2).transports([Transport::Shm, Transport::Tcp]);
    job.run(|world| {
        let peer = 1 - world.rank();
        for _ in 0..300 {
            let (start, windows) = (Barrier::new(2), Mutex::new(Vec::new()));
            on_threads(2, |thread| {
                let len = [8, 4096][thread];
                start.wait();
                let window = world.create(vec![len; len]).map_err(Error::from)?;
                windows.lock().unwrap().push(window);
                Ok(())
            })?;
            let mut windows = windows.into_inner().unwrap();
            // Their numbers, which this shows, must be alike on both ranks too.
            windows.sort_by_key(|window| {
                let shown = format!("{window:?}");
                (shown.len(), shown)
            });
            for window in windows {
                let mut first = [0];
                window.lock(peer, LockKind::Shared)?.get(&mut first, peer, 0)?;
                assert_eq!(first[0], window.len(peer)?);
                window.free().map_err(Error::from)?;
            }
        }
        Ok(())
    });
}
