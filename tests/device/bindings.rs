//! The raw interface, as a binding to another language uses it.

use osc_core::device::{DeviceBuffer, DeviceSlice};
use osc_core::raw::{Flavor, Kernel, Layouts, Operation, Scalar, Shape};
use osc_core::{Layout, Op, Path};
use osc_tests::Job;

use crate::platform::on_every_gpu;
use crate::program::{Allocation, Driver};
use crate::{assert_same, neighbours, pattern};

#[test]
fn raw_operations_take_each_buffer_from_either_memory() {
    const LEN: usize = 150_001;
    on_every_gpu(Job::new(2).paths([None, Some(Path::Batched)]), |world, device| {
        let (driver, (_, right)) = (Driver::of(device)?, neighbours(world));
        // Rank 0 lends device memory and rank 1 the host's.
        let kinds = [Allocation::Plain, Allocation::Locked];
        let memory = driver.allocate(kinds[world.rank()], LEN)?;
        // SAFETY: none of this test's memory is ever freed.
        let window = unsafe { world.window().raw(Flavor::Lend(memory.cast(), 8 * LEN), 8) }?;
        assert_eq!(window.memory(world.rank())?.is_some(), world.rank() == 1);
        window.lock_all()?;
        let issue = |operation: Operation, shape| {
            // SAFETY: the buffers are long enough, and left alone until the flush.
            unsafe { window.issue(operation.in_any_memory(), shape, right, 0) }?;
            window.flush(right)
        };
        let buffer = |how| {
            // SAFETY: the memory is never freed, and nothing else uses it.
            driver.allocate(how, LEN).map(|it| unsafe { DeviceSlice::from_raw_parts_mut(it, LEN) })
        };
        let (sum, all) = (Kernel::new(Scalar::U64, Op::Sum)?, Shape::Contiguous(8 * LEN));
        let times = |factor: u64| Vec::from_iter(pattern(0, LEN).into_iter().map(|it| it * factor));
        for (from, to) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))) {
            let (source, result, what) =
                (buffer(from)?, buffer(to)?, format!("{from:?} to {to:?}"));
            let (from, to) = (source.as_ptr().cast::<u8>(), result.as_ptr().cast::<u8>());
            source.write(0, &times(1))?;
            issue(Operation::put(from), all)?;
            issue(Operation::accumulate(sum, from), all)?;
            issue(Operation::get_accumulate(sum, from, to), all)?;
            assert_same(&result.to_vec()?, &times(2), &what);
            issue(Operation::get(to), all)?;
            assert_same(&result.to_vec()?, &times(3), &what);

            source.write(0, &[times(3)[0], 42])?;
            let swap = Operation::get_accumulate(Kernel::compare_swap(Scalar::U64), from, to);
            for old in [times(3)[0], 42] {
                issue(swap, Shape::Contiguous(8))?;
                assert_eq!(result.slice(..1)?.to_vec()?, [old], "{what}");
            }
        }
        window.unlock_all()?;
        Ok(window.free()?)
    });
}

#[test]
fn a_layout_may_give_absolute_addresses_from_a_null_buffer() {
    on_every_gpu(Job::new(1), |world, device| {
        let buffer = DeviceBuffer::from_slice(device, &pattern(0, 4))?;
        // SAFETY: no memory is lent.
        let window = unsafe { world.window().raw(Flavor::Allocate(32), 1) }?;
        let (origin, target) =
            (Layout::indexed([(buffer.as_ptr().addr(), 32)])?, Layout::contiguous(32));
        let mut back = [0u64; 4];
        window.lock_all()?;
        // SAFETY: the layout is the buffer, and `back` is as long.
        unsafe {
            let put = Operation::put(std::ptr::null()).in_any_memory();
            window.request(put, Shape::Layouts(&Layouts::new(&origin, &target)), 0, 0)?.wait()?;
            window.flush(0)?;
            window.execute(
                Operation::get(back.as_mut_ptr().cast()),
                Shape::Contiguous(32),
                0,
                0,
            )?;
        }
        assert_same(&back, &pattern(0, 4), "the window");
        Ok(window.unlock_all()?)
    });
}
