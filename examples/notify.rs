//! `put_notify`: a token goes around a ring, at one message per hop and with no flush.

use osc_core::World;

const ARRIVED: usize = 0;

/// Run it with `mpirun -n 4 target/debug/examples/notify`.
pub fn main() -> anyhow::Result<()> {
    let world = World::init()?;
    let next = (world.rank() + 1) % world.size();
    let token = world.allocate::<u64>(1)?;

    let epoch = token.lock_all()?;
    let pass_on = || epoch.put_notify(&[token.local().load(0)? + 1], next, 0, ARRIVED);
    for _ in 0..100 {
        if world.rank() == 0 {
            pass_on()?;
        }
        token.wait_notify(ARRIVED, 1, None)?;
        if world.rank() != 0 {
            pass_on()?;
        }
    }
    epoch.unlock()?;

    if world.rank() == 0 {
        println!("the token made {} hops", token.local().load(0)?);
    }
    token.free()?;
    Ok(world.finalize()?)
}
