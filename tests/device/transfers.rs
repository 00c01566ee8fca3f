//! Puts and gets between every pairing of host and device memory.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use osc_core::device::{Device, DeviceBuffer};
use osc_core::{Epoch, Layout, LockKind, Op, Path, Request, World};
use osc_tests::{Job, Transport};

use crate::platform::on_every_gpu;
use crate::{LONG, assert_same, neighbours, pattern};

/// What each rank reads its own part of a window with.
type Local<'a> = &'a dyn Fn() -> Result<Vec<u64>>;

/// Runs `check` in an epoch on a window of `LONG` zeros of each kind: on the device, allocated on
/// the host, and on the device for rank 0 alone.
fn in_each_window(
    world: &World,
    device: Device,
    check: impl Fn(&Epoch<u64>, Local) -> Result<()>,
) -> Result<()> {
    let on_device = || -> Result<()> {
        let window = world.allocate_device(device, LONG)?;
        check(&*window.lock_all()?, &|| Ok(window.memory().to_vec()?))?;
        Ok(window.free().map(drop)?)
    };
    let on_host = |window: osc_core::Window<u64>| -> Result<()> {
        check(&*window.lock_all()?, &|| Ok(window.local().to_vec()))?;
        Ok(window.free().map(drop)?)
    };
    on_device()?;
    on_host(world.allocate(LONG)?)?;
    if world.rank() == 0 { on_device() } else { on_host(world.create(vec![0; LONG])?) }
}

#[test]
fn puts_and_gets_join_every_pairing_of_host_and_device_memory() {
    let job = Job::new(3).everywhere().transports([Transport::Mixed]);
    on_every_gpu(job, |world, device| {
        let (left, right) = neighbours(world);
        in_each_window(world, device, |epoch, local| {
            let mut expected = vec![0; LONG];
            for (round, len) in [LONG - 3, 0, 1, 999, 32_768].into_iter().enumerate() {
                for on_device in [true, false] {
                    let data =
                        |rank| pattern(100 * round + 10 * usize::from(on_device) + rank, len);
                    let own = data(world.rank());
                    match on_device {
                        true => epoch.put(&DeviceBuffer::from_slice(device, &own)?, right, 3)?,
                        false => epoch.put(&own, right, 3)?,
                    }
                    epoch.flush(right)?;
                    world.barrier()?;
                    expected[3..][..len].copy_from_slice(&data(left));
                    assert_same(&local()?, &expected, format_args!("a put of {len}"));

                    let mut back = vec![0; len + 2];
                    if on_device {
                        let mut buffer = DeviceBuffer::zeroed(device, len + 2)?;
                        epoch.get(buffer.slice_mut(1..=len)?, right, 3)?;
                        back = buffer.to_vec()?;
                    } else {
                        epoch.get(&mut back[1..=len], right, 3)?;
                    }
                    assert_same(
                        &back,
                        &[&[0], &own[..], &[0]].concat(),
                        format_args!("a get of {len}"),
                    );
                    world.barrier()?;
                }
            }
            Ok(())
        })
    });
}

#[test]
fn layouts_move_their_blocks_and_nothing_between_them() {
    type Blocks = Vec<(usize, usize)>;
    let strided = |count: usize, block, stride: usize| {
        (0..count).map(|i| (i * stride, block)).collect::<Blocks>()
    };
    let backwards = |blocks: Blocks| blocks.into_iter().rev().collect::<Blocks>();
    let cases = [
        (strided(500, 3, 7), strided(1500, 1, 2)),
        (strided(1, 100_000, 0), strided(1000, 100, 250)),
        (strided(3, 40_000, 50_000), strided(2, 60_000, 200_000)),
        (backwards(strided(20, 5, 9)), strided(20, 5, 6)),
        (strided(2, 4, 5), strided(2, 4, 200_000)),
        (vec![(90, 7), (3, 1), (40, 12)], backwards(strided(10, 2, 3))),
    ];
    let elements =
        |blocks: &Blocks| blocks.iter().flat_map(|&(at, len)| at..at + len).collect::<Vec<_>>();
    on_every_gpu(Job::new(2).paths([None, Some(Path::Native)]), |world, device| {
        let (left, right) = neighbours(world);
        in_each_window(world, device, |epoch, local| {
            let mut expected = vec![0; LONG];
            for (case, (near, far)) in cases.iter().enumerate() {
                let data = |rank| pattern(10 * case + rank, LONG);
                let (own, lefts) = (data(world.rank()), data(left));
                let (origin, target) =
                    (Layout::indexed(near.clone())?, Layout::indexed(far.clone())?);
                epoch.put_layout(
                    &DeviceBuffer::from_slice(device, &own)?,
                    &origin,
                    right,
                    1,
                    &target,
                )?;
                epoch.flush(right)?;
                world.barrier()?;
                let mut wanted_back = vec![0; LONG];
                for (from, to) in elements(near).into_iter().zip(elements(far)) {
                    (expected[1 + to], wanted_back[from]) = (lefts[from], own[from]);
                }
                assert_same(&local()?, &expected, format_args!("put {case}"));

                let (mut buffer, mut host) = (DeviceBuffer::zeroed(device, LONG)?, vec![0; LONG]);
                epoch.get_layout(&mut buffer, &origin, right, 1, &target)?;
                epoch.get_layout(&mut host, &origin, right, 1, &target)?;
                assert_same(&buffer.to_vec()?, &wanted_back, format_args!("get {case}"));
                assert_same(&host, &wanted_back, format_args!("get {case} to the host"));
                world.barrier()?;
            }
            Ok(())
        })
    });
}

#[test]
fn every_kind_of_epoch_ends_with_the_bytes_in_device_memory() {
    const LEN: usize = 1500;
    on_every_gpu(Job::new(2).transports([Transport::Shm, Transport::Tcp]), |world, device| {
        let (rank, (left, right)) = (world.rank(), neighbours(world));
        let mut window = world.allocate_device(device, LEN)?;
        for round in 0..20 {
            let data = |step: usize, rank: usize| pattern(100 * round + 10 * step + rank, LEN);
            let arrived = |step| -> Result<()> {
                assert_same(
                    &window.memory().to_vec()?,
                    &data(step, left),
                    format_args!("step {step}"),
                );
                Ok(world.barrier()?)
            };
            let (access, exposure) = (window.start(&[right])?, window.post(&[left])?);
            access.put(&data(0, rank), right, 0)?;
            access.complete()?;
            exposure.wait()?;
            arrived(0)?;

            let fence = window.fence()?;
            fence.put(&data(1, rank), right, 0)?;
            fence.end()?;
            arrived(1)?;

            let epoch = window.lock_all()?;
            epoch.put_notify(&data(2, rank), right, 0, 7)?;
            assert!(window.wait_notify(7, 1, None)?);
            arrived(2)?;
            epoch.unlock()?;

            let lock = window.lock(right, LockKind::Exclusive)?;
            lock.put(&data(3, rank), right, 0)?;
            lock.unlock()?;
            world.barrier()?;
            arrived(3)?;
        }
        window.with_local(|local| local.write(0, &[0]))??;
        world.barrier()?;
        let mut count = DeviceBuffer::zeroed(device, 1)?;
        for _ in 0..30 {
            let lock = window.lock(0, LockKind::Exclusive)?;
            lock.get(&mut count, 0, 0)?;
            lock.put(&[count.to_vec()?[0] + 1], 0, 0)?;
        }
        world.barrier()?;
        let buffer = window.free()?.expect("the window had a buffer");
        assert_eq!(buffer.to_vec()?[0], if rank == 0 { 60 } else { 0 });
        Ok(())
    });
}

#[test]
fn batches_that_are_let_in_together_go_on_after_each_others_copies() {
    on_every_gpu(Job::new(5).transports([Transport::Tcp]), |world, device| {
        let (window, rank) = (world.allocate_device::<u64>(device, 5)?, world.rank());
        let pause = |steps: usize| thread::sleep(Duration::from_millis(30 * steps as u64));
        if rank == 0 {
            pause(2);
            window.post(&[1, 2, 3, 4])?.wait()?;
        } else {
            window.start(&[0])?.accumulate(Op::Sum, &[1], 0, rank)?;
        }
        // Three readers queue up behind this lock, and then a writer.
        let held = (rank == 0).then(|| window.lock(0, LockKind::Exclusive)).transpose()?;
        world.barrier()?;
        pause((rank + 4) % 5);
        if held.is_none() {
            let kind = if rank == 4 { LockKind::Exclusive } else { LockKind::Shared };
            window.lock(0, kind)?.accumulate(Op::Sum, &[1], 0, rank)?;
        }
        drop(held);
        world.barrier()?;
        assert!(rank != 0 || window.memory().to_vec()? == [0, 2, 2, 2, 2]);
        Ok(())
    });
}

#[test]
fn a_device_window_has_owning_and_unchecked_locks() {
    on_every_gpu(Job::new(2).paths([Path::Batched]), |world, device| {
        let (window, (_, peer)) = (world.allocate_device::<u64>(device, 3)?, neighbours(world));
        assert_eq!(window.path(peer)?, Path::Batched);
        // SAFETY: no rank takes an exclusive lock.
        unsafe {
            window.lock_unchecked(peer, LockKind::Shared)?.put(&[1], peer, 0)?;
            window.lock_all_unchecked()?.put(&[2], peer, 1)?;
        }
        let epoch = window.into_lock_all()?;
        let put = move || epoch.put_notify(&[3], peer, 2, 0).map(|()| epoch);
        let epoch = std::thread::spawn(put).join().unwrap()?;
        assert!(epoch.window().wait_notify(0, 1, None)?);
        assert_eq!(epoch.unlock()?.free()?.unwrap().to_vec()?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_target_that_never_calls_the_library_is_served_by_its_progress_thread() {
    on_every_gpu(Job::new(2).paths([Path::Batched]), |world, device| {
        let window = world.allocate_device(device, LONG)?;
        let epoch = window.lock_all()?;
        world.barrier()?;
        if world.rank() == 0 {
            epoch.put(&pattern(0, LONG), 1, 0)?;
            epoch.flush(1)?;
            epoch.put(&[1], 1, 0)?;
            epoch.flush(1)?;
        } else {
            let start = Instant::now();
            while window.memory().slice(..1)?.to_vec()? != [1] {
                assert!(start.elapsed() < Duration::from_secs(60), "nothing has arrived");
                thread::sleep(Duration::from_millis(1));
            }
            assert_same(&window.memory().to_vec()?[1..], &pattern(0, LONG)[1..], "before the flag");
        }
        Ok(epoch.unlock()?)
    });
}

#[test]
fn scopes_and_requests_take_device_buffers() {
    on_every_gpu(Job::new(2).paths([None, Some(Path::Batched)]), |world, device| {
        let (rank, (left, right)) = (world.rank(), neighbours(world));
        let window = world.create_device(DeviceBuffer::from_slice(device, &pattern(rank, 200))?)?;
        let mut fence = window.fence()?;
        let (mut got, mut host) = (DeviceBuffer::zeroed(device, 50)?, [0; 50]);
        fence.scope(|scope| {
            scope.get(&mut host, left, 50)?;
            scope.get(&mut got, left, 0)?;
            scope.put(window.memory().slice(..50)?, right, 100)
        })?;
        assert_same(&[got.to_vec()?, host.to_vec()].concat(), &pattern(left, 100), "a scope");
        let got = fence.request_put(got, right, 150)?.wait()?;
        fence.next_phase()?;
        let gets = [(got, 100), (DeviceBuffer::zeroed(device, 50)?, 150)]
            .map(|(buffer, offset)| fence.request_get(buffer, right, offset).unwrap());
        for (buffer, owner) in Request::wait_all(gets)?.iter().zip([rank, left]) {
            assert_same(&buffer.to_vec()?, &pattern(owner, 50), "a request");
        }
        Ok(fence.end()?)
    });
}
