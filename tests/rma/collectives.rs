//! Collectives, and the groups that make them.

use std::sync::{Barrier, Mutex};

use anyhow::Result;
use osc_core::{Error, ErrorKind, Group, LockKind, Op, Path};
use osc_tests::{Arena, Flavor, Transport, on_threads, same};

use crate::{heap, mixed, neighbours, pattern, pause, refused, sleep_until};

/// Lengths that fit a collective slot, just miss one, take a tree, and take streams of each kind.
const LENS: [usize; 7] = [0, 1, 29, 30, 1100, 9001, 140_000];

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
        check_reductions(group, len)?;
        check_blocks(group, len)?;
    }
    let mut greatest = [rank as i8, -(rank as i8)];
    group.all_reduce(Op::Max, &mut greatest)?;
    same(&greatest, &[size as i8 - 1, 0])?;
    // The order of these additions shows in the result.
    let mut sum = [0.1f32 * 7f32.powi(rank as i32)];
    group.all_reduce(Op::Sum, &mut sum)?;
    same(&group.all_gather(&sum)?, &vec![sum[0]; size])
}

fn check_reductions(group: &Group, len: usize) -> Result<()> {
    let (rank, size, root) = (group.rank(), group.size(), len % group.size());
    let sums = |ranks: u64| {
        Vec::from_iter(
            (1..=len as u64).map(|index| ((0..ranks).sum::<u64>() << 32) + index * ranks),
        )
    };
    let reduced = |reduce: &dyn Fn(&mut [u64]) -> osc_core::Result<()>| {
        let mut data = pattern(rank, len);
        reduce(&mut data).map(|()| data)
    };
    same(&reduced(&|it| group.all_reduce(Op::Sum, it))?, &sums(size as u64))?;
    same(&reduced(&|it| group.all_reduce(Op::Replace, it))?, &pattern(size - 1, len))?;
    same(&reduced(&|it| group.all_reduce(Op::NoOp, it))?, &pattern(0, len))?;
    same(&reduced(&|it| group.scan(Op::Sum, it))?, &sums(rank as u64 + 1))?;
    let at_root = if rank == root { sums(size as u64) } else { pattern(rank, len) };
    same(&reduced(&|it| group.reduce(Op::Sum, it, root))?, &at_root)
}

fn check_blocks(group: &Group, len: usize) -> Result<()> {
    let (rank, size, root) = (group.rank(), group.size(), len % group.size());
    let each = |block: &dyn Fn(usize) -> Vec<u64>| Vec::from_iter((0..size).map(block));
    let equal = |from: usize, to: usize| pattern(from * size + to, len / 2);
    let uneven = |from: usize, to: usize| {
        pattern(from * size + to, [len, 0, len / 100][(from + 2 * to) % 3])
    };

    let (data, mut into) = (each(&|to| equal(rank, to)).concat(), vec![0; size * (len / 2)]);
    group.all_to_all(&data, &mut into)?;
    same(&into, &each(&|from| equal(from, rank)).concat())?;
    group.scatter(if rank == root { &data } else { &[] }, &mut into[..len / 2], root)?;
    same(&into[..len / 2], &equal(root, rank))?;
    let (found, expected) =
        (group.all_to_all_v(&each(&|to| uneven(rank, to)))?, each(&|from| uneven(from, rank)));
    assert!(found == expected, "blocks of up to {len} differ");
    same(
        &group.gather(&uneven(rank, root), root)?,
        &if rank == root { expected.concat() } else { Vec::new() },
    )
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
                check_collectives(
                    &group,
                    if [2, 3, 7].contains(&size) { &LENS } else { &LENS[..6] },
                )?;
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
        refused(
            world.scan(Op::Replace, &mut data),
            ErrorKind::Operation,
            "Replace is no reduction",
        );
        refused(world.reduce(Op::Sum, &mut data, 2), ErrorKind::Rank, "rank 2");
        refused(world.gather(&data, 2), ErrorKind::Rank, "rank 2");
        refused(
            world.all_to_all(&[0.0; 3], &mut data),
            ErrorKind::Argument,
            "3 elements are not a block of 1",
        );
        refused(
            world.all_to_all_v(&[[0u8]]),
            ErrorKind::Argument,
            "1 blocks are not one for each of 2",
        );
        // Only the root can know, and the other hears of it.
        refused(
            world.scatter(&[0.0; 3], &mut data, 1),
            ErrorKind::Mismatch,
            "3 elements are not a block of 1",
        );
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

#[test]
fn long_collectives_need_no_memory_that_grows_with_their_buffers() {
    const LEN: usize = 3 << 20;
    osc_tests::Job::new(3).transports([Transport::Shm, Transport::Tcp]).run(|world| {
        let (mut data, mut into) = (pattern(world.rank(), LEN), vec![0; LEN]);
        let growth = heap::growth(|| {
            world.all_reduce(Op::Max, &mut data)?;
            world.broadcast(&mut data, 1)?;
            world.reduce(Op::Max, &mut data, 0)?;
            world.scan(Op::Max, &mut data)?;
            world.scatter(&data, &mut into[..LEN / 3], 2)?;
            Ok(world.all_to_all(&data, &mut into)?)
        })?;
        assert!(growth < 2 << 20, "the heap grew by {growth} bytes");
        same(&data, &pattern(2, LEN))
    });
}

#[test]
fn a_barrier_behind_another_is_entered_though_its_rank_waits_for_something_else() {
    osc_tests::Job::new(2).run(|world| {
        let other = world.duplicate()?;
        let open = (0..2 - 2 * world.rank()).map(|_| world.request_barrier());
        let _open = open.collect::<Result<Vec<_>, _>>()?;
        other.barrier()?;
        (0..2 * world.rank()).try_for_each(|_| world.barrier())?;
        Ok(other.barrier()?)
    });
}

#[test]
fn a_requested_barrier_ends_once_all_have_entered_though_none_of_them_looks() {
    for job in [osc_tests::Job::new(5), mixed(5)] {
        job.run(|world| {
            let window = world.allocate::<u64>(1)?;
            let epoch = window.lock_all()?;
            if world.rank() == 0 {
                let mut barrier = world.request_barrier()?;
                pause();
                assert!(!barrier.test()?);
                epoch.notify(4, 0)?;
                barrier.wait()?;
                (1..5).try_for_each(|rank| epoch.put(&[1], rank, 0))?;
            } else {
                if world.rank() == 4 {
                    window.wait_notify(0, 1, None)?;
                }
                drop(world.request_barrier()?);
                sleep_until(|| Ok(window.local().load(0)? == 1))?;
            }
            // Several may be open, may meet blocking ones, and come before the next collective.
            let open = match world.rank() {
                1 => (0..3).try_for_each(|_| world.barrier()).map(|()| Vec::new()),
                _ => (0..3).map(|_| world.request_barrier()).collect(),
            };
            same(&world.all_gather(&[world.rank()])?, &[0, 1, 2, 3, 4])?;
            open?.iter_mut().try_for_each(|it| it.test().map(|is_done| assert!(is_done)))?;
            let mixed = match world.rank() % 2 {
                0 => world.request_barrier()?.wait().map_err(Error::from),
                _ => world.scan(Op::Sum, &mut [1; 100]),
            };
            refused(mixed, ErrorKind::Mismatch, "rank 0 is in a barrier, but rank 1 in a scan");
            Ok(())
        });
    }
}
