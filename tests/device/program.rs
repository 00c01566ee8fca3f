//! The calls that a program makes to its GPU driver itself, and the stand-ins' own.

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_NOW};
use osc_core::device::{Backend, Device};

/// The ways to allocate that a `DeviceBuffer` does not use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allocation {
    Plain,
    /// From a stream-ordered pool, which has no IPC handles. CUDA only.
    Pooled,
    Managed,
    Pinned,
    /// The host's own memory, registered with the driver.
    Locked,
}

/// The driver that the library has loaded. What it allocates is never freed.
pub struct Driver {
    library: Library,
    device: Device,
}

/// Calls a function of the driver's by its name and the types of its arguments.
macro_rules! call {
    ($driver:expr, $name:expr, ($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the types are those of the header, and the arguments valid.
        unsafe {
            $driver.library.get::<unsafe extern "C" fn($($type),*) -> $result>($name.as_bytes())?($($argument),*)
        }
    };
    ($driver:expr, $name:expr, ($($argument:expr => $type:ty),*)) => {{
        let status = call!($driver, $name, ($($argument => $type),*) -> c_uint);
        ensure!(status == 0, "{} returned {status}", $name);
    }};
}

type Out = *mut *mut c_void;

impl Driver {
    pub fn of(device: Device) -> Result<Self> {
        let names: &[&str] = match device.backend() {
            Backend::Cuda => &["libcuda.so.1"],
            _ => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
        };
        // SAFETY: it loads nothing new.
        let open = |name| unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok();
        Ok(Self { library: names.iter().find_map(open).context("no driver is loaded")?, device })
    }

    /// The ways that this driver has.
    pub fn allocations(&self) -> impl Iterator<Item = Allocation> + use<> {
        use Allocation::*;
        [Plain, Managed, Pinned, Locked].into_iter().chain(self.is_cuda().then_some(Pooled))
    }

    /// `len` elements, of unspecified values.
    pub fn allocate(&self, how: Allocation, len: usize) -> Result<*mut u64> {
        let (mut memory, bytes) = (ptr::null_mut(), len * size_of::<u64>());
        let name = |cuda, hip| if self.is_cuda() { cuda } else { hip };
        self.with_current(self.device.ordinal(), || {
            match how {
                Allocation::Plain => {
                    call!(self, name("cuMemAlloc_v2", "hipMalloc"), (&mut memory => Out, bytes => usize))
                }
                Allocation::Pooled => {
                    call!(self, "cuMemAllocAsync", (&mut memory => Out, bytes => usize, 0 => usize));
                    call!(self, "cuStreamSynchronize", (0 => usize));
                }
                Allocation::Managed | Allocation::Pinned => {
                    let name = match how {
                        Allocation::Managed => name("cuMemAllocManaged", "hipMallocManaged"),
                        _ => name("cuMemHostAlloc", "hipHostMalloc"),
                    };
                    call!(self, name, (&mut memory => Out, bytes => usize, 1 => c_uint))
                }
                Allocation::Locked => {
                    // With a page to spare on each side, it shares none with other memory.
                    let pages = vec![0u8; bytes + 3 * 4096].leak();
                    memory = pages.as_mut_ptr().map_addr(|at| at.next_multiple_of(4096)).cast();
                    let name = name("cuMemHostRegister_v2", "hipHostRegister");
                    call!(self, name, (memory => *mut c_void, bytes => usize, 1 => c_uint))
                }
            }
            Ok(memory.cast())
        })
    }

    /// Runs `work` with a device current, and then makes current what was before.
    pub fn with_current<R>(&self, ordinal: usize, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let (before, mut context) = (self.current()?, ptr::null_mut());
        if !self.is_cuda() {
            call!(self, "hipSetDevice", (ordinal as c_int => c_int));
            let result = work();
            call!(self, "hipSetDevice", (before as c_int => c_int));
            return result;
        }
        call!(self, "cuDevicePrimaryCtxRetain", (&mut context => Out, ordinal as c_int => c_int));
        call!(self, "cuCtxPushCurrent_v2", (context => *mut c_void));
        let result = work();
        call!(self, "cuCtxPopCurrent_v2", (&mut context => Out));
        result
    }

    /// Stands for this thread's current context or device.
    pub fn current(&self) -> Result<isize> {
        let (mut context, mut ordinal) = (0, 0);
        match self.is_cuda() {
            true => call!(self, "cuCtxGetCurrent", (&mut context => *mut isize)),
            false => call!(self, "hipGetDevice", (&mut ordinal => *mut c_int)),
        }
        Ok(context + ordinal as isize)
    }

    /// HIP's last error on this thread.
    pub fn last_error(&self) -> Result<c_uint> {
        Ok(if self.is_cuda() { 0 } else { call!(self, "hipPeekAtLastError", () -> c_uint) })
    }

    /// One of a stand-in's counts, by its name in `drivers/gpu.h`.
    pub fn count(&self, name: &str) -> Result<c_long> {
        Ok(call!(self, format!("stand_in_{name}"), () -> c_long))
    }

    /// One of a stand-in's switches, by its name in `drivers/gpu.h`.
    pub fn switch(&self, name: &str) -> Result<()> {
        call!(self, format!("stand_in_{name}"), () -> ());
        Ok(())
    }

    fn is_cuda(&self) -> bool {
        self.device.backend() == Backend::Cuda
    }
}
