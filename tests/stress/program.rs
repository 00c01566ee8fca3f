//! A random program of all epochs, threads and operations, against a sequential model.
//!
//! In each phase every thread of every rank owns one slot at each target, and the slots change
//! hands between phases. So the outcome does not depend on timing, and each rank can work it out
//! by playing everyone's steps in turn. One more slot takes sums from all threads at once.

use anyhow::{Context, Result};
use fastrand::Rng;
use osc_core::{Epoch, LockKind, Op, World};
use osc_tests::{Arena, Config, Flavor, on_threads, same};

use crate::steps::{Link, Slot};
use crate::{job, length, rng, rounds};

const THREADS: usize = 4;
/// The elements in a slot: more than a stripe, a batch on shared memory, or a bulk copy takes.
const SLOT: usize = 2_500;

#[derive(Clone, Copy, Debug)]
enum Kind {
    LockAll,
    Locks,
    Fence,
    PostStart,
}

const KINDS: [Kind; 4] = [Kind::LockAll, Kind::Locks, Kind::Fence, Kind::PostStart];

struct Phase<'a> {
    arena: &'a Arena<u64>,
    key: u64,
    kind: Kind,
    ranks: usize,
}

/// Every rank's elements.
type Model = Vec<Vec<u64>>;

impl Phase<'_> {
    fn threads(&self, origin: usize) -> usize {
        rng((self.key, "threads", origin)).usize(1..=THREADS)
    }

    fn targets(&self, origin: usize) -> Vec<usize> {
        let mut rng = rng((self.key, "targets", origin));
        (0..self.ranks).filter(|_| rng.u8(..4) != 0).collect()
    }

    /// Plays one thread's part on `model`, and in the window too if `real`. `epoch` is `None` if
    /// the thread takes locks of its own.
    fn play(
        &self,
        (origin, thread): (usize, usize),
        model: &mut Model,
        real: bool,
        epoch: Option<&Epoch<u64>>,
    ) -> Result<()> {
        let mut rng = rng((self.key, "steps", origin, thread));
        let slots = self.ranks * THREADS;
        let start = (origin * THREADS + thread + self.key as usize % slots) % slots * SLOT;
        let mut targets = self.targets(origin);
        rng.shuffle(&mut targets);
        for target in targets {
            let kind = if rng.bool() { LockKind::Shared } else { LockKind::Exclusive };
            let eager = rng.bool();
            let lock = match (real, epoch) {
                (true, None) => Some(self.lock(target, kind, eager)?),
                _ => None,
            };
            let epoch = epoch.or(lock.as_deref());
            let link = epoch.map(|epoch| Link { epoch, target, base: self.arena.at(start) });
            let mut slot = Slot::new(&mut model[target][start..][..SLOT], link);
            for step in 0..rng.usize(..12) {
                slot.step(&mut rng).with_context(|| format!("in step {step} on rank {target}"))?;
            }
            self.add_to_sums(&mut rng, &mut model[target], epoch, target)?;
        }
        Ok(())
    }

    fn lock(&self, target: usize, kind: LockKind, eager: bool) -> Result<osc_core::Lock<'_, u64>> {
        let tried = if eager { self.arena.try_lock(target, kind)? } else { None };
        Ok(tried.map_or_else(|| self.arena.lock(target, kind), Ok)?)
    }

    fn add_to_sums(
        &self,
        rng: &mut Rng,
        model: &mut [u64],
        epoch: Option<&Epoch<u64>>,
        target: usize,
    ) -> Result<()> {
        let terms: Vec<u64> = (0..length(rng, SLOT)).map(|_| rng.u64(..)).collect();
        let at = self.ranks * THREADS * SLOT + rng.usize(..=SLOT - terms.len());
        model[at..].iter_mut().zip(&terms).for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
        let add = |epoch: &Epoch<u64>| epoch.accumulate(Op::Sum, &terms, target, self.arena.at(at));
        Ok(epoch.map_or(Ok(()), add)?)
    }

    /// Does this rank's part. On return all ranks' operations on it are complete.
    fn run(&self, world: &World, model: &Model) -> Result<()> {
        let rank = world.rank();
        let threads = |epoch: Option<&Epoch<u64>>| {
            on_threads(self.threads(rank), |t| {
                self.play((rank, t), &mut model.clone(), true, epoch)
            })
        };
        match self.kind {
            Kind::LockAll => {
                let epoch = self.arena.lock_all()?;
                threads(Some(&epoch))?;
                epoch.unlock()?;
                world.barrier()?;
            }
            Kind::Locks => {
                threads(None)?;
                world.barrier()?;
            }
            Kind::Fence => {
                let epoch = self.arena.fence()?;
                threads(Some(&epoch))?;
                epoch.end()?;
            }
            Kind::PostStart => {
                let origins = (0..self.ranks).filter(|&it| self.targets(it).contains(&rank));
                let access = self.arena.start(&self.targets(rank))?;
                let exposure = self.arena.post(&origins.collect::<Vec<_>>())?;
                threads(Some(&access))?;
                access.complete()?;
                exposure.wait()?;
            }
        }
        Ok(())
    }
}

fn run_program(world: &World) -> Result<()> {
    let (rank, ranks) = (world.rank(), world.size());
    let len = (ranks * THREADS + 1) * SLOT;
    Arena::each(world, Flavor::ALL, len, |arena| {
        let mut rng = rng((Config::current().to_string(), arena.flavor() as u8));
        let mut model = vec![vec![0; len]; ranks];
        let mut kinds = KINDS.repeat(rounds(1));
        rng.shuffle(&mut kinds);
        for (number, kind) in kinds.into_iter().enumerate() {
            let phase = Phase { arena, key: rng.u64(..), kind, ranks };
            let context = || format!("in phase {number}, {kind:?}");
            phase.run(world, &model).with_context(context)?;
            let found = arena.contents()?;
            for origin in 0..ranks {
                for thread in 0..phase.threads(origin) {
                    phase.play((origin, thread), &mut model, false, None)?;
                }
            }
            same(&found, &model[rank]).with_context(context)?;
            world.barrier()?;
        }
        Ok(())
    })
}

#[test]
fn a_random_program_agrees_with_a_sequential_model() {
    job(4).run(run_program);
}

#[test]
fn a_random_program_agrees_with_a_sequential_model_on_one_worker() {
    job(3).env("OSC_MAX_WORKERS", "1").run(run_program);
}

#[test]
fn a_random_program_agrees_with_a_sequential_model_on_several_receive_workers() {
    job(3).env("OSC_RECEIVE_WORKERS", "3").run(run_program);
}
