//! Data reaches the right pages, whatever was registered before and whatever cannot be.

use std::{ptr, slice};

use anyhow::Result;
use osc_core::{Error, LockKind, Op, Path, Window, World};
use osc_tests::{Arena, Flavor, same};

use super::{has_rdma, job};
use crate::process::memory;
use crate::verdicts::assert_quiet_success;

const LEN: usize = 1 << 14;
const BYTES: usize = 8 * LEN;

/// Puts `value` all over the other rank's part, and checks that its own has received the same.
fn swap(window: &Window<u64>, value: u64) -> Result<()> {
    let fence = window.fence()?;
    fence.put(&vec![value; LEN], 1 - window.group().rank(), 0)?;
    fence.end()?;
    same(&window.local().to_vec(), &[value; LEN])
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_window_made_after_another_was_freed_gets_its_own_puts() {
    job().run(|world| {
        let mut value = 0;
        let flavors = [Flavor::Allocate, Flavor::Shared, Flavor::Create].repeat(3);
        Arena::each(world, flavors, LEN, |window| {
            value += 1;
            swap(window, value)
        })
    });
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_freed_windows_memory_is_no_stale_source_for_the_next_ones() {
    job().run(|world| {
        let (sink, peer) = (world.allocate::<u64>(LEN)?, 1 - world.rank());
        for value in 1..=3 {
            // A group of one has no use for a registration, so only the put makes one.
            let source = world.pick(&[world.rank()])?.allocate::<u64>(LEN)?;
            source.local().write(0, &[value; LEN])?;
            let fence = sink.fence()?;
            // SAFETY: nothing else uses the elements meanwhile.
            fence.put(unsafe { slice::from_raw_parts(source.local().as_ptr(), LEN) }, peer, 0)?;
            fence.end()?;
            same(&sink.local().to_vec(), &[value; LEN])?;
            source.free().map_err(Error::from)?;
        }
        Ok(())
    });
}

/// As an allocator does that makes its own system calls, which UCX does not see.
fn map_unseen(address: *mut u64) -> *mut u64 {
    let fixed = if address.is_null() { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
    // SAFETY: it replaces only what it mapped before, which is no longer in use.
    let base = unsafe {
        libc::syscall(
            libc::SYS_mmap,
            address,
            BYTES,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    ptr::with_exposed_provenance_mut(base as usize)
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_window_gets_its_own_puts_though_its_pages_were_replaced_unseen() {
    job().run(|world| {
        let mut base = ptr::null_mut();
        for value in 1..=3 {
            base = map_unseen(base);
            // SAFETY: the memory is only replaced once the window is freed.
            let window = unsafe { world.window().lend(ptr::slice_from_raw_parts_mut(base, LEN)) }?;
            swap(&window, value)?;
            window.free().map_err(Error::from)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "ci/rdma runs it"]
fn freed_windows_do_not_stay_pinned() {
    job().run(|world| {
        let before = memory("VmPin");
        let window = world.create(vec![0u8; 32 << 20]).map_err(Error::from)?;
        assert_eq!(memory("VmPin") >= before + (32 << 20), has_rdma());
        let _kept = window.free().map_err(Error::from)?;
        // UCX lets go of the pages at its next registration.
        let _next = world.allocate::<u8>(1)?;
        assert!(memory("VmPin") < before + (16 << 20));
        Ok(())
    });
}

static SEVENS: [u64; LEN] = [7; LEN];

fn quietly(work: impl Fn(&World) -> Result<()>) {
    let body = || {
        let world = World::init()?;
        work(&world)?;
        Ok(world.finalize().map_err(Error::from)?)
    };
    job().launch(body, assert_quiet_success);
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_source_may_be_read_only() {
    quietly(|world| {
        let peer = 1 - world.rank();
        Arena::<u64>::each(world, [Flavor::Allocate, Flavor::Dynamic], LEN, |window| {
            // On both sides of each length at which UCX changes its protocol.
            for len in [1, 64, 128, 1000, 1024, 2047, 2048, 4096, LEN] {
                let (source, at, mut old) = (&SEVENS[..len], window.at(0), vec![0; len]);
                let lock = window.lock(peer, LockKind::Exclusive)?;
                lock.put(source, peer, at)?;
                lock.flush(peer)?;
                lock.accumulate(Op::Sum, source, peer, at)?;
                lock.get_accumulate(Op::Sum, source, &mut old, peer, at)?;
                same(&old, &vec![14; len])?;
            }
            world.barrier()?;
            same(&window.contents()?, &[21; LEN])
        })?;
        same(&world.all_gather(&SEVENS)?, &[7; 2 * LEN])
    });
}

#[test]
#[ignore = "ci/rdma runs it"]
fn a_window_that_cannot_be_registered_is_read_by_batches() {
    quietly(|world| {
        // SAFETY: the elements last for ever, and nobody writes them.
        let window = unsafe { world.window().lend(ptr::from_ref(&SEVENS[..]).cast_mut()) }?;
        let (peer, mut copy) = (1 - world.rank(), vec![0; LEN]);
        assert_eq!(window.path(peer)?, Path::Batched);
        window.lock(peer, LockKind::Shared)?.get(&mut copy, peer, 0)?;
        same(&copy, &SEVENS)
    });
}
