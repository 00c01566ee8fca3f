//! An index list on an array, as one list for each rank that has some of its elements.

use bytemuck::zeroed_vec;

use super::{Index, Map};
use crate::api::prepared::{PreparedList, check_list};
use crate::memory::transfer::Action;
use crate::{Element, Epoch, Result};

/// A list is sorted by rank this many indices at a time, which bounds the memory for that.
const CHUNK: usize = 1 << 15;

pub(super) struct Operands<'a, T> {
    pub action: Action,
    pub data: &'a [T],
    pub results: &'a mut [T],
}

/// Some indices in the order of their ranks. Those of one rank keep their order.
#[derive(Default)]
struct Sorted {
    offsets: Vec<usize>,
    /// Where in `offsets` each of the indices has gone.
    places: Vec<u32>,
    /// Each rank, and where its offsets end.
    ends: Vec<(usize, usize)>,
    located: Vec<(usize, usize)>,
}

/// The indices are in the array.
pub(super) fn issue<T: Element, I: Index>(
    epoch: &Epoch<'_, T>,
    map: &Map,
    operands: Operands<'_, T>,
    indices: &[I],
) -> Result<()> {
    let Operands { action, data, results } = operands;
    check_list(action, (data.len(), results.len()), indices.len())?;
    let (has_many, room) = (action.operands() != 0 && data.len() != 1, indices.len().min(CHUNK));
    let mut values: Vec<T> =
        if has_many { zeroed_vec(room) } else { data.first().copied().into_iter().collect() };
    let (mut fetched, mut sorted) =
        (zeroed_vec(if action.fetches() { room } else { 0 }), Sorted::default());
    for (first, indices) in (0..).step_by(CHUNK).zip(indices.chunks(CHUNK)) {
        sorted.sort(map, indices);
        let Sorted { offsets, places, ends, .. } = &sorted;
        if has_many {
            places
                .iter()
                .zip(&data[first..])
                .for_each(|(&place, &value)| values[place as usize] = value);
        }
        let (mut room, mut start) = (&mut fetched[..], 0);
        let mut lists = Vec::from_iter(ends.iter().map(|&(rank, end)| {
            let own = std::mem::replace(&mut start, end)..end;
            (rank, room.split_off_mut(..own.len()).unwrap_or_default(), own)
        }));
        // Each rank starts with the one after it, and does its own share while the others' travel.
        let own = lists.partition_point(|list| list.0 <= epoch.epochs().team.rank);
        lists.rotate_left(own);
        lists.retain(|list| !list.2.is_empty());
        epoch.scope(|scope| {
            lists.into_iter().try_for_each(|(rank, room, own)| {
                let values = if has_many { &values[own.clone()] } else { &values };
                scope.issue_list(PreparedList::new(action, values, room, &offsets[own])?, rank)
            })
        })?;
        if action.fetches() {
            results[first..]
                .iter_mut()
                .zip(places)
                .for_each(|(to, &place)| *to = fetched[place as usize]);
        }
    }
    Ok(())
}

impl Sorted {
    fn sort<I: Index>(&mut self, map: &Map, indices: &[I]) {
        let Self { offsets, places, ends, located } = self;
        located.clear();
        located.extend(indices.iter().map(|&index| map.locate(index)));
        let ranks = map.rows.ranks * map.columns.ranks;
        ends.clear();
        if ranks <= indices.len() {
            ends.extend((0..ranks).map(|rank| (rank, 0)));
        } else {
            // A short list must not pay for every rank, so those that it has are numbered instead.
            ends.extend(located.iter().map(|&(rank, _)| (rank, 0)));
            ends.sort_unstable();
            ends.dedup();
            located.iter_mut().for_each(|it| it.0 = ends.partition_point(|end| end.0 < it.0));
        }
        located.iter().for_each(|&(number, _)| ends[number].1 += 1);
        ends.iter_mut().fold(0, |start, (_, next)| start + std::mem::replace(next, start));
        offsets.resize(indices.len(), 0);
        places.clear();
        places.extend(located.iter().map(|&(number, offset)| {
            let place = ends[number].1;
            (offsets[place], ends[number].1) = (offset, place + 1);
            place as u32
        }));
    }
}
