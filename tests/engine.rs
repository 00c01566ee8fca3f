//! Each way to synchronise moves data on every path and transport.

use osc_core::{Layout, LockKind, Op, Window, World};
use osc_tests::Job;

const LEN: usize = 100_000;

fn pattern(rank: usize, round: u64) -> Vec<u64> {
    (0..LEN as u64).map(|index| index ^ (rank as u64) << 32 ^ round << 48).collect()
}

fn exercise(world: &World, window: &Window<u64>) -> anyhow::Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    let epoch = window.lock_all()?;
    epoch.put(&pattern(rank, 1), right, 0)?;
    epoch.flush(right)?;
    let mut back = vec![0; LEN];
    epoch.get(&mut back, right, 0)?;
    assert!(back == pattern(rank, 1));
    let mut column = [0; 100];
    epoch.get_layout(
        &mut column,
        &Layout::contiguous(100),
        right,
        3,
        &Layout::strided(100, 1, 7)?,
    )?;
    assert!(column.iter().eq(back[3..].iter().step_by(7).take(100)));
    epoch.unlock()?;

    let mut fence = window.fence()?;
    fence.put(&pattern(rank, 2), right, 0)?;
    fence.next_phase()?;
    fence.accumulate(Op::BitXor, &pattern(rank, 2), right, 0)?;
    fence.end()?;
    assert!(window.local().to_vec() == vec![0; LEN]);

    let (access, exposure) = (window.start(&[right])?, window.post(&[left])?);
    access.put_notify(&[7], right, 1, 5)?;
    access.complete()?;
    exposure.wait()?;
    assert!(window.test_notify(5, 1)?);
    assert_eq!(window.local().load(1)?, 7);

    world.barrier()?;
    for _ in 0..50 {
        let lock = window.lock(0, LockKind::Exclusive)?;
        let mut count = [0];
        lock.get(&mut count, 0, 0)?;
        lock.put(&[count[0] + 1], 0, 0)?;
        lock.unlock()?;
    }
    world.barrier()?;
    assert_eq!(window.lock(0, LockKind::Shared)?.fetch_op(Op::NoOp, 0, 0, 0)?, 50 * size as u64);
    Ok(())
}

#[test]
fn every_kind_of_epoch_moves_data_in_allocated_and_created_windows() {
    Job::new(3).everywhere().run(|world| {
        for window in [world.allocate(LEN)?, world.create(vec![0; LEN])?] {
            exercise(world, &window)?;
            window.free()?;
        }
        Ok(())
    });
}
