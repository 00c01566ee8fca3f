//! Keeping the ranks' exit statuses, which the kernel discards in a process that ignores SIGCHLD.
//! A program may do so, or have inherited that from whatever started it.

#![allow(unsafe_code)]

use std::{mem, ptr};

use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};

/// The number of guards, and the program's own action if they have replaced it.
static STATE: Mutex<(usize, Option<libc::sigaction>)> = Mutex::new((0, None));

/// Until the result is dropped, children that end wait to be asked for their status.
pub(super) fn keep_statuses() -> impl Drop {
    let (guards, replaced) = &mut *STATE.lock();
    *guards += 1;
    let action = swap_action(None);
    let is_ignored = action.sa_sigaction == libc::SIG_IGN;
    if is_ignored || action.sa_flags & libc::SA_NOCLDWAIT != 0 {
        let mut keeping = action;
        keeping.sa_flags &= !libc::SA_NOCLDWAIT;
        keeping.sa_sigaction = if is_ignored { libc::SIG_DFL } else { action.sa_sigaction };
        *replaced = Some(swap_action(Some(&keeping)));
    }
    scopeguard::guard((), |()| {
        let (guards, replaced) = &mut *STATE.lock();
        *guards -= 1;
        if let Some(action) = replaced.take_if(|_| *guards == 0) {
            swap_action(Some(&action));
            // The program's own children that ended meanwhile, which it will never wait for.
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        }
    })
}

/// Returns the action for SIGCHLD, and sets it to `new` if there is one.
fn swap_action(new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, and any handler in `new` is the program's own.
    unsafe {
        let mut old = mem::zeroed();
        libc::sigaction(libc::SIGCHLD, new.map_or(ptr::null(), ptr::from_ref), &mut old);
        old
    }
}
