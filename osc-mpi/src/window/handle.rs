//! Window handles. Those of the engine's windows are this library's own, with no window of the
//! host's behind them.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Window;
use crate::error::{Error, Handler, Nobody, Result, error};
use crate::host::{Handle, sys};

/// A handle is this plus twice an index. It fits a Fortran integer, and no window of the host's has
/// it: it is odd, unlike Open MPI's pointers, beyond its table, and of MPICH's invalid kind.
const FIRST: usize = 0x2100_0001;

static WINDOWS: [AtomicPtr<Window>; 1 << 16] = [const { AtomicPtr::new(ptr::null_mut()) }; 1 << 16];
/// Indices are taken in turn, so that a stale handle stays invalid for as long as it can.
static NEXT: AtomicUsize = AtomicUsize::new(0);
static LIVE: AtomicUsize = AtomicUsize::new(0);

/// An `MPI_Win`, valid or not.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Win(pub sys::MPI_Win);

// SAFETY: this library's handles are numbers.
unsafe impl Send for Win {}

impl Win {
    pub fn null() -> Self {
        Self(sys::OSC_WIN_NULL)
    }

    /// The window, for the present call. By MPI's rules no other thread frees it meanwhile.
    #[inline(always)]
    pub fn get<'a>(self) -> Result<&'a Window> {
        self.find().ok_or_else(|| self.invalid())
    }

    /// Whether the host has made it, and so serves it.
    #[inline(always)]
    pub fn is_hosts(self) -> bool {
        self.slot().is_none() && self.0 != sys::OSC_WIN_NULL && self.0.bits() != 0
    }

    /// The handle as an integer, if it is in this library's range.
    #[cfg(any(not(mpich), mpi_5))]
    pub fn to_integer(self) -> Option<i32> {
        self.slot().map(|_| self.0.bits() as i32)
    }

    #[cfg(any(not(mpich), mpi_5))]
    pub fn from_integer(integer: i32) -> Option<Self> {
        let handle = Self(Handle::from_bits(integer.bits()));
        handle.slot().map(|_| handle)
    }

    pub(super) fn register(window: Window) -> Result<Self> {
        let window = Box::into_raw(Box::new(window));
        for _ in 0..WINDOWS.len() {
            let index = NEXT.fetch_add(1, Relaxed) % WINDOWS.len();
            if WINDOWS[index].compare_exchange(ptr::null_mut(), window, AcqRel, Relaxed).is_ok() {
                LIVE.fetch_add(1, Relaxed);
                return Ok(Self(Handle::from_bits(FIRST + 2 * index)));
            }
        }
        // SAFETY: the box was made above, and is in no slot.
        drop(unsafe { Box::from_raw(window) });
        Err(error!(ERR_NO_MEM, "a process cannot have more than {} windows", WINDOWS.len()))
    }

    /// Drops the window.
    ///
    /// # Safety
    ///
    /// No reference to it is used again.
    pub(super) unsafe fn unregister(self) {
        let window = self.slot().map(|slot| slot.swap(ptr::null_mut(), AcqRel));
        if let Some(window) = window.filter(|window| !window.is_null()) {
            LIVE.fetch_sub(1, Relaxed);
            // SAFETY: `register` made it from a box, and the caller vouches for its last use.
            drop(unsafe { Box::from_raw(window) });
        }
    }

    #[inline(always)]
    fn slot(self) -> Option<&'static AtomicPtr<Window>> {
        WINDOWS.get(self.0.bits().wrapping_sub(FIRST).rotate_right(1))
    }

    #[inline(always)]
    pub fn find<'a>(self) -> Option<&'a Window> {
        // SAFETY: a slot holds a live window or null.
        unsafe { self.slot()?.load(Acquire).as_ref() }
    }

    #[cold]
    fn invalid(self) -> Error {
        let what = if self.slot().is_some() { "has been freed" } else { "is MPI_WIN_NULL" };
        error!(ERR_WIN, "the window {what}")
    }
}

impl Window {
    #[inline]
    pub fn any_exists() -> bool {
        LIVE.load(Relaxed) != 0
    }

    /// Those not yet freed. No other thread may be in an MPI call.
    pub fn all<'a>() -> impl Iterator<Item = &'a Self> {
        let used = NEXT.load(Relaxed).min(WINDOWS.len());
        (0..used).filter_map(|index| Win(Handle::from_bits(FIRST + 2 * index)).find())
    }
}

impl Handler for Win {
    fn invoke(self, error: &Error) {
        match self.find() {
            Some(window) => window.handler.invoke(self, error),
            None => Nobody.invoke(error),
        }
    }
}
