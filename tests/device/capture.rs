//! Going on while a thread of the program captures a graph.

use std::thread;

use osc_core::device::{After, DeviceBuffer};
use osc_core::{Agent, ErrorKind, Op, Path, Piece};
use osc_tests::Job;

use crate::platform::{on_every_gpu, on_stand_ins};
use crate::program::{Allocation, Driver};
use crate::{LONG, assert_same, neighbours, pattern};

#[test]
fn a_capture_and_the_library_leave_each_other_alone() {
    on_every_gpu(Job::new(2).paths([None, Some(Path::Batched)]), |world, device| {
        let (driver, (left, right)) = (Driver::of(device)?, neighbours(world));
        let work = || {
            let window = world.allocate_device::<u64>(device, LONG)?;
            let fence = window.fence()?;
            fence.put(
                &DeviceBuffer::from_slice(device, &pattern(world.rank(), LONG))?,
                right,
                0,
            )?;
            fence.flush(right)?;
            fence.accumulate(Op::Sum, &[0], right, 0)?;
            fence.end()?;
            assert_same(&window.memory().to_vec()?, &pattern(left, LONG), "the window");

            let agent = Agent::new()?;
            let region = agent.register_device(window.free()?.unwrap())?;
            let piece = Piece { local: 8, remote: 0, len: 8 };
            agent.open(&region.token())?.write(&region, [piece], None)?.wait()?;
            assert_eq!(region.revoke().to_vec()?[0], pattern(left, 2)[1]);
            anyhow::Ok(())
        };
        driver.capturing(driver.stream()?, || {
            thread::scope(|scope| scope.spawn(work).join().unwrap())?;
            work()
        })
    });
}

#[test]
fn a_stream_that_is_being_captured_is_refused() {
    on_every_gpu(Job::new(1), |world, device| {
        let (driver, window) = (Driver::of(device)?, world.allocate_device::<u64>(device, 8)?);
        let (stream, epoch, buffer) =
            (driver.stream()?, window.lock_all()?, DeviceBuffer::zeroed(device, 8)?);
        let request = epoch.request_put(DeviceBuffer::zeroed(device, 8)?, 0, 0)?;
        driver.capturing(stream, || {
            for refused in
                [epoch.put(&After { stream, buffer: &*buffer }, 0, 0), stream.wait_for(&request)]
            {
                let error = refused.unwrap_err();
                assert!(
                    error.kind() == ErrorKind::Device && error.to_string().contains("captured"),
                    "{error}"
                );
            }
            Ok(())
        })?;
        Ok(request.wait().map(drop)?)
    });
}

#[test]
fn the_programs_own_calls_are_as_strict_after_one_of_the_librarys() {
    on_stand_ins(Job::new(1), |_, device| {
        let driver = Driver::of(device)?;
        let captured = driver.capturing(driver.stream()?, || {
            DeviceBuffer::<u64>::zeroed(device, 8)?;
            assert!(driver.allocate(Allocation::Plain, 1).is_err());
            Ok(())
        });
        assert!(captured.unwrap_err().to_string().contains("EndCapture returned 901"));
        Ok(())
    });
}
