//! Random collectives, rounds of a mailbox and updates of an array, in one sequence. Each rank can
//! work out what every other has given.

use anyhow::{Context, Result};
use osc_core::{Array, Distribution, Mailbox, Op, World};
use osc_tests::{Config, Transport, block_on, same};

use crate::{job, length, rng, rounds};

const LONGEST: usize = 70_000;
const ARRAY: usize = 1009;

struct Step<'a> {
    world: &'a World,
    key: u64,
}

impl Step<'_> {
    /// What rank `from` has for rank `to`: `len` values, or any number.
    fn block(&self, from: usize, to: usize, len: Option<usize>) -> Vec<u64> {
        let mut rng = rng((self.key, from, to));
        let len = len.unwrap_or_else(|| length(&mut rng, LONGEST) - 1);
        (0..len).map(|_| rng.u64(..1 << 40)).collect()
    }

    fn each<T>(&self, of: impl Fn(usize) -> T) -> Vec<T> {
        (0..self.world.size()).map(of).collect()
    }

    fn sum(&self, ranks: usize, len: usize) -> Vec<u64> {
        let add = |sum: Vec<u64>, from| {
            sum.iter().zip(self.block(from, 0, Some(len))).map(|(a, b)| a + b).collect()
        };
        (0..ranks).fold(vec![0; len], add)
    }

    fn collective(&self, which: u8) -> Result<()> {
        let (world, rng) = (self.world, &mut rng(self.key));
        let (rank, size, len) = (world.rank(), world.size(), length(rng, LONGEST));
        let (root, mut data) = (rng.usize(..size), self.block(rank, 0, Some(len)));
        let expected = match which {
            0 => world.all_reduce(Op::Sum, &mut data).map(|()| self.sum(size, len))?,
            1 => world.scan(Op::Sum, &mut data).map(|()| self.sum(rank + 1, len))?,
            2 => {
                let own = data.clone();
                world.reduce(Op::Sum, &mut data, root)?;
                if rank == root { self.sum(size, len) } else { own }
            }
            3 => world.broadcast(&mut data, root).map(|()| self.block(root, 0, Some(len)))?,
            4 | 5 => {
                let own = self.block(rank, 0, None);
                data = if which == 4 { world.all_gather(&own) } else { world.gather(&own, root) }?;
                let all = self.each(|from| self.block(from, 0, None)).concat();
                if which == 4 || rank == root { all } else { Vec::new() }
            }
            6 => {
                world.scatter(
                    &self.each(|to| self.block(rank, to, Some(len))).concat(),
                    &mut data,
                    root,
                )?;
                self.block(root, rank, Some(len))
            }
            7 => {
                data.resize(size * len, 0);
                world.all_to_all(
                    &self.each(|to| self.block(rank, to, Some(len))).concat(),
                    &mut data,
                )?;
                self.each(|from| self.block(from, rank, Some(len))).concat()
            }
            _ => {
                data = world.all_to_all_v(&self.each(|to| self.block(rank, to, None)))?.concat();
                self.each(|from| self.block(from, rank, None)).concat()
            }
        };
        same(&data, &expected)
    }

    /// A value goes to the rank of its remainder, whose handler passes a sixteenth of it on if it is odd.
    fn mail(&self, mailbox: &Mailbox<u64>) -> Result<()> {
        let (rank, size, mut found) = (self.world.rank(), self.world.size(), Vec::new());
        let (owner, next) = (
            |value: u64| value as usize % size,
            |value: &u64| (value % 2 == 1).then_some(value / 16),
        );
        let mut sender = mailbox.sender(|value, outbox| {
            found.push(value);
            next(&value).map_or(Ok(()), |next| outbox.send(owner(next), next))
        })?;
        self.block(rank, 0, None)
            .into_iter()
            .try_for_each(|value| sender.send(owner(value), value))?;
        sender.finish()?;
        drop(sender);
        let sent = self.each(|from| self.block(from, 0, None)).concat();
        let all = sent.into_iter().flat_map(|value| std::iter::successors(Some(value), next));
        let mut expected = Vec::from_iter(all.filter(|&value| owner(value) == rank));
        found.sort_unstable();
        expected.sort_unstable();
        same(&found, &expected)
    }

    fn count(&self, array: &mut Array<u64>, model: &mut [u64]) -> Result<()> {
        let indices = |from| {
            Vec::from_iter(self.block(from, 0, None).into_iter().map(|it| it as usize % ARRAY))
        };
        let epoch = array.lock_all()?;
        array.scatter_accumulate(&epoch, Op::Sum, &[1], &indices(self.world.rank()))?;
        epoch.unlock()?;
        self.each(indices).concat().into_iter().for_each(|index| model[index] += 1);
        let (expected, parts) =
            (Vec::from_iter(array.local_indices().map(|it| model[it])), array.read_only()?);
        same(parts.local(), &expected)?;
        Ok(parts.end()?)
    }
}

#[test]
fn random_collectives_mailboxes_and_arrays_agree_with_a_model() {
    for ranks in [2, 5] {
        let transports = if ranks == 2 {
            [Transport::Shm, Transport::Tcp]
        } else {
            [Transport::Shm, Transport::Mixed]
        };
        job(ranks).transports(transports).paths([None::<osc_core::Path>]).run(|world| {
            let rng = &mut rng(Config::current().to_string());
            let mut array = Array::new(world, ARRAY, Distribution::Cyclic(length(rng, ARRAY)))?;
            let (mailbox, mut model) = (world.mailbox()?, [0; ARRAY]);
            (0..rounds(60)).try_for_each(|number| {
                let (step, which) = (Step { world, key: rng.u64(..) }, rng.u8(..14));
                let done = match which {
                    0..9 => step.collective(which),
                    9 => Ok(world.request_barrier().map(drop)?),
                    10 => Ok(block_on(world.request_barrier()?)?),
                    11 => step.count(&mut array, &mut model),
                    _ => step.mail(&mailbox),
                };
                done.with_context(|| format!("in step {number}, of kind {which}"))
            })
        });
    }
}
