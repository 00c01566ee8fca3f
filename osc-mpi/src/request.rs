//! Requests, which are the host's so that its wait and test calls take them along with any other.
//!
//! An operation that is still under way gets a generalized request. Nothing completes that in the
//! background, which would need `MPI_THREAD_MULTIPLE`: the calls that are given it do, before they
//! pass it on to the host.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use osc_core::raw;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::engine;
use crate::error::{self, Result};
use crate::host::{Handle, check, output, sys};
use crate::window::Win;

static PENDING: Mutex<FxHashMap<usize, (raw::Request, Win)>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
/// How many there are, so that a program with none takes no lock in its waits.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The host's request for an operation on `win`, or for none.
pub fn new(win: Win, mut operation: Option<raw::Request>) -> Result<sys::MPI_Request> {
    let done = operation.as_mut().map_or(Ok(true), raw::Request::test)?;
    let Some(operation) = operation.filter(|_| !done) else {
        let (nobody, comm) = (sys::PROC_NULL, sys::OSC_COMM_SELF);
        // A receive from nobody is the cheapest request that is complete.
        // SAFETY: there is no buffer, and the call stores its answer.
        return unsafe {
            output(|it| sys::PMPI_Irecv(ptr::null_mut(), 0, sys::OSC_BYTE, nobody, 0, comm, it))
        };
    };
    // SAFETY: the callbacks do not unwind, and the call stores its answer.
    let request = unsafe {
        output(|it| {
            sys::PMPI_Grequest_start(Some(query), Some(free), Some(cancel), ptr::null_mut(), it)
        })
    }?;
    COUNT.fetch_add(1, Relaxed);
    PENDING.lock().insert(request.bits(), (operation, win));
    Ok(request)
}

unsafe extern "C" fn query(_: *mut c_void, status: *mut sys::MPI_Status) -> c_int {
    // SAFETY: the host passes a status to fill.
    unsafe {
        ((*status).MPI_SOURCE, (*status).MPI_TAG) = (sys::ANY_SOURCE, sys::ANY_TAG);
        sys::PMPI_Status_set_cancelled(status, 0);
        sys::PMPI_Status_set_elements(status, sys::OSC_BYTE, 0)
    }
}

extern "C" fn free(_: *mut c_void) -> c_int {
    sys::SUCCESS
}

/// The operation goes on, and its status says that it was not cancelled.
extern "C" fn cancel(_: *mut c_void, _complete: c_int) -> c_int {
    sys::SUCCESS
}

/// The requests that the program has given to one call.
pub struct Requests<'a> {
    call: &'a str,
    handles: *const sys::MPI_Request,
    count: usize,
    /// The first error of an operation. It has been through its window's handler.
    code: c_int,
}

impl<'a> Requests<'a> {
    /// # Safety
    ///
    /// Unless it is null, `handles` is valid for `count` for as long as this lives.
    #[inline]
    pub unsafe fn new(call: &'a str, handles: *const sys::MPI_Request, count: c_int) -> Self {
        let count = if handles.is_null() { 0 } else { count.max(0) as usize };
        Self { call, handles, count, code: sys::SUCCESS }
    }

    /// Completes those whose operations have ended, and says whether any of the engine's is left.
    #[inline]
    pub fn test(&mut self) -> bool {
        engine::poke_engine();
        COUNT.load(Relaxed) != 0 && self.advance(raw::Request::test)
    }

    /// Completes all that are the engine's.
    #[inline]
    pub fn wait(&mut self) {
        if COUNT.load(Relaxed) != 0 {
            self.advance(|operation| operation.wait().map(|()| true));
        }
    }

    /// What the call returns, given what the host did.
    #[inline]
    pub fn code(&self, host: c_int) -> c_int {
        if host == sys::SUCCESS { self.code } else { host }
    }

    fn advance(&mut self, step: fn(&mut raw::Request) -> osc_core::Result<bool>) -> bool {
        let mut unfinished = false;
        for index in 0..self.count {
            // SAFETY: the promise made to `new`.
            let request = unsafe { self.handles.add(index).read() };
            // It is taken out, since a step lets the host progress, which may come back here.
            let Some((mut operation, win)) = PENDING.lock().remove(&request.bits()) else {
                continue;
            };
            let code = error::guard(self.call, win, || {
                let outcome = step(&mut operation);
                if let Ok(false) = outcome {
                    unfinished = true;
                    PENDING.lock().insert(request.bits(), (operation, win));
                    return Ok(());
                }
                COUNT.fetch_sub(1, Relaxed);
                // SAFETY: it is a generalized request that has not been completed.
                check(unsafe { sys::PMPI_Grequest_complete(request) })?;
                Ok(outcome.map(drop)?)
            });
            if self.code == sys::SUCCESS {
                self.code = code;
            }
        }
        unfinished
    }
}
