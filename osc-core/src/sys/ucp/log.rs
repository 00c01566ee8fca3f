//! Turning UCX's printed errors into the library's own.
//!
//! UCX gives the reason for a failure only in its log. And when it cannot grow a pool of buffers or
//! accept a connection, it tells no caller at all: it prints, and often tries again without end.
//!
//! So a handler takes the errors of a call that [`capture`] or [`quietly`] makes, and, during a
//! [`watch`], those that report a shortage. It prints nothing, unless the user has set
//! `UCX_LOG_LEVEL` or `UCX_LOG_FILE`. Other messages go on to UCX's own handler.

use std::cell::Cell;
use std::env;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::sys::fork;
use crate::sys::limits::Limit;

/// `ucs_log_func_t`. Its `va_list` arrives as a pointer on every 64-bit processor.
type Handler = unsafe extern "C" fn(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: c_uint,
    component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint;

unsafe extern "C" {
    fn ucs_log_push_handler(handler: Handler);
    fn vsnprintf(to: *mut u8, len: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

const LEVEL_ERROR: c_uint = 1;
const LEVEL_WARN: c_uint = 2;
const STOP: c_uint = 0;
const CONTINUE: c_uint = 1;

/// The words by which UCX reports each shortage. The first that match count.
const SHORTAGES: [(&str, Limit); 8] = [
    ("locked memory", Limit::LockedMemory),
    ("ulimit -n", Limit::Descriptors),
    ("Too many open files", Limit::Descriptors),
    ("to write total of", Limit::SharedMemory),
    ("No space left on device", Limit::SharedMemory),
    ("Cannot allocate memory", Limit::Memory),
    ("Out of memory", Limit::Memory),
    ("failed to allocate", Limit::Memory),
];

/// One error message. It needs no allocation, since memory may be what has run out.
#[derive(Clone, Copy, derive_more::Display)]
#[display("{}", self.text().lines().next().unwrap_or_default())]
pub(crate) struct Complaint([u8; 320]);

impl Complaint {
    fn text(&self) -> &str {
        let bytes = CStr::from_bytes_until_nul(&self.0).map_or(&[][..], CStr::to_bytes);
        bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
    }

    /// What it says has run out.
    pub fn limit(&self) -> Option<Limit> {
        SHORTAGES.iter().find(|(words, _)| self.text().contains(words)).map(|&(_, limit)| limit)
    }
}

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
    static CAPTURED: Cell<Option<Complaint>> = const { Cell::new(None) };
}

/// The number of [`watch`]es, and the first shortage since there last were none.
static WATCHED: Mutex<(usize, Option<Complaint>)> = Mutex::new((0, None));
static HAS_SHORTAGE: AtomicBool = AtomicBool::new(false);

/// Installs the handler, for good: UCX can only remove the newest one.
static INSTALLED: LazyLock<()> = LazyLock::new(|| {
    let is_set = |name| env::var_os(name).is_some();
    USER_WANTS_ALL.store(is_set("UCX_LOG_LEVEL") || is_set("UCX_LOG_FILE"), Relaxed);
    // SAFETY: the function has the type that UCX expects, and does not unwind.
    unsafe { ucs_log_push_handler(on_message) }
});
static USER_WANTS_ALL: AtomicBool = AtomicBool::new(false);

/// Makes `call`, and returns the first error that UCX logged in it.
pub(super) fn capture<R>(call: impl FnOnce() -> R) -> (R, Option<Complaint>) {
    LazyLock::force(&INSTALLED);
    IS_CAPTURING.set(true);
    let result = call();
    IS_CAPTURING.set(false);
    (result, CAPTURED.take())
}

/// Makes `call`, for which a peer's death is no error, and gives what UCX says of that to `tracing`.
#[inline]
pub(crate) fn quietly<R>(call: impl FnOnce() -> R) -> R {
    IS_QUIET.set(true);
    let result = call();
    IS_QUIET.set(false);
    result
}

/// Until the result is dropped, UCX's reports of a shortage on any thread are kept for [`shortage`].
pub(crate) fn watch() -> impl Drop {
    LazyLock::force(&INSTALLED);
    let (watches, shortage) = &mut *WATCHED.lock();
    shortage.take_if(|_| *watches == 0);
    HAS_SHORTAGE.store(shortage.is_some(), Relaxed);
    *watches += 1;
    scopeguard::guard((), |()| WATCHED.lock().0 -= 1)
}

/// The first shortage that UCX has met.
pub(crate) fn shortage() -> Option<Complaint> {
    HAS_SHORTAGE.load(Relaxed).then(|| WATCHED.lock().1).flatten()
}

unsafe extern "C" fn on_message(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_uint,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint {
    if level != LEVEL_ERROR {
        // SAFETY: the format is a C string.
        let is_needless =
            level == LEVEL_WARN && is_needless_warning(unsafe { CStr::from_ptr(format) });
        return if is_needless { STOP } else { CONTINUE };
    }
    let mut complaint = Complaint([0; _]);
    // SAFETY: UCX passes a format with its arguments, which it starts anew for each handler.
    unsafe { vsnprintf(complaint.0.as_mut_ptr(), complaint.0.len(), format, arguments) };
    if IS_QUIET.get() {
        tracing::info!("UCX: {complaint}");
    }
    if (take(complaint) || IS_QUIET.get()) && !USER_WANTS_ALL.load(Relaxed) {
        STOP
    } else {
        CONTINUE
    }
}

/// Older UCX warns of each fork, even where the kernel has made that safe.
fn is_needless_warning(format: &CStr) -> bool {
    let starts = ["IB: ibv_fork_init() was disabled", "IB: data corruption might occur"];
    starts.iter().any(|start| format.to_bytes().starts_with(start.as_bytes()))
        && fork::copies_pinned_pages()
}

/// Keeps `complaint` if it is the first, and says whether it is the library's to report.
fn take(complaint: Complaint) -> bool {
    if IS_CAPTURING.get() {
        CAPTURED.set(CAPTURED.get().or(Some(complaint)));
        return true;
    }
    let (watches, shortage) = &mut *WATCHED.lock();
    if *watches != 0 && shortage.is_none() && complaint.limit().is_some() {
        *shortage = Some(complaint);
        HAS_SHORTAGE.store(true, Relaxed);
    }
    // Whatever follows a shortage is its consequence. Once the job has ended, UCX's own thread may
    // still meet it again for the workers that are left.
    shortage.is_some() && (*watches != 0 || complaint.limit().is_some())
}
