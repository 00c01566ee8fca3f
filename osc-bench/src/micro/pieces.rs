//! Lists of scattered pieces, which an agent of rank 0 writes to one of rank 1 while that sleeps.

use anyhow::{Context, Result};
use osc_core::{Agent, Group, Piece, Region};

use crate::case::Case;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

const MOST_PIECES: usize = 10_000;
const MOST_BYTES: usize = 64 << 20;

/// Every other slot of both regions, shuffled, so that no two pieces touch.
fn list(count: usize, len: usize) -> Vec<Piece> {
    let mut slots = Vec::from_iter(0..count);
    slots.sort_by_key(|&slot| crate::programs::mix(slot as u64));
    let piece =
        |(from, to): (&usize, &usize)| Piece { local: 2 * len * from, remote: 2 * len * to, len };
    slots.iter().rev().zip(&slots).map(piece).collect()
}

fn byte_at(offset: usize) -> u8 {
    (offset % 251 + 1) as u8
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    run_on(group, case, (MOST_BYTES / case.size).clamp(1, MOST_PIECES), |agent, bytes, time| {
        let region = agent.register(bytes)?;
        time(&region).map(|()| region.revoke())
    })
}

/// `with_region` registers some bytes, has the lists timed on them, and gives what they have become.
pub fn run_on(
    group: &Group,
    case: &Case,
    count: usize,
    with_region: impl FnOnce(&Agent, Vec<u8>, &mut dyn FnMut(&Region) -> Result<()>) -> Result<Vec<u8>>,
) -> Result<Outcome> {
    let (pieces, rank) = (list(count, case.size), group.rank());
    let is_on_node = group.split_by_node()?.size() == group.size();
    let agent = Agent::builder().network(!is_on_node).start()?;
    let len = if rank < 2 { 2 * case.size * count } else { 0 };
    let bytes = Vec::from_iter((0..len).map(|at| byte_at(at) * u8::from(rank == 0)));

    let (mut laps, mut transport) = (None, None);
    let memory = with_region(&agent, bytes, &mut |region| {
        let token = group.all_gather(&if rank == 1 { region.token() } else { Vec::new() })?;
        if rank == 0 {
            let (remote, stopwatch) = (agent.open(&token)?, Stopwatch::new(case, Pace::Free));
            let write = |_| Ok(remote.write(region, pieces.iter().copied(), None)?.wait()?);
            laps = Some(team::alone(|member| stopwatch.time(member, write))?);
            transport = Some(remote.transport().context("no transfer was made")?.to_owned());
        }
        Ok(group.barrier()?)
    })?;
    let has_arrived = |&Piece { local, remote, len }: &Piece| {
        let expected = (local..local + len).map(byte_at).chain(std::iter::repeat_n(0, len));
        expected.eq(memory[remote..remote + 2 * len].iter().copied())
    };
    let verified = rank != 1 || pieces.iter().all(has_arrived);
    Ok(Outcome { transport, ..Outcome::of_messages(Timing::new(&laps, pieces.len()), verified) })
}
