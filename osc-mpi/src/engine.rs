//! The engine's life, which lies within the host's, and the progress that each owes the other.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use osc_core::{Bootstrap, ErrorKind, World};
use parking_lot::Mutex;

use crate::datatype;
use crate::error::{self, Result, error};
use crate::host::{Comm, check, output, skip_copy, sys};
use crate::window::Window;

static WORLD: Mutex<Option<World>> = Mutex::new(None);
/// A copy of `MPI_COMM_WORLD` that carries no message of the program's.
static PRIVATE: OnceLock<Comm> = OnceLock::new();

/// One in this many calls that need not wait lets the host progress.
const CALLS_PER_POKE: u32 = 1024;

struct HostBootstrap {
    comm: Comm,
    rank: usize,
    size: usize,
}

impl Bootstrap for HostBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> osc_core::Result<Vec<Vec<u8>>> {
        let gathered = self.comm.all_gather(mine);
        gathered.map_err(|why| osc_core::Error::new(ErrorKind::Launcher, why.message()))
    }

    fn name(&self) -> &str {
        "mpi"
    }
}

/// Starts the engine on all ranks, once the host has started.
pub fn start() -> Result<()> {
    // One of the host's two ways to start may call the other.
    if PRIVATE.get().is_some() {
        return Ok(());
    }
    let comm = Comm::world().duplicate()?;
    let _ = PRIVATE.set(comm);
    datatype::start()?;
    let world = World::builder()
        .bootstrap(HostBootstrap { comm, rank: comm.rank()?, size: comm.group()?.size()? })
        .wait_hook(poke_host)
        .kernels(&datatype::KERNELS)
        .init()?;
    *WORLD.lock() = Some(world);
    finish_with_host()
}

/// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`, newest first. This one is
/// the oldest, so the callbacks of the program's own can still use windows.
fn finish_with_host() -> Result<()> {
    extern "C" fn delete(_: sys::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        error::guard("MPI_Finalize", Comm::world(), finish)
    }

    let nothing = ptr::null_mut();
    // SAFETY: the callbacks do not unwind, and the first call stores the key that the others take.
    unsafe {
        let create =
            |key| sys::PMPI_Comm_create_keyval(Some(skip_copy), Some(delete), key, nothing);
        let mut key = output(create)?;
        check(sys::PMPI_Comm_set_attr(sys::OSC_COMM_SELF, key, nothing))?;
        check(sys::PMPI_Comm_free_keyval(&mut key))
    }
}

fn finish() -> Result<()> {
    let (Some(world), Some(comm)) = (WORLD.lock().take(), PRIVATE.get()) else { return Ok(()) };
    Window::all().try_for_each(Window::abandon_epochs)?;
    // Ranks may get here hours apart, which the engine would report as a stall.
    comm.barrier()?;
    world.finalize().map_err(osc_core::Error::from)?;
    datatype::finish()?;
    comm.free()
}

/// The engine's group of all ranks.
pub fn world() -> Result<osc_core::Group> {
    WORLD.lock().as_deref().cloned().ok_or_else(|| {
        error!(ERR_UNSUPPORTED_OPERATION, "osc-mpi needs MPI_Init, and serves no MPI session alone")
    })
}

/// For the host's calls that a program may spin on. The engine's own thread would serve as well,
/// but it has to be woken, and then to find a core.
#[inline]
pub fn poke_engine() {
    if Window::any_exists()
        && let Some(Some(world)) = WORLD.try_lock().as_deref()
    {
        world.poll();
    }
}

/// Lets the host's messages progress.
pub fn poke_host() {
    PRIVATE.get().inspect(|comm| comm.probe());
}

/// For the calls that a program may spin on. On shared memory they never wait, so the engine never
/// calls its hook, though the peer that the program waits for may itself wait for a message.
#[inline]
pub fn poke_host_sometimes() {
    thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
    let earlier = CALLS.with(|calls| calls.replace(calls.get().wrapping_add(1)));
    if earlier.is_multiple_of(CALLS_PER_POKE) {
        poke_host();
    }
}
