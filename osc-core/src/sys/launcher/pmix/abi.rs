//! Finds libpmix and declares the part of its interface that is the same since version 2.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, mem, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::Result;
use crate::error::error;
use crate::sys::functions::functions;

const LIBRARY: &str = "libpmix.so.2";

pub(super) const SUCCESS: Status = 0;
/// The event of a lost server, from version 4 on and before it.
pub(super) static LOST_CONNECTION: [Status; 2] = [-61, -101];
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(super) const SCOPE_GLOBAL: u8 = 3;
pub(super) const JOB_SIZE: &CStr = c"pmix.job.size";
pub(super) const LOCAL_PEERS: &CStr = c"pmix.lpeers";
pub(super) const COLLECT_DATA: &CStr = c"pmix.collect";
pub(super) const TYPE_BOOL: u16 = 1;
pub(super) const TYPE_STRING: u16 = 3;
pub(super) const TYPE_UINT32: u16 = 14;
pub(super) const TYPE_BYTES: u16 = 27;

/// `pmix_status_t`
pub(super) type Status = c_int;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_byte_object_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub start: *mut u8,
    pub len: usize,
}

/// `pmix_value_t`
#[repr(C)]
pub(super) struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub(super) union Data {
    pub flag: bool,
    pub uint32: u32,
    pub string: *mut c_char,
    pub bytes: Bytes,
    largest: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
pub(super) struct Info {
    key: [u8; 512],
    directives: u32,
    value: Value,
}

impl Info {
    /// Turns the option `name` on.
    pub(super) fn flag(name: &CStr) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, directives: 0, value: Value { kind: TYPE_BOOL, data: Data { flag: true } } }
    }
}

/// No options, as the pointer that goes with a count of zero.
pub(super) const NO_INFO: *const Info = ptr::null();

type Opaque = *const c_void;

functions! {
    /// The entry points of a libpmix that stays loaded for good.
    pub(super) struct Api {
        init(*mut Proc, *const Info, usize) = "PMIx_Init";
        finalize(*const Info, usize) = "PMIx_Finalize";
        put(u8, *const c_char, *mut Value) = "PMIx_Put";
        commit() = "PMIx_Commit";
        fence(*const Proc, usize, *const Info, usize) = "PMIx_Fence";
        get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) = "PMIx_Get";
        error_string(Status) -> *const c_char = "PMIx_Error_string";
        // Its last two arguments are an optional callback and its data. Old versions return nothing.
        register_event_handler(*const Status, usize, *const Info, usize, OnEvent, Opaque, Opaque)
            -> () = "PMIx_Register_event_handler";
    }
}

/// `pmix_notification_fn_t`
type OnEvent = unsafe extern "C" fn(
    usize,
    Status,
    Opaque,
    Opaque,
    usize,
    Opaque,
    usize,
    Option<Handled>,
    Opaque,
);

/// `pmix_event_notification_cbfunc_fn_t`
type Handled = unsafe extern "C" fn(Status, Opaque, usize, Opaque, Opaque, Opaque);

/// Set by [`note_lost_connection`].
pub(super) static IS_LOST: AtomicBool = AtomicBool::new(false);

/// A handler that then lets the process's other handlers have the event.
pub(super) unsafe extern "C" fn note_lost_connection(
    _id: usize,
    _event: Status,
    _source: Opaque,
    _info: Opaque,
    _info_len: usize,
    _results: Opaque,
    _results_len: usize,
    handled: Option<Handled>,
    data: Opaque,
) {
    IS_LOST.store(true, Ordering::Relaxed);
    // SAFETY: it is called once, with no results and with the data that came with it.
    handled.inspect(|it| unsafe { it(SUCCESS, ptr::null(), 0, ptr::null(), ptr::null(), data) });
}

impl Api {
    pub(super) fn load() -> Result<Self> {
        // Others in the process may share the library and its threads, so it is never unloaded.
        open().and_then(|it| Self::find(&mem::ManuallyDrop::new(it), 0)).map_err(|why| {
            error!(
                Launcher,
                "the launcher speaks PMIx, but {LIBRARY} cannot be used ({why}): install the \
                 package libpmix2, or add the launcher's library folder to LD_LIBRARY_PATH"
            )
        })
    }
}

/// Opens the libpmix that the process has already, or else the launcher's, or else the system's.
fn open() -> Result<Library, libloading::Error> {
    // SAFETY: libpmix's initialisers ask nothing of the process. Its plug-ins look its symbols up
    // in the global scope.
    let load = |path: &Path, flags| unsafe { Library::open(Some(path), flags | RTLD_GLOBAL) };
    let of_open_mpi = || Some(Path::new(&env::var_os("OMPI_LIBDIR_LOC")?).join(LIBRARY));
    load(LIBRARY.as_ref(), RTLD_LAZY | libc::RTLD_NOLOAD).or_else(|_| {
        let mut launchers = of_parent().into_iter().chain(of_open_mpi());
        match launchers.find_map(|path| load(&path, RTLD_LAZY).ok()) {
            Some(library) => Ok(library),
            None => load(LIBRARY.as_ref(), RTLD_LAZY),
        }
    })
}

/// The libpmix of the parent process, which is the launcher unless a wrapper stands between.
fn of_parent() -> Option<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", parent_id())).ok()?;
    let line = maps.lines().find(|line| line.contains(LIBRARY))?;
    Some(line[line.find('/')?..].into())
}
