//! Which way the bytes take, and the life of the staging buffers.

use std::thread;

use anyhow::Result;
use osc_core::device::{Device, DeviceBuffer};
use osc_core::{Layout, Path, World};
use osc_tests::{Job, Transport};

use crate::platform::{Platform, on_every_gpu};
use crate::program::{Allocation, Driver};
use crate::{LONG, assert_same, neighbours, pattern};

/// Puts to the right and gets back, from the device and then from the host, into a window allocated
/// as `how` says. Returns how many batches that took.
fn batches_for_transfers(world: &World, device: Device, how: Allocation) -> Result<u64> {
    let (_, right) = neighbours(world);
    let memory = Driver::of(device)?.allocate(how, LONG)?;
    // SAFETY: the memory is never freed, and nothing else uses it.
    let window = unsafe { world.window().lend_device(memory, LONG) }?;
    let epoch = window.lock_all()?;
    let batches = || world.stats().expect("the job keeps counts").batches;
    let before = batches();

    let (mut buffer, mut host) =
        (DeviceBuffer::from_slice(device, &pattern(0, LONG))?, vec![0; LONG]);
    epoch.put(&buffer, right, 0)?;
    epoch.flush(right)?;
    epoch.get(&mut host, right, 0)?;
    assert_same(&host, &pattern(0, LONG), "from the device");
    epoch.put(&pattern(1, LONG), right, 0)?;
    epoch.flush(right)?;
    epoch.get(&mut buffer, right, 0)?;
    assert_same(&buffer.to_vec()?, &pattern(1, LONG), "from the host");

    let sent = batches() - before;
    epoch.unlock()?;
    window.free()?;
    Ok(sent)
}

#[test]
fn ranks_of_a_node_copy_through_ipc_if_the_memory_allows_it() {
    on_every_gpu(Job::new(2).env("OSC_STATS", "1"), |world, device| {
        assert_eq!(batches_for_transfers(world, device, Allocation::Plain)?, 0);
        assert_ne!(batches_for_transfers(world, device, Allocation::Managed)?, 0);
        Ok(())
    });
}

#[test]
fn memory_that_the_driver_will_not_map_is_staged() {
    for platform in Platform::stand_ins() {
        platform.run(&Job::new(2).env("OSC_STATS", "1"), |world, device| {
            Driver::of(device)?.switch("refuse_mapping")?;
            assert_ne!(batches_for_transfers(world, device, Allocation::Plain)?, 0);
            Ok(())
        });
    }
}

#[test]
fn a_staging_buffer_is_not_reused_before_its_copy_has_read_it() {
    on_every_gpu(Job::new(1), |world, device| {
        // Each chunk is copied from the window at once, so only its upload holds it up.
        let window = world.create(pattern(0, 4 * LONG))?;
        let mut buffer = DeviceBuffer::zeroed(device, 4 * LONG)?;
        // The first get grows the buffers, which the second only reuses.
        for _ in 0..2 {
            window.lock_all()?.get(&mut buffer, 0, 0)?;
            assert_same(&buffer.to_vec()?, &pattern(0, 4 * LONG), "the buffer");
        }
        Ok(())
    });
}

#[test]
fn a_staging_buffer_does_not_grow_under_its_copy() {
    on_every_gpu(Job::new(1), |world, device| {
        // Every block is a chunk, and later ones need more room than the buffers have so far.
        let lens = (0..24).map(|index| 1000 + 1300 * index);
        let blocks: Vec<_> = lens.enumerate().map(|(index, len)| (index * 32_000, len)).collect();
        let (layout, len) = (Layout::indexed(blocks.clone())?, 24 * 32_000);
        let (window, mut buffer) =
            (world.create(pattern(0, len))?, DeviceBuffer::zeroed(device, len)?);
        window.lock_all()?.get_layout(&mut buffer, &layout, 0, 0, &layout)?;
        let (found, wanted) = (buffer.to_vec()?, pattern(0, len));
        for (at, len) in blocks {
            assert_same(&found[at..][..len], &wanted[at..][..len], format_args!("block at {at}"));
        }
        Ok(())
    });
}

#[test]
fn origin_and_owner_each_keep_several_copies_under_way_with_pooled_events() {
    for platform in Platform::stand_ins() {
        platform.run(&Job::new(2).paths([Path::Batched]), |world, device| {
            let (driver, window) = (Driver::of(device)?, world.allocate_device(device, LONG)?);
            let (buffer, mut fence) = (DeviceBuffer::<u64>::zeroed(device, LONG)?, window.fence()?);
            let mut objects = Vec::new();
            for _ in 0..3 {
                if world.rank() == 0 {
                    fence.put(&buffer, 1, 0)?;
                }
                fence.next_phase()?;
                objects.push(driver.count("live_objects")?);
            }
            assert!(driver.count("deepest_queue")? > 1, "one copy at a time");
            assert_eq!(objects, [objects[0]; 3]);
            Ok(fence.end()?)
        });
    }
}

#[test]
fn threads_share_the_pool_and_one_flush_completes_them_all() {
    const THREADS: usize = 4;
    const EACH: usize = 70_001;
    let job = Job::new(2).transports([Transport::Shm]).paths([None, Some(Path::Batched)]);
    on_every_gpu(job, |world, device| {
        let (rank, (left, right)) = (world.rank(), neighbours(world));
        let window = world.allocate_device(device, THREADS * EACH)?;
        let epoch = window.lock_all()?;
        for round in 0..3 {
            let data = |rank| pattern(10 * round + rank, THREADS * EACH);
            let (host, epoch) = (&data(rank), &epoch);
            let buffer = &DeviceBuffer::from_slice(device, host)?;
            // New threads each time, none of which has ever had a context.
            thread::scope(|scope| {
                for start in (0..THREADS).map(|thread| thread * EACH) {
                    scope.spawn(move || {
                        let tail = start + EACH - 100;
                        epoch.put(buffer.slice(start..tail).unwrap(), right, start).unwrap();
                        epoch.put(&host[tail..][..100], right, tail).unwrap();
                    });
                }
            });
            epoch.flush(right)?;
            world.barrier()?;
            assert_same(&window.memory().to_vec()?, &data(left), format_args!("round {round}"));
            world.barrier()?;
        }
        Ok(epoch.unlock()?)
    });
}

#[test]
fn a_thread_keeps_the_context_that_the_program_made_current() {
    on_every_gpu(Job::new(1).paths([Path::Batched]), |world, device| {
        let driver = Driver::of(device)?;
        let use_gpu = || -> Result<()> {
            let before = driver.current()?;
            let window = world.allocate_device(device, 8)?;
            window.lock_all()?.put(&DeviceBuffer::from_slice(device, &[7u64; 8])?, 0, 0)?;
            assert_eq!(window.memory().to_vec()?, [7; 8]);
            window.free()?;
            assert_eq!(driver.current()?, before);
            Ok(())
        };
        use_gpu()?;
        driver.with_current(device.backend().device_count()? - 1, use_gpu)
    });
}
