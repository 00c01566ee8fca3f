//! Exchanges through the launcher, in which a rank reads O(log P) values besides those it asks for.
//!
//! The launcher may be the program's own bootstrap, and is not trusted: UCX reads an address without
//! checking it. So every value has a checksum.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Duration;

use crate::error::ensure;
use crate::sys::launcher::{self, Launcher};
use crate::{Result, wire};

/// This and the wire version are the front of every exchange, in every version. It also tells byte
/// orders and pointer widths apart.
const MAGIC: u32 = u32::from_be_bytes([b'o', b's', b'c', usize::BITS as u8]);

/// Which exchange it is. Bytes from any other are refused.
#[derive(Clone, Copy, Hash)]
pub(super) enum Step {
    Location,
    /// These two have a number that differs from job to job.
    Mapping(u64),
    Contacts(u64),
    Finalize,
}

/// What a rank brings to an exchange.
pub(super) struct Offer<T, const N: usize> {
    /// Stays here.
    pub kept: T,
    /// Every rank learns the greatest of each.
    pub numbers: [u64; N],
    /// For the ranks that ask.
    pub bytes: Vec<u8>,
}

/// What an exchange gives: what was kept, the greatest numbers, and the bytes asked for, by rank.
pub(super) type Exchanged<T, const N: usize> = (T, [u64; N], BTreeMap<usize, Vec<u8>>);

/// Makes an exchange in which this rank asks for the bytes of `wanted`. If any rank brings an error
/// instead of an offer, all get that of the lowest one.
///
/// The numbers and the error spread as in a dissemination barrier, of the launcher's fan-in.
pub(super) fn exchange<T, const N: usize>(
    launcher: &mut Launcher,
    step: Step,
    own: Result<Offer<T, N>>,
    wanted: &[usize],
) -> Result<Exchanged<T, N>> {
    let ((rank, size, _), fan_in) = (launcher.identity(), launcher.fan_in());
    let mut numbers = own.as_ref().map_or([0; N], |offer| offer.numbers);
    // The first rank that is known to have failed, or `u64::MAX`, and its error or this one's bytes.
    let mut failed = if own.is_ok() { u64::MAX } else { rank as u64 };
    let mut outcome = wire::pack_outcome(own.as_ref().map(|offer| &offer.bytes[..]));
    let (mut values, mut distance) = (BTreeMap::new(), 1);
    loop {
        let partners =
            (0..size).step_by(distance).take(fan_in).map(|back| (rank + size - back) % size);
        let asked = if distance == 1 { wanted } else { &[] };
        let ranks = Vec::from_iter(BTreeSet::from_iter(partners.chain(asked.iter().copied())));
        let mine = wire::join(&numbers, &wire::join(&failed, &outcome));
        if failed == u64::MAX {
            outcome.clear();
        }
        let traded = trade(launcher, (step, distance), &mine, &ranks);
        if traded.is_err() && size > fan_in {
            // The ranks that have not read the bad value wait for this one in the next round.
            launcher::abandon();
        }
        for (other, value) in traded? {
            let (theirs, rest) = wire::split::<[u64; N]>(&value, other)?;
            let (their_failed, rest) = wire::split::<u64>(rest, other)?;
            numbers = std::array::from_fn(|at| numbers[at].max(theirs[at]));
            if their_failed < failed {
                (failed, outcome) = (their_failed, rest.to_vec());
            } else if distance == 1 {
                values.insert(other, rest.get(1..).unwrap_or_default().to_vec());
            }
        }
        distance *= fan_in;
        if distance >= size {
            break;
        }
    }
    if failed != u64::MAX {
        wire::unpack_outcome(&outcome, failed as usize, || "start-up".into())?;
    }
    Ok((own?.kept, numbers, values))
}

/// One round: publishes `mine`, waits for all ranks, and returns the checked values of `ranks`.
fn trade(
    launcher: &mut Launcher,
    round: (Step, usize),
    mine: &[u8],
    ranks: &[usize],
) -> Result<Vec<(usize, Vec<u8>)>> {
    let checksum = |rank: usize, bytes: &[u8]| wire::digest((round, rank, bytes));
    let checked = wire::join(&checksum(launcher.identity().0, mine), mine);
    let said = launcher.exchange(&wire::join(&[MAGIC, wire::VERSION], &checked), ranks)?;
    let values = ranks.iter().zip(said).map(|(&rank, bytes)| {
        let mut bytes = &bytes[..];
        if let Some([magic, version]) = wire::take::<[u32; 2]>(&mut bytes) {
            ensure!(
                magic == MAGIC,
                Protocol,
                "rank {rank} has another byte order or pointer width"
            );
            ensure!(
                version == wire::VERSION,
                Protocol,
                "rank {rank} speaks wire version {version} and this rank version {}: build all \
                 ranks with the same release of osc",
                wire::VERSION
            );
        }
        ensure!(
            wire::take(&mut bytes) == Some(checksum(rank, bytes)),
            Launcher,
            "the bootstrap's value for rank {rank} is not what that rank gave it in this exchange: \
             it is cut short, altered or out of order"
        );
        Ok((rank, bytes.to_vec()))
    });
    values.collect()
}

/// Returns once all ranks have called it for the world that `job` identifies.
///
/// For a process's only world that is the launcher's barrier. Threads that finalize several worlds
/// may meet each other's. All then see that and try again, the world with the lowest number first.
pub(super) fn meet_at_end(launcher: &mut Launcher, job: u64) -> Result<()> {
    loop {
        let mut worlds = launcher.lock();
        let [highest, lowest] = if worlds.as_deref().is_none_or(|&count| count == 1) {
            trade(launcher, (Step::Finalize, 0), &[], &[]).map(|_| [job; 2])?
        } else {
            let offer = Offer { kept: (), numbers: [job, !job], bytes: Vec::new() };
            exchange(launcher, Step::Finalize, Ok(offer), &[]).map(|(_, it, _)| [it[0], !it[1]])?
        };
        if highest == lowest {
            worlds.iter_mut().for_each(|count| **count -= 1);
            return Ok(());
        }
        drop(worlds);
        if lowest < job {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
