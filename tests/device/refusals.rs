//! Bad input, missing drivers and failing devices.

use std::fmt::Debug;
use std::fs;

use osc_core::device::{Backend, Device, DeviceBuffer};
use osc_core::raw::{Flavor, Operation, Shape};
use osc_core::{ErrorKind, Path, World};
use osc_tests::{Job, Launcher, Outcome};

use crate::platform::{Platform, on_every_gpu, search_first};
use crate::program::Driver;
use crate::{LONG, assert_same, neighbours, pattern};

#[track_caller]
fn assert_refused<T: Debug>(result: osc_core::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_driver_that_cannot_be_loaded_is_an_error_that_names_it() {
    // Files that are no libraries hide any driver that this machine has.
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so.1", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"] {
        fs::write(folder.path().join(name), "").unwrap();
    }
    search_first(Job::new(1), folder.path()).run(|world| {
        for (backend, name) in [(Backend::Cuda, "libcuda.so"), (Backend::Rocm, "libamdhip64.so")] {
            assert_refused(Device::new(backend, 0), ErrorKind::Device, name);
        }
        Ok(world.create(vec![0u8; 8])?.free().map(drop)?)
    });
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    on_every_gpu(Job::new(2).paths([None, Some(Path::Batched)]), |world, device| {
        let (_, right) = neighbours(world);
        assert_refused(Device::new(device.backend(), 999), ErrorKind::Device, "no GPU 999");
        assert_refused(
            DeviceBuffer::<u64>::zeroed(device, usize::MAX),
            ErrorKind::Resource,
            "elements",
        );
        let too_much = if world.rank() == 1 { 1 << 50 } else { 1 };
        assert_refused(
            world.allocate_device::<u8>(device, too_much),
            ErrorKind::Device,
            "on rank 1",
        );

        let mut buffer = DeviceBuffer::from_slice(device, &pattern(0, LONG))?;
        assert_refused(buffer.slice(1..=LONG), ErrorKind::Range, "outside a buffer");
        assert_refused(buffer.write(LONG - 1, &[1, 2]), ErrorKind::Range, "outside a buffer");
        // SAFETY: the window is refused, so nothing is lent.
        let too_long = unsafe { world.window().lend_device(buffer.as_ptr(), 1 << 30) };
        assert_refused(too_long, ErrorKind::Argument, "bytes at");

        let window = world.allocate_device::<u64>(device, LONG)?;
        let epoch = window.lock_all()?;
        assert_refused(epoch.put(&buffer, right, 1), ErrorKind::Range, "outside rank");
        assert_refused(epoch.get(&mut buffer, right, 1), ErrorKind::Range, "outside rank");
        assert_refused(epoch.put(&buffer, 2, 0), ErrorKind::Rank, "rank 2");
        assert_refused(epoch.view(world.rank()), ErrorKind::Flavor, "not mapped");
        epoch.unlock()?;

        // SAFETY: nothing is lent or attached, and the buffer is as long as the put.
        unsafe {
            let dynamic = world.window().raw(Flavor::Dynamic, 1)?;
            assert_refused(
                dynamic.attach(0, buffer.as_ptr().cast(), 8),
                ErrorKind::Attach,
                "GPU memory",
            );
            let put = Operation::put(buffer.as_ptr().cast()).in_any_memory();
            assert_refused(
                dynamic.issue(put, Shape::Contiguous(8), right, 0),
                ErrorKind::Sync,
                "epoch",
            );
        }
        let dynamic = world.dynamic::<u64>()?;
        let region = world.all_gather(&[dynamic.attach(vec![1; LONG - 1])?])?[right];
        let missed = dynamic.lock_all()?.get(&mut buffer, right, region);
        assert_refused(missed, ErrorKind::Range, "not within one region");

        world.barrier()?;
        assert_same(&window.memory().to_vec()?, &vec![0; LONG], "the window");
        assert_same(&buffer.to_vec()?, &pattern(0, LONG), "the buffer");
        Ok(())
    });
}

#[test]
fn a_device_that_fails_at_the_origin_fails_that_operation_alone() {
    for platform in Platform::stand_ins() {
        platform.run(&Job::new(1), |world, device| {
            let (window, mut buffer) = (world.allocate(LONG)?, DeviceBuffer::zeroed(device, LONG)?);
            let epoch = window.lock_all()?;
            Driver::of(device)?.switch("break")?;
            assert_refused(epoch.put(&buffer, 0, 0), ErrorKind::Device, "FAULT");
            assert_refused(epoch.get(&mut buffer, 0, 0), ErrorKind::Device, "FAULT");
            Ok(epoch.put(&[1u64], 0, 0)?)
        });
    }
}

#[test]
fn a_device_that_fails_under_a_window_ends_the_job_with_an_error() {
    for platform in Platform::stand_ins() {
        let body = || {
            let (world, device) = (World::init()?, platform.device()?);
            let window = world.allocate_device(device, 8)?;
            let epoch = window.lock_all()?;
            if world.rank() == 1 {
                Driver::of(device)?.switch("break")?;
            }
            let outcome = world.barrier().and_then(|()| {
                epoch.put(&[1u64], 1, 0)?;
                epoch.flush(1)
            });
            assert_refused(
                outcome,
                ErrorKind::PeerFailed,
                "rank 1 could not reach its window's GPU",
            );
            Ok(())
        };
        let all_finish = |it: &Outcome| assert!(it.ranks.iter().all(|rank| rank.finished));
        platform.adopt(&Job::new(2).launcher(Launcher::Spawner)).launch(body, all_finish);
    }
}
