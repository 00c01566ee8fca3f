//! A window's segment on one node: each rank's control block, and then each one's memory.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use rustc_hash::FxHashMap;

use super::create::{Flavor, Offer};
use crate::Result;
use crate::collective::Team;
use crate::error::error;
use crate::memory::control::Control;
use crate::memory::segment::{Base, Segment, SharedFile};
use crate::runtime::budget::Room;
use crate::wire::Records;

/// By rank in the group, the control block and the memory, or null, of each rank of this node.
pub(super) type Mapped = FxHashMap<usize, (Control, Base)>;

/// Maps the segment of the ranks that are `local`. `file` is its file, if this rank has made it.
/// The segment must outlive every use of what is mapped.
pub(super) fn map_node(
    team: &Team,
    flavor: Flavor,
    offers: &Records,
    local: &[usize],
    file: Option<&SharedFile>,
    room: Room,
) -> Result<(Segment, Mapped)> {
    let read = bytemuck::pod_read_unaligned::<Offer>;
    let is_biased = Offer::needs_bias(offers);
    let page = rustix::param::page_size();
    let control_size = Control::size(team.size()).next_multiple_of(page);
    let alignment = if offers.runs().any(|(_, it)| read(it).is_contiguous != 0) { 1 } else { page };
    let (mut end, mut starts, mut in_cgroup) = (control_size * local.len(), Vec::new(), 0);
    for &rank in local {
        starts.push(end);
        let len = if flavor.is_in_segment() { read(offers.get(rank)).size.len } else { 0 };
        let next = end.checked_add(len).and_then(|end| end.checked_next_multiple_of(alignment));
        end = next
            .ok_or_else(|| error!(Resource, "the parts of this node's ranks exceed all memory"))?;
        if team.runtime.node.local_peer(team.members[rank]).is_some_and(|it| it.shares_cgroup) {
            in_cgroup += len;
        }
    }
    room.check(end, in_cgroup)?;
    let segment = match file {
        Some(file) => file.map(end),
        None if local.len() > 1 => {
            let id = read(offers.get(local[0])).file;
            SharedFile::open(id, &mut team.runtime.node.creator.lock())?.map(end)
        }
        None => Segment::private(end),
    }?;
    let mapped = local.iter().zip(starts).enumerate().map(|(index, (&rank, start))| {
        let memory = match flavor {
            _ if flavor.is_in_segment() => segment.base().wrapping_add(start),
            Flavor::Lend(memory, _) if rank == team.rank => {
                NonNull::new(memory).unwrap_or(NonNull::dangling()).as_ptr()
            }
            _ => ptr::null_mut(),
        };
        // SAFETY: these zeroed pages of the segment are this block's. The applier will own the
        // segment, and every holder of a block holds that too.
        let control = unsafe {
            Control::new(segment.base().add(index * control_size), team.size(), is_biased)
        };
        (rank, (control, Base(memory)))
    });
    let mapped = mapped.collect();
    Ok((segment, mapped))
}
