//! Memory registered for UCX's own puts and gets.

use std::ptr;
use std::sync::Arc;

use ucx_sys::{self as sys, ucp_mem_map_params_field as field};

use super::{Context, Status};
use crate::Result;

pub(crate) struct Registration {
    handle: sys::ucp_mem_h,
    context: Arc<Context>,
}

// SAFETY: a registration belongs to the context, which any thread may use.
unsafe impl Send for Registration {}

impl Registration {
    /// # Safety
    ///
    /// The `len` bytes at `base` outlive the registration, and peers may write them at any time.
    pub unsafe fn new(context: Arc<Context>, base: *mut u8, len: usize) -> Result<Self> {
        let fields = field::UCP_MEM_MAP_PARAM_FIELD_ADDRESS | field::UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params = sys::ucp_mem_map_params_t {
            field_mask: fields.0.into(),
            address: base.cast(),
            length: len,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the caller vouches for the memory.
        Status::check(unsafe { sys::ucp_mem_map(context.handle(), &params, &mut handle) })
            .map_err(|status| {
                status.failed_to(&format!("register {len} bytes (check ulimit -l)"))
            })?;
        Ok(Self { handle, context })
    }

    /// The key that a peer needs to reach this memory.
    pub fn packed_key(&self) -> Result<Vec<u8>> {
        let (mut key, mut len) = (ptr::null_mut(), 0);
        // SAFETY: both handles are live. UCX returns `len` bytes, copied before they are released.
        unsafe {
            Status::check(sys::ucp_rkey_pack(
                self.context.handle(),
                self.handle,
                &mut key,
                &mut len,
            ))
            .map_err(|status| status.failed_to("pack a remote key"))?;
            let copy = std::slice::from_raw_parts(key.cast::<u8>(), len).to_vec();
            sys::ucp_rkey_buffer_release(key);
            Ok(copy)
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: both handles are live. A failure leaves nothing more to undo.
        unsafe { sys::ucp_mem_unmap(self.context.handle(), self.handle) };
    }
}
