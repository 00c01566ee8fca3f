//! All-gathers through the bootstrap, which may be the program's own and is not trusted: UCX reads
//! an address without checking it.

use std::thread;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::error::ensure;
use crate::{Bootstrap, Result, wire};

/// The front of every exchange, in every version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preamble {
    magic: u32,
    version: u32,
}

/// Also tells byte orders and pointer widths apart.
const MAGIC: u32 = u32::from_be_bytes([b'o', b's', b'c', usize::BITS as u8]);

/// Which exchange it is. Bytes from any other are refused.
#[derive(Clone, Copy, Hash)]
pub(super) enum Step {
    Whereabouts,
    /// With a number that differs from job to job.
    Contacts(u64),
    Finalize,
}

/// Tells all ranks this one's bytes, or its error, and returns its value with everyone's bytes.
pub(super) fn exchange<T>(
    bootstrap: &mut dyn Bootstrap,
    step: Step,
    own: Result<(T, Vec<u8>)>,
) -> Result<(T, Vec<Vec<u8>>)> {
    let checksum = |rank: usize, outcome: &[u8]| wire::digest((step, rank, outcome));
    let outcome = wire::pack_outcome(own.as_ref().map(|(_, bytes)| &bytes[..]));
    let checked = wire::join(&checksum(bootstrap.rank(), &outcome), &outcome);
    let said = bootstrap
        .all_gather(&wire::join(&Preamble { magic: MAGIC, version: wire::VERSION }, &checked))?;
    let (answers, size) = (said.len(), bootstrap.size());
    ensure!(answers == size, Launcher, "the bootstrap gathered {answers} values from {size} ranks");
    let outcomes = said.iter().enumerate().map(|(rank, bytes)| {
        let mut bytes = &bytes[..];
        if let Some(preamble) = wire::take::<Preamble>(&mut bytes) {
            preamble.check(rank)?;
        }
        ensure!(
            wire::take(&mut bytes) == Some(checksum(rank, bytes)),
            Launcher,
            "the bootstrap's value for rank {rank} is not what that rank gave it in this exchange: \
             it is cut short, altered or out of order"
        );
        Ok(bytes.to_vec())
    });
    let all = wire::unpack_outcomes(outcomes.collect::<Result<_>>()?, "start-up")?;
    Ok((own?.0, all))
}

/// Returns once all ranks have called it for the world that `job` identifies.
///
/// Threads that finalize different worlds share the launcher, and may meet each other's. All then
/// see that and try again, the world with the lowest number first.
pub(super) fn meet_at_end(bootstrap: &mut dyn Bootstrap, job: u64) -> Result<()> {
    let own = job.to_be_bytes();
    loop {
        let ((), all) = exchange(bootstrap, Step::Finalize, Ok(((), own.into())))?;
        if all.iter().all(|other| other[..] == own) {
            return Ok(());
        }
        if all.iter().any(|other| other[..] < own[..]) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Preamble {
    fn check(self, rank: usize) -> Result<()> {
        let Self { magic, version } = self;
        ensure!(magic == MAGIC, Protocol, "rank {rank} has another byte order or pointer width");
        ensure!(
            version == wire::VERSION,
            Protocol,
            "rank {rank} speaks wire version {version} and this rank version {}: build all ranks \
             with the same release of osc",
            wire::VERSION
        );
        Ok(())
    }
}
