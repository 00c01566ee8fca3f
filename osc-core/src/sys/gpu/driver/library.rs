//! Finding a driver's library and its functions, and knowing when it may no longer be called.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use parking_lot::{RwLock, RwLockReadGuard};

use crate::Result;
use crate::error::{ensure, error};

/// A library, which stays loaded once it is, and `T`, the functions found in it.
pub(super) struct Loader<T> {
    what: &'static str,
    /// Its file names, best first.
    names: &'static [&'static str],
    find: fn(&Library) -> Result<T, libloading::Error>,
    found: OnceLock<Result<T>>,
    /// What [`loads_so_far`] was when the library was last seen not to be in the process.
    absent_at: AtomicU64,
}

impl<T> Loader<T> {
    pub const fn new(
        what: &'static str,
        names: &'static [&'static str],
        find: fn(&Library) -> Result<T, libloading::Error>,
    ) -> Self {
        Self { what, names, find, found: OnceLock::new(), absent_at: AtomicU64::new(0) }
    }

    /// Loads the library, unless the process has some version of it already.
    pub fn load(&self) -> Result<&T> {
        match self.resident()? {
            Some(functions) => Ok(functions),
            None => self.adopt(self.open(0).map_err(|why| self.unusable(why))?),
        }
    }

    /// The library, if something in the process has loaded it.
    pub fn resident(&self) -> Result<Option<&T>> {
        if let Some(found) = self.found.get() {
            return found.as_ref().map(Some).map_err(Clone::clone);
        }
        // Looking searches the file system, so it is done only when there is something new.
        let loads = loads_so_far();
        if self.absent_at.load(Acquire) == loads {
            return Ok(None);
        }
        let library = self.open(libc::RTLD_NOLOAD).ok();
        if library.is_none() {
            self.absent_at.store(loads, Release);
        }
        library.map(|library| self.adopt(library)).transpose()
    }

    fn open(&self, flags: c_int) -> Result<Library, String> {
        let flags = flags | RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        let mut reasons = Vec::new();
        for name in self.names {
            // SAFETY: a GPU driver's initialisers ask nothing of the process that loads it.
            match unsafe { Library::open(Some(name), flags) } {
                Ok(library) => return Ok(library),
                Err(why) => reasons.push(why.to_string()),
            }
        }
        Err(reasons.join("; "))
    }

    fn adopt(&self, library: Library) -> Result<&T> {
        let find = || (self.find)(&library).map_err(|why| self.unusable(why));
        self.found.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    fn unusable(&self, why: impl std::fmt::Display) -> crate::Error {
        error!(Device, "cannot load {}: {why}", self.what)
    }
}

/// How many objects the dynamic loader has ever added to the process.
fn loads_so_far() -> u64 {
    unsafe extern "C" fn first(
        object: *mut libc::dl_phdr_info,
        _: usize,
        loads: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given below.
        unsafe { *loads.cast::<u64>() = (*object).dlpi_adds };
        1
    }
    let mut loads = 0u64;
    // SAFETY: `first` writes only `loads`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut loads).cast()) };
    loads
}

static EXITING: AtomicBool = AtomicBool::new(false);
/// Shared by the threads that are inside a driver.
static CALLERS: RwLock<()> = RwLock::new(());

/// Leave to call a driver, which holds up the process's exit.
pub(in crate::sys::gpu) type Permit = RwLockReadGuard<'static, ()>;

/// Drivers shut themselves down when the process exits, while other threads and later exit
/// handlers still run. From then on this fails, and what would have been released is left.
pub(in crate::sys::gpu) fn permit() -> Result<Permit> {
    let permit = CALLERS.read_recursive();
    ensure!(!EXITING.load(SeqCst), Device, "the process is exiting, and its GPU drivers with it");
    Ok(permit)
}

/// Ends all permits at exit, before the handlers of a driver that has been initialised by now.
pub(super) fn stop_calls_at_exit() {
    extern "C" fn stop() {
        EXITING.store(true, SeqCst);
        // In a forked child, the threads that held permits are gone and never return them.
        drop(CALLERS.try_write_for(Duration::from_secs(1)));
    }
    // SAFETY: `stop` takes no arguments and does not unwind.
    unsafe { libc::atexit(stop) };
}
