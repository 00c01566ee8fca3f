//! Four threads of each rank write to the next rank's memory, and all ranks draw a ticket.

use osc_core::{Op, World};

/// Runs on every rank.
pub fn main() -> osc_core::Result<()> {
    let world = World::init()?; // under mpirun, mpiexec or srun, or alone as one rank
    let window = world.allocate::<u64>(1024)?; // zeroed, on every rank
    let next = (world.rank() + 1) % world.size();

    let epoch = window.lock_all()?;
    std::thread::scope(|threads| {
        let epoch = &epoch;
        let put = |t: usize| threads.spawn(move || epoch.put(&[t as u64; 8], next, 8 * t));
        let running: Vec<_> = (0..4).map(put).collect();
        running.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    epoch.flush(next)?; // completes all four threads' puts
    let ticket = epoch.fetch_op(Op::Sum, 1, 0, 1023)?;
    epoch.unlock()?;

    world.barrier()?;
    assert_eq!(window.local().load(24)?, 3);
    println!("rank {} of {} drew ticket {ticket}", world.rank(), world.size());

    window.free()?;
    Ok(world.finalize()?)
}
