//! Accumulates and atomics, which a device window's owner applies.

use std::thread;

use anyhow::Result;
use osc_core::device::DeviceBuffer;
use osc_core::{Layout, Op, Path};
use osc_tests::{Job, Transport};

use crate::platform::on_every_gpu;
use crate::{LONG, assert_same, neighbours, pattern};

#[test]
fn no_update_is_lost_among_ranks_and_threads() {
    const THREADS: usize = 2;
    const ROUNDS: usize = 40;
    const LEN: usize = 3000;
    on_every_gpu(Job::new(3).transports([Transport::Mixed]), |world, device| {
        let window = world.allocate_device::<u64>(device, LEN + 2)?;
        let epoch = window.lock_all()?;
        let work = || -> Result<Vec<u64>> {
            let round = |_| {
                epoch.accumulate(Op::Sum, &[1; LEN], 0, 2)?;
                epoch.accumulate(Op::Sum, &[1], 0, 2 + LEN / 2)?;
                let mut seen = epoch.fetch_op(Op::NoOp, 0, 0, 1)?;
                while let found = epoch.compare_swap(seen, seen + 1, 0, 1)?
                    && found != seen
                {
                    seen = found;
                }
                Ok(epoch.fetch_op(Op::Sum, 1, 0, 0)?)
            };
            (0..ROUNDS).map(round).collect()
        };
        let tickets = thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(work));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
        })?;
        epoch.unlock()?;

        let total = (world.size() * THREADS * ROUNDS) as u64;
        let mut tickets = world.all_gather(&tickets.concat())?;
        tickets.sort_unstable();
        assert_same(&tickets, &Vec::from_iter(0..total), "the tickets");
        if world.rank() == 0 {
            let mut expected = vec![total; LEN + 2];
            expected[2 + LEN / 2] *= 2;
            assert_same(&window.memory().to_vec()?, &expected, "the sums");
        }
        Ok(())
    });
}

#[test]
fn accumulates_keep_their_order_and_touch_only_their_elements() {
    on_every_gpu(Job::new(2).paths([None, Some(Path::Native)]), |world, device| {
        let (_, right) = neighbours(world);
        let mut expected = pattern(0, LONG);
        let window = world.create_device(DeviceBuffer::from_slice(device, &expected)?)?;
        let epoch = window.lock_all()?;

        let (data, mut old) = (pattern(1, LONG - 1), vec![0; LONG - 1]);
        epoch.get_accumulate(Op::BitXor, &data, &mut old, right, 1)?;
        assert_same(&old, &expected[1..], "the old values");
        expected[1..].iter_mut().zip(&data).for_each(|(element, operand)| *element ^= operand);

        for step in 1..100 {
            epoch.accumulate(Op::Product, &[3], right, 5)?;
            epoch.accumulate(Op::Sum, &[step], right, 5)?;
            expected[5] = expected[5].wrapping_mul(3).wrapping_add(step);
        }
        assert_eq!(epoch.fetch_op(Op::NoOp, 0, right, 5)?, expected[5]);

        // Blocks with gaps between them, and blocks that overlap.
        for stride in [5, 1, 0] {
            let (origin, target) = (Layout::contiguous(100), Layout::strided(50, 2, stride)?);
            epoch.accumulate_layout(Op::Sum, &data, &origin, right, 10, &target)?;
            (0..100).for_each(|index| expected[10 + index / 2 * stride + index % 2] += data[index]);
        }
        epoch.unlock()?;
        world.barrier()?;
        assert_same(&window.memory().to_vec()?, &expected, "the window");
        Ok(())
    });
}
