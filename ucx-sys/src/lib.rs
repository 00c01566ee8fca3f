//! Raw bindings to UCP, the high-level interface of [UCX](https://openucx.org), generated from the
//! headers installed on the machine that builds them. UCX's own manual documents each item.
//!
//! The build finds UCX 1.13 or later under the prefix `UCX_DIR`, or else through pkg-config.

#![no_std]

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/ucp.rs"));
}

pub use generated::*;

/// C's inline `ucp_init`: makes a context for the API version of the headers.
///
/// # Safety
///
/// `params` and `context` are valid, and `config` is null or came from [`ucp_config_read`].
pub unsafe fn ucp_init(
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context: *mut ucp_context_h,
) -> ucs_status_t {
    // SAFETY: the caller's promise is this function's whole contract.
    unsafe { ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context) }
}

/// C's `UCS_PTR_IS_ERR` and `UCS_PTR_STATUS`: the error that `pointer` encodes, if it is one.
#[inline]
pub fn ucs_ptr_error(pointer: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let value = pointer as isize;
    (ucs_status_t::UCS_ERR_LAST.0 as isize..0).contains(&value).then_some(ucs_status_t(value as _))
}
