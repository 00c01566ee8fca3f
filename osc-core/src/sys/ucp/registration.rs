//! Memory registered for UCX's own puts and gets.

use std::ptr;
use std::sync::Arc;

use ucx_sys::{self as sys, ucp_mem_map_params_field as field};

use super::{Context, attempt};
use crate::Result;

/// Where some memory is. UCX is always told, which spares it asking a driver.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "device"), expect(dead_code, reason = "all memory is the host's"))]
#[repr(u32)]
pub(crate) enum MemoryType {
    Host = sys::ucs_memory_type::UCS_MEMORY_TYPE_HOST.0,
    Cuda = sys::ucs_memory_type::UCS_MEMORY_TYPE_CUDA.0,
    Rocm = sys::ucs_memory_type::UCS_MEMORY_TYPE_ROCM.0,
}

/// A window's memory. It neither inherits a registration from UCX's cache nor leaves one there: UCX
/// does not see memory go if an allocator makes its own system calls, and a key that stays cached
/// stays valid, and its pages pinned.
pub(crate) struct Registration {
    handle: sys::ucp_mem_h,
    memory: *mut [u8],
    context: Arc<Context>,
}

// SAFETY: a registration belongs to the context, which any thread may use.
unsafe impl Send for Registration {}

impl Context {
    /// Whether its puts and gets take such memory. Before 1.16 they take any for the host's.
    #[cfg(feature = "device")]
    pub fn supports(&self, memory: MemoryType) -> bool {
        let field_mask = sys::ucp_context_attr_field::UCP_ATTR_FIELD_MEMORY_TYPES.0.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live. A failure leaves the answer empty.
        unsafe { sys::ucp_context_query(self.handle, &mut attributes) };
        attributes.memory_types >> memory as u32 & 1 != 0
            && super::config::loaded_version() >= (1, 16)
    }

    /// Whether UCX can use these bytes as the buffer of a put or get. It registers a long one, as
    /// writable even for a put, and its failure to would break the connection. What this registers
    /// is then in its cache.
    ///
    /// # Safety
    ///
    /// The bytes are valid.
    #[inline]
    pub unsafe fn can_transfer(&self, buffer: *const u8, len: usize, memory: MemoryType) -> bool {
        // SAFETY: the caller vouches for the bytes, whose handle nothing else sees.
        (len < self.registers_from && memory == MemoryType::Host)
            || unsafe { self.map(buffer.cast_mut(), len, memory).map(|it| self.unmap(it)).is_ok() }
    }

    #[inline(never)]
    unsafe fn map(&self, base: *mut u8, len: usize, memory: MemoryType) -> Result<sys::ucp_mem_h> {
        let fields = field::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | field::UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | field::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let params = sys::ucp_mem_map_params_t {
            field_mask: fields.0.into(),
            address: base.cast(),
            length: len,
            memory_type: sys::ucs_memory_type(memory as u32),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the caller vouches for the memory.
        let map = || unsafe { sys::ucp_mem_map(self.handle, &params, &mut handle) };
        attempt(format_args!("register {len} bytes"), map).map(|_| handle)
    }

    unsafe fn unmap(&self, memory: sys::ucp_mem_h) {
        // SAFETY: the caller vouches for the handle. A failure leaves nothing more to undo.
        unsafe { sys::ucp_mem_unmap(self.handle, memory) };
    }
}

impl Registration {
    /// # Safety
    ///
    /// The `len` bytes at `base` outlive the registration, and peers may write them at any time.
    pub unsafe fn new(
        context: Arc<Context>,
        base: *mut u8,
        len: usize,
        kind: MemoryType,
    ) -> Result<Self> {
        let memory = ptr::slice_from_raw_parts_mut(base, len);
        evict(memory);
        // SAFETY: the caller's promise.
        let handle = unsafe { context.map(base, len, kind) }?;
        Ok(Self { handle, memory, context })
    }

    /// The key that a peer needs to reach this memory.
    pub fn packed_key(&self) -> Result<Vec<u8>> {
        let (mut key, mut len) = (ptr::null_mut(), 0);
        // SAFETY: both handles are live. UCX returns `len` bytes, copied before they are released.
        unsafe {
            let pack = || sys::ucp_rkey_pack(self.context.handle, self.handle, &mut key, &mut len);
            attempt("pack a remote key", pack)?;
            let copy = std::slice::from_raw_parts(key.cast::<u8>(), len).to_vec();
            sys::ucp_rkey_buffer_release(key);
            Ok(copy)
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and this context's.
        unsafe { self.context.unmap(self.handle) };
        evict(self.memory);
    }
}

/// Drops whatever overlaps `memory` from UCX's caches. A registration in use lasts until that ends.
fn evict(memory: *mut [u8]) {
    // SAFETY: the call only tells the caches, and touches no memory.
    unsafe { sys::ucm_vm_munmap(memory.cast(), memory.len()) }
}
