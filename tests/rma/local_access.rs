//! Windows that are initialised as they are made, and read-only epochs.

use osc_core::{ErrorKind, LockKind};
use osc_tests::{Job, same};

use crate::{mixed, pattern, pause, refused};

#[test]
fn no_rank_gets_a_window_before_all_have_initialised_theirs() {
    mixed(3).run(|world| {
        let window = world.allocate_with(100, |part| {
            (0..world.rank()).for_each(|_| pause());
            part.copy_from_slice(&pattern(world.rank(), 100));
        })?;
        let (epoch, mut found) = (window.lock_all()?, [0; 100]);
        epoch.get(&mut found, 2, 0)?;
        world.barrier()?;
        same(&found, &pattern(2, 100))?;
        let mixed = if world.rank() == 0 {
            world.allocate::<u8>(1)
        } else {
            world.allocate_with(1, |_| panic!("it was lent"))
        };
        refused(mixed, ErrorKind::Mismatch, "allocate_with");
        Ok(())
    });
}

#[test]
fn a_read_only_epoch_lends_the_nodes_parts_with_all_earlier_writes() {
    mixed(3).run(|world| {
        let (mut window, rank) = (world.allocate::<u64>(3)?, world.rank());
        for round in 1..4 {
            (0..rank).for_each(|_| pause());
            let epoch = window.lock_all()?;
            (0..3).try_for_each(|target| epoch.put(&[round], target, rank))?;
            epoch.unlock()?;
            let (parts, mut found) = (window.read_only()?, [0; 3]);
            (rank..2).for_each(|_| pause());
            same(parts.local(), &[round; 3])?;
            for target in 0..3 {
                match target / 2 == rank / 2 {
                    true => same(parts.part(target)?, &[round; 3])?,
                    false => refused(parts.part(target), ErrorKind::Flavor, "not mapped"),
                }
                parts.gather(&mut found[..1], target, &[2])?;
                parts.get(&mut found[1..], target, 0)?;
                same(&found, &[round; 3])?;
            }
            parts.end()?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_drops_its_guard_cannot_write_what_another_has_borrowed() {
    Job::new(2).run(|world| {
        let mut window = world.allocate::<u64>(1)?;
        let parts = window.read_only()?;
        if world.rank() == 0 {
            let borrowed = parts.part(1)?;
            refused(world.barrier(), ErrorKind::Mismatch, "the end of a read-only epoch");
            world.barrier()?;
            assert_eq!(borrowed, [0]);
            drop(parts);
        } else {
            refused(parts.end(), ErrorKind::Mismatch, "a barrier");
            refused(window.local().store(0, 1), ErrorKind::Sync, "read-only");
            refused(window.with_local(|_| ()), ErrorKind::Sync, "read-only");
            refused(window.lock_all(), ErrorKind::Sync, "read-only");
            refused(window.try_lock(0, LockKind::Shared), ErrorKind::Sync, "read-only");
            refused(window.fence(), ErrorKind::Sync, "read-only");
            refused(window.post(&[0]), ErrorKind::Sync, "read-only");
            refused(window.start(&[0]), ErrorKind::Sync, "read-only");
            assert_eq!(window.local().load(0)?, 0);
            world.barrier()?;
        }
        window.read_only()?.end()?;
        window.local().store(0, 1)?;
        drop(window.read_only()?);
        Ok(window.free().map(drop).map_err(osc_core::Error::from)?)
    });
}

#[test]
fn a_read_only_epoch_is_refused_while_another_is_open() {
    Job::new(1).run(|world| {
        let mut window = world.allocate::<u64>(1)?;
        drop(window.fence()?);
        refused(window.read_only(), ErrorKind::Sync, "a fence epoch is open");
        Ok(window.local().store(0, 1)?)
    });
}
