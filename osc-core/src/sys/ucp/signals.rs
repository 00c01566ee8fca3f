//! Gives back the signals that UCX takes as it is loaded.
//!
//! It takes SIGHUP to raise its log level, and before 1.20 the faults to print a backtrace. A
//! program would then survive a hang-up and lose Rust's report of a stack overflow.

use std::ffi::{CStr, c_int};
use std::{env, mem, ptr};

use libc::{SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGSEGV};

/// The loader calls this after UCX's initialiser and before `main`. Any later would be too late for
/// Rust's runtime, which handles only the faults that have no handler by then.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = restore;

extern "C" fn restore() {
    let is_set = |name| env::var_os(name).is_some();
    if !is_set("UCX_DEBUG_SIGNO") {
        give_back(SIGHUP);
    }
    if !is_set("UCX_HANDLE_ERRORS") && !is_set("UCX_ERROR_SIGNALS") {
        [SIGILL, SIGSEGV, SIGBUS, SIGFPE].into_iter().for_each(give_back);
    }
}

/// Restores what `signal` did before, if UCX's handler is the one that it has.
fn give_back(signal: c_int) {
    // SAFETY: all zeros is valid for both structures, and the calls only fill them in. A name that
    // `dladdr` gives is a C string. UCX has kept the action that its own replaced.
    unsafe {
        let (mut action, mut owner): (libc::sigaction, libc::Dl_info) = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        if libc::dladdr(ptr::without_provenance(action.sa_sigaction), &mut owner) != 0
            && CStr::from_ptr(owner.dli_fname).to_string_lossy().contains("libucs")
        {
            ucx_sys::ucs_debug_disable_signal(signal);
        }
    }
}
