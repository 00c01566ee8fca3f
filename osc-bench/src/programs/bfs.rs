//! A breadth-first search of a random graph, level by level. Each level is one round of a mailbox.

use std::collections::VecDeque;

use anyhow::Result;
use osc_core::{Group, Mailbox, Op};

use super::{mix, place};
use crate::case::Case;
use crate::memory::Aligned;
use crate::outcome::Outcome;
use crate::stopwatch::{Pace, Stopwatch, Timing};
use crate::team;

const DEGREE: usize = 8;
const UNSEEN: u32 = u32::MAX;

/// The rank and the index there of each neighbour of a vertex.
fn neighbours(vertex: usize, ranks: usize, each: usize) -> [[u32; 2]; DEGREE] {
    let place = |edge| place(mix((vertex * DEGREE + edge + 1) as u64), ranks, each);
    std::array::from_fn(place).map(|(rank, index)| [rank as u32, index as u32])
}

/// Gives each of this rank's vertices its distance from the first vertex of rank 0.
fn search(
    group: &Group,
    mailbox: &Mailbox<u32>,
    edges: &[[[u32; 2]; DEGREE]],
    levels: &mut [u32],
) -> Result<()> {
    levels.fill(UNSEEN);
    let (mut frontier, mut next) = (Vec::new(), Vec::new());
    if group.rank() == 0 {
        levels[0] = 0;
        frontier.push(0);
    }
    for level in 1.. {
        let (levels, found) = (&mut *levels, &mut next);
        let mut sender = mailbox.sender(move |index, _| {
            if levels[index as usize] == UNSEEN {
                levels[index as usize] = level;
                found.push(index);
            }
            Ok(())
        })?;
        for index in frontier.drain(..) {
            edges[index as usize]
                .iter()
                .try_for_each(|&[rank, index]| sender.send(rank as usize, index))?;
        }
        sender.finish()?;
        drop(sender);
        let mut found = [next.len()];
        group.all_reduce(Op::Sum, &mut found)?;
        if found == [0] {
            break;
        }
        std::mem::swap(&mut frontier, &mut next);
    }
    Ok(())
}

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    let (ranks, each, first) = (group.size(), case.size, group.rank() * case.size);
    let mut words = Aligned::filled(0u32, each * 2 * DEGREE)?;
    let edges: &mut [[[u32; 2]; DEGREE]] = bytemuck::cast_slice_mut(&mut words);
    edges.iter_mut().zip(first..).for_each(|(it, vertex)| *it = neighbours(vertex, ranks, each));
    let (mailbox, mut levels) = (group.mailbox()?, vec![UNSEEN; each]);
    let stopwatch = Stopwatch::new(case, Pace::Coupled(group));
    let laps = team::alone(|member| {
        stopwatch.time(member, |_| search(group, &mailbox, edges, &mut levels))
    })?;

    let (mut expected, mut queue) = (vec![UNSEEN; ranks * each], VecDeque::from([0]));
    expected[0] = 0;
    while let Some(vertex) = queue.pop_front() {
        for [rank, index] in neighbours(vertex, ranks, each) {
            let next = rank as usize * each + index as usize;
            if expected[next] == UNSEEN {
                expected[next] = expected[vertex] + 1;
                queue.push_back(next);
            }
        }
    }
    let timing = Timing::new([&laps], ranks * each * DEGREE);
    Ok(Outcome::of_messages(timing, levels == expected[first..first + each]))
}
