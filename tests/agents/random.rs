//! Peers that are killed, stopped and restarted at random, amid transfers both ways and revocations.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use osc_core::{Agent, ErrorKind, Region, Remote, Transfer};
use osc_tests::{seed, soak};

use crate::peer::{Peer, random_pieces};
use crate::{CANARY, whole, with_agent};

const SIZE: usize = 1 << 20;
const PEERS: usize = 3;

/// A peer, and what this process has to do with it.
struct Partner {
    peer: Peer,
    is_stopped: bool,
    /// Its region, and the one here that it keeps using.
    remote: Remote,
    lent: Region,
    /// The transfers with it that have not been waited for, and their region.
    transfers: Vec<Transfer>,
    local: Region,
}

impl Partner {
    fn start(agent: &Agent) -> Result<Self> {
        let (mut peer, lent) = (Peer::start()?, agent.register(vec![2; SIZE])?);
        peer.keep_using(&lent.token())?;
        let (remote, local) =
            (agent.open(&peer.register(SIZE, 3)?)?, agent.register(vec![4; SIZE])?);
        Ok(Self { peer, is_stopped: false, remote, lent, transfers: Vec::new(), local })
    }

    /// Nothing has happened to it but stops, so all must have succeeded.
    fn check(&mut self) -> Result<()> {
        self.peer.resume()?;
        self.is_stopped = false;
        self.transfers.drain(..).try_for_each(|transfer| transfer.wait())?;
        self.remote.confirm()?.wait()?;
        let [_, _, failures, canaries] = self.peer.counts()?;
        ensure!(
            (failures, canaries) == (0, 0),
            "a peer had {failures} failures and {canaries} canaries"
        );
        Ok(())
    }
}

/// Revokes it, and fills its memory with canaries.
fn marked(region: Region) -> Vec<u8> {
    let mut memory = region.revoke();
    memory.fill(CANARY);
    memory
}

#[test]
fn deaths_stops_and_revocations_harm_nobody_else_and_spare_the_canaries() {
    with_agent(|agent| {
        let mut random = fastrand::Rng::with_seed(seed());
        let mut partners = (0..PEERS).map(|_| Partner::start(agent)).collect::<Result<Vec<_>>>()?;
        let (mut revoked, mut cancelled, mut doomed) = (Vec::new(), Vec::new(), Vec::new());
        for step in 1..=150 * soak() {
            // The first is never harmed.
            let which = random.usize(..PEERS);
            let partner = &mut partners[which];
            for _ in 0..random.usize(..3) {
                let start = if random.bool() { Remote::read } else { Remote::write };
                let pieces = random_pieces(&mut random, SIZE);
                partner.transfers.push(start(&partner.remote, &partner.local, pieces, None)?);
            }
            thread::sleep(Duration::from_micros(random.u64(..2000)));
            match random.u8(..10) {
                0 if which != 0 => {
                    let Partner { transfers, lent, local, .. } =
                        std::mem::replace(partner, Partner::start(agent)?);
                    doomed.push((transfers, local));
                    revoked.push(marked(lent));
                }
                1 | 2 if which != 0 => partner.peer.stop().map(|()| partner.is_stopped = true)?,
                3 | 4 => {
                    revoked.push(marked(std::mem::replace(
                        &mut partner.lent,
                        agent.register(vec![2; SIZE])?,
                    )));
                    if !partner.is_stopped {
                        partner.peer.keep_using(&partner.lent.token())?;
                    }
                }
                5 => {
                    partner.transfers.drain(..).for_each(|transfer| _ = transfer.cancel());
                    partner.local.view().write(0, &vec![CANARY; SIZE])?;
                    cancelled.push(std::mem::replace(
                        &mut partner.local,
                        agent.register(vec![4; SIZE])?,
                    ));
                }
                6 | 7 => partner.check()?,
                _ => {}
            }
            partners[0].remote.read(&partners[0].local, whole(8), None)?.wait()?;
            if step % 30 == 0 {
                partners.iter_mut().try_for_each(Partner::check)?;
                let untouched = revoked.drain(..).chain(cancelled.drain(..).map(Region::revoke));
                ensure!(untouched.flatten().all(|byte| byte == CANARY), "a canary is gone");
            }
        }
        for transfer in doomed.iter().flat_map(|(transfers, _)| transfers) {
            ensure!(transfer.wait().err().is_none_or(|it| it.kind() == ErrorKind::PeerFailed));
        }
        Ok(())
    });
}
