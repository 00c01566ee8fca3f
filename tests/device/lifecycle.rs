//! What finalize releases, what it leaves alone, and the ways to end without it.

use std::mem;
use std::sync::Mutex;

use anyhow::Result;
use osc_core::device::{Device, DeviceBuffer, DeviceWindow};
use osc_core::{ErrorKind, Op, World};
use osc_tests::{Job, Launcher, Outcome};

use crate::platform::Platform;
use crate::program::{Allocation, Driver};
use crate::{LONG, assert_same, neighbours, pattern};

/// Has the library make one of everything: a mapping, an origin's buffers and an owner's.
fn used_window(world: &World, device: Device) -> Result<DeviceWindow<u64>> {
    let (left, right) = neighbours(world);
    let window = world.allocate_device(device, LONG)?;
    let mut fence = window.fence()?;
    fence.put(&DeviceBuffer::from_slice(device, &pattern(world.rank(), LONG))?, right, 0)?;
    fence.next_phase()?;
    fence.accumulate(Op::Sum, &[0], right, 0)?;
    fence.end()?;
    assert_same(&window.memory().to_vec()?, &pattern(left, LONG), "the window");
    Ok(window)
}

#[test]
fn the_programs_device_memory_and_a_second_init_work_after_finalize() {
    for platform in Platform::all() {
        let body = || {
            let device = platform.device()?;
            let mut buffer = DeviceBuffer::from_slice(device, &pattern(0, 100))?;
            for round in 0..2 {
                let world = World::init()?;
                used_window(&world, device)?.free()?;
                let (left, _) = neighbours(&world);
                let unfreed = used_window(&world, device)?;
                world.finalize()?;

                assert_same(&buffer.to_vec()?, &pattern(round, 100), "the program's buffer");
                buffer.write(0, &pattern(round + 1, 100))?;
                assert_same(&unfreed.memory().to_vec()?, &pattern(left, LONG), "a closed window");
                assert_eq!(unfreed.lock_all().unwrap_err().kind(), ErrorKind::Finalized);
            }
            Driver::of(device)?.allocate(Allocation::Plain, 1).map(drop)
        };
        platform.adopt(&Job::new(2)).launch(body, Outcome::assert_success);
    }
}

#[test]
fn finalize_releases_every_stream_event_buffer_and_mapping() {
    for platform in Platform::stand_ins() {
        let body = || {
            let (world, device) = (World::init()?, platform.device()?);
            // This runs after the library's own callback, and needs all of it again.
            let group = world.duplicate()?;
            world.on_finalize(move || {
                let window = group.allocate_device::<u64>(device, 8).unwrap();
                let buffer = DeviceBuffer::zeroed(device, 8).unwrap();
                window.lock_all().unwrap().put(&buffer, 1 - group.rank(), 0).unwrap();
            });
            used_window(&world, device)?.free()?;
            let _unfreed = used_window(&world, device)?;
            let live = || Driver::of(device)?.count("live_objects");
            assert_ne!(live()?, 0);
            world.finalize()?;
            assert_eq!(live()?, 0);
            Ok(())
        };
        platform.adopt(&Job::new(2)).launch(body, Outcome::assert_success);
    }
}

#[test]
fn nothing_calls_a_driver_that_the_exit_of_the_process_has_shut_down() {
    static KEPT: Mutex<Option<(World, DeviceWindow<u64>)>> = Mutex::new(None);
    extern "C" fn end() {
        let (world, window) = KEPT.lock().unwrap().take().unwrap();
        drop((world, window));
    }
    for platform in Platform::all() {
        for by_exit_handler in [false, true] {
            let body = || {
                // Handlers run newest first, so this one and the library's follow the driver's.
                let world = World::init()?;
                if by_exit_handler {
                    // SAFETY: it takes no arguments, and a panic in it aborts.
                    unsafe { libc::atexit(end) };
                }
                let window = used_window(&world, platform.device()?)?;
                match by_exit_handler {
                    true => *KEPT.lock().unwrap() = Some((world, window)),
                    false => mem::forget((world, window)),
                }
                Ok(())
            };
            platform
                .adopt(&Job::new(1).launcher(Launcher::None))
                .launch(body, Outcome::assert_success);
        }
    }
}
