//! `lock_all`: the threads of all ranks fill one histogram, whose bins are spread over the ranks.

use std::thread;

use osc_core::{Op, World};

const BINS_PER_RANK: usize = 16;

/// Run it with `mpirun -n 4 target/debug/examples/threads`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let histogram = world.allocate::<u64>(BINS_PER_RANK)?;
    let bins = BINS_PER_RANK * world.size();

    let epoch = histogram.lock_all()?;
    let count_samples = || {
        (0..1000).try_for_each(|sample| {
            let bin = sample * sample % bins;
            epoch.accumulate(Op::Sum, &[1], bin / BINS_PER_RANK, bin % BINS_PER_RANK)
        })
    };
    thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(count_samples));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    // This completes the operations of all four threads, although they have ended.
    epoch.unlock()?;
    world.barrier()?;

    let mut samples = [histogram.local().to_vec().iter().sum::<u64>()];
    world.all_reduce(Op::Sum, &mut samples)?;
    if world.rank() == 0 {
        println!("the histogram counts {} samples", samples[0]);
    }
    histogram.free()?;
    Ok(world.finalize()?)
}
