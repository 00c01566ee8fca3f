//! The misuses that the types forbid.

/// Makes each function a doctest that must fail to compile, with the error before it if that has a
/// code. rustdoc compares the codes only when it is run through `ci/rustdoc`.
macro_rules! misuses {
    ($($($code:literal)? fn $name:ident $arguments:tt { $($body:tt)* })*) => {$(
        #[doc = concat!("```compile_fail", $(",", $code)?)]
        #[doc = stringify!(use osc_core::*; fn misuse $arguments -> Result<()> { $($body)* Ok(()) })]
        #[doc = "```"]
        fn $name() {}
    )*};
}

misuses! {
    "E0599" fn an_operation_needs_an_epoch(window: Window<u64>) {
        window.put(&[1], 0, 0)?;
    }

    "E0382" fn an_epoch_cannot_be_used_after_its_end(epoch: LockAll<u64>) {
        epoch.unlock()?;
        epoch.put(&[1], 0, 0)?;
    }

    "E0505" fn an_epoch_cannot_end_while_a_thread_may_use_it(epoch: LockAll<u64>) {
        std::thread::scope(|threads| {
            let shared = &epoch;
            threads.spawn(move || shared.put(&[1], 0, 0));
            epoch.unlock()
        })?;
    }

    "E0502" fn a_phase_cannot_end_while_a_thread_may_use_it(mut fence: Fence<u64>) {
        std::thread::scope(|threads| {
            threads.spawn(|| fence.put(&[1], 0, 0));
            fence.next_phase()
        })?;
    }

    "E0505" fn a_window_cannot_be_freed_during_an_epoch(window: Window<u64>) {
        let epoch = window.lock_all()?;
        window.free()?;
        epoch.unlock()?;
    }

    "E0502" fn a_window_is_not_a_slice_during_an_epoch(mut window: Window<u64>) {
        let epoch = window.lock_all()?;
        window.with_local(|local| local[0] = 1)?;
        epoch.unlock()?;
    }

    fn the_local_slice_cannot_outlive_its_lock(mut window: Window<u64>) {
        let local = window.with_local(|local| local)?;
    }

    "E0505" fn a_lent_part_cannot_outlive_its_read_only_epoch(parts: ReadOnly<u64>) {
        let part = parts.part(1)?;
        parts.end()?;
        let first = part[0];
    }

    "E0502" fn nothing_else_can_use_a_window_that_is_read_only(mut window: Window<u64>) {
        let view = window.local();
        let parts = window.read_only()?;
        view.store(0, 1)?;
    }

    "E0505" fn a_view_of_a_peer_cannot_outlive_its_epoch(epoch: LockAll<u64>) {
        let view = epoch.view(1)?;
        epoch.unlock()?;
        view.store(0, 1)?;
    }

    "E0505" fn a_view_cannot_outlive_an_epoch_that_owns_its_window(epoch: OwnedLockAll<u64>) {
        let view = epoch.view(1)?;
        epoch.unlock()?;
        view.store(0, 1)?;
    }

    "E0505" fn the_local_view_cannot_outlive_its_window(window: Window<u64>) {
        let view = window.local();
        window.free()?;
        view.load(0)?;
    }

    "E0277" fn a_lock_on_one_target_stays_on_its_thread(lock: Lock<u64>) {
        std::thread::scope(|threads| drop(threads.spawn(move || lock.unlock())));
    }

    "E0597" fn a_buffer_cannot_end_before_its_scope(epoch: LockAll<u64>) {
        epoch.scope(|s| {
            let mut buffer = [0];
            s.get(&mut buffer, 0, 0)
        })?;
    }

    "E0503" fn a_buffer_cannot_be_read_while_it_is_filled(epoch: LockAll<u64>, mut buffer: [u64; 1]) {
        epoch.scope(|s| {
            s.get(&mut buffer, 0, 0)?;
            Ok(buffer[0])
        })?;
    }

    "E0277" fn no_other_thread_can_use_a_scope(epoch: LockAll<u64>) {
        epoch.scope(|s| std::thread::scope(|it| it.spawn(|| s.put(&[1], 0, 0)).join().unwrap()))?;
    }

    // It could be forgotten.
    "E0277" fn a_request_cannot_borrow_its_buffer(epoch: LockAll<u64>, buffer: &mut [u64]) {
        let request = epoch.request_get(buffer, 0, 0);
    }

    "E0277" fn a_request_cannot_own_a_buffer_that_moves_with_it(epoch: LockAll<u64>) {
        let request = epoch.request_get([0; 4], 0, 0);
    }

    "E0277" fn a_buffer_has_the_element_type_of_its_window(epoch: LockAll<u64>) {
        epoch.put(&[1.0f64], 0, 0)?;
    }

    "E0277" fn no_element_has_bytes_that_a_peer_could_make_invalid(world: World) {
        world.allocate::<bool>(1)?;
    }

    "E0599" fn only_numbers_have_atomics(epoch: LockAll<[u8; 3]>) {
        epoch.fetch_op(Op::Replace, [1, 2, 3], 0, 0)?;
    }

    "E0133" fn skipping_a_lock_is_not_safe(window: Window<u64>) {
        window.lock_all_unchecked()?.unlock()?;
    }
}
