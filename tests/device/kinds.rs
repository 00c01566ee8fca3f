//! Telling the kinds of memory apart, and using each as a buffer and as a window.

use std::fs;

use osc_core::World;
use osc_core::device::{Backend, DeviceSlice, MemoryKind, classify};
use osc_tests::{Job, Outcome};

use crate::platform::{Platform, on_every_gpu};
use crate::program::{Allocation, Driver};
use crate::{LONG, assert_same, neighbours, pattern};

#[test]
fn each_kind_of_memory_is_told_from_the_others() {
    on_every_gpu(Job::new(2), |_, device| {
        let driver = Driver::of(device)?;
        let own =
            if device.backend() == Backend::Cuda { MemoryKind::Cuda } else { MemoryKind::Rocm };
        for how in driver.allocations() {
            let wanted = match how {
                Allocation::Plain => (own, Some(device), true),
                Allocation::Pooled => (own, Some(device), false),
                Allocation::Managed => (MemoryKind::Managed, Some(device), false),
                Allocation::Pinned | Allocation::Locked => (MemoryKind::Pinned, None, false),
            };
            let memory = driver.allocate(how, 1000)?;
            for pointer in [memory, memory.wrapping_add(999)] {
                let info = classify(pointer)?;
                assert_eq!((info.kind(), info.device(), info.supports_ipc()), wanted, "{how:?}");
            }
        }
        for pointer in [&7u8, &*Box::new(7), std::ptr::null()] {
            let info = classify(pointer)?;
            assert_eq!(
                (info.kind(), info.device(), info.supports_ipc()),
                (MemoryKind::Host, None, false)
            );
        }
        assert_eq!(driver.last_error()?, 0, "asking left an error for the program to find");
        Ok(())
    });
}

#[test]
fn every_kind_of_memory_works_as_a_buffer_and_as_a_window() {
    const MARGIN: usize = 33;
    on_every_gpu(Job::new(2), |world, device| {
        let (driver, (left, right)) = (Driver::of(device)?, neighbours(world));
        let buffers = driver.allocations().map(|how| Ok((how, driver.allocate(how, LONG)?)));
        let buffers = buffers.collect::<anyhow::Result<Vec<_>>>()?;
        for exposed in driver.allocations() {
            let memory = driver.allocate(exposed, MARGIN + LONG)?.wrapping_add(MARGIN);
            // SAFETY: the memory is never freed, and nothing else uses it.
            let window = unsafe { world.window().lend_device(memory, LONG) }?;
            let mut fence = window.fence()?;
            for (round, &(how, buffer)) in buffers.iter().enumerate() {
                let data = |rank| pattern(10 * round + rank, LONG);
                // SAFETY: as above.
                let buffer = unsafe { DeviceSlice::from_raw_parts_mut(buffer, LONG) };
                buffer.write(0, &data(world.rank()))?;
                fence.put(buffer, right, 0)?;
                fence.next_phase()?;
                let what = format!("{how:?} buffer, {exposed:?} window");
                assert_same(&window.memory().to_vec()?, &data(left), &what);
                fence.get(buffer, world.rank(), 0)?;
                assert_same(&buffer.to_vec()?, &data(left), &what);
                fence.next_phase()?;
            }
            fence.end()?;
            assert!(window.free()?.is_none());
        }
        Ok(())
    });
}

#[test]
fn a_program_that_uses_host_memory_alone_loads_no_driver() {
    let is_loaded = || -> anyhow::Result<_> {
        let maps = fs::read_to_string("/proc/self/maps")?;
        Ok(maps.contains("libcuda.so") || maps.contains("libamdhip64"))
    };
    for platform in Platform::all() {
        let body = || {
            let world = World::init()?;
            // A UCX with GPU support loads one by itself.
            let before = is_loaded()?;
            let window = world.create(vec![0u64; 8])?;
            window.lock_all()?.put(&[1], 0, 0)?;
            assert_eq!(classify(window.local().as_ptr())?.kind(), MemoryKind::Host);
            assert_eq!(is_loaded()?, before);

            // One that comes later is noticed.
            let device = platform.device()?;
            assert!(is_loaded()?);
            let memory = Driver::of(device)?.allocate(Allocation::Plain, 1)?;
            assert_eq!(classify(memory)?.device(), Some(device));
            Ok(world.finalize()?)
        };
        platform.adopt(&Job::new(1)).launch(body, Outcome::assert_success);
    }
}
