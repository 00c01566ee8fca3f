//! The exported functions.

#![allow(unsafe_code, non_snake_case)]

/// Defines MPI functions that this library serves alone. A body returns a `Result`, whose error
/// goes to the handler of the object after `on`.
///
/// MPICH's `mpi_f08` calls some of them by their `MPI_` names and others by their `PMPI_` names,
/// so there both are defined. Open MPI's Fortran uses `PMPI_` throughout, and reaches inside the
/// host's windows, so it is left to the host.
macro_rules! serve {
    ($($(#[$meta:meta])* fn $name:ident($($arg:ident: $type:ty),*) on $to:tt $body:block)*) => {$(
        $(#[$meta])*
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> std::ffi::c_int {
                #[allow(unused_parens)]
                let handler = $to;
                $crate::error::guard(stringify!($name), handler, #[inline(always)] move || $body)
            }

            #[cfg(mpich)]
            profiled!($name($($arg: $type),*));
        };
    )*};
}

/// Defines MPI functions that add something to the host's, under both their names. A body returns
/// a code that has been through an error handler already.
macro_rules! wrap {
    ($($(#[$meta:meta])* fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        $(#[$meta])*
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> std::ffi::c_int $body

            profiled!($name($($arg: $type),*));
        };
    )*};
}

/// Gives a function its `PMPI_` name too.
macro_rules! profiled {
    ($name:ident($($arg:ident: $type:ty),*)) => {
        #[unsafe(export_name = concat!("P", stringify!($name)))]
        unsafe extern "C" fn profiled($($arg: $type),*) -> std::ffi::c_int {
            // SAFETY: the two have one contract.
            unsafe { $name($($arg),*) }
        }
    };
}

#[cfg(mpich)]
mod bindings;
mod communication;
mod completion;
mod environment;
mod properties;
mod synchronization;
mod windows;

use std::ffi::{c_char, c_int};

/// Makes a C string of as much of `text` as fits, and returns its length.
///
/// # Safety
///
/// `string` is valid for `room` bytes.
unsafe fn copy_string(text: &[u8], string: *mut c_char, room: c_int) -> c_int {
    let len = text.len().min(room as usize - 1);
    // SAFETY: the caller's promise.
    unsafe {
        string.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        string.add(len).write(0);
    }
    len as c_int
}
