//! Starting from the communicator of an MPI library that is initialised, and stays so.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::Result;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use osc_core::{Bootstrap, Error, Op, World};
use osc_tests::{Job, Launcher, Outcome, rank};

const RANKS: usize = 2;

/// A pointer in Open MPI and an `int` in MPICH, which travel in the same register.
type Handle = usize;
type Broadcast = unsafe extern "C" fn(*mut c_void, c_int, Handle, c_int, Handle) -> c_int;

#[derive(Clone, Copy)]
struct Communicator {
    broadcast: Broadcast,
    world: Handle,
    byte: Handle,
}

impl Communicator {
    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        let (data, len) = (bytes.as_mut_ptr().cast(), bytes.len() as c_int);
        // SAFETY: MPI is initialised, the handles are its own, and the buffer has `len` bytes.
        assert_eq!(unsafe { (self.broadcast)(data, len, self.byte, root as c_int, self.world) }, 0);
    }
}

impl Bootstrap for Communicator {
    fn rank(&self) -> usize {
        rank()
    }

    fn size(&self) -> usize {
        RANKS
    }

    fn all_gather(&mut self, mine: &[u8]) -> osc_core::Result<Vec<Vec<u8>>> {
        let from = |root| {
            let (mut len, mut bytes) = (mine.len().to_ne_bytes(), mine.to_vec());
            self.broadcast(&mut len, root);
            bytes.resize(usize::from_ne_bytes(len), 0);
            // Open MPI takes the address of an empty vector for `MPI_IN_PLACE`.
            bytes.reserve(1);
            self.broadcast(&mut bytes, root);
            bytes
        };
        Ok((0..RANKS).map(from).collect())
    }
}

/// Loads and initialises the MPI library `name`, uses 100 worlds, and finalizes it.
fn cycle_beside(name: &str, handles: fn(&Library) -> Result<[Handle; 2]>) -> Result<()> {
    type Init = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    // SAFETY: the types are those of the MPI standard, and the library is never unloaded.
    let (communicator, finalize) = unsafe {
        let mpi = Box::leak(Box::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?));
        assert_eq!(mpi.get::<Init>(b"MPI_Init")?(ptr::null_mut(), ptr::null_mut()), 0);
        let [world, byte] = handles(mpi)?;
        let finalize = *mpi.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize")?;
        (Communicator { broadcast: *mpi.get(b"MPI_Bcast")?, world, byte }, finalize)
    };
    for _ in 0..100 {
        let world = World::builder().bootstrap(communicator).init()?;
        let window = world.allocate::<u64>(1)?;
        window.lock_all()?.accumulate(Op::Sum, &[1], 0, 0)?;
        communicator.broadcast(&mut [0], 1);
        if rank() == 0 {
            assert_eq!(window.local().load(0)?, 2);
        }
        window.free()?;
        world.finalize().map_err(Error::from)?;
    }
    // SAFETY: MPI is initialised, and no world is left.
    assert_eq!(unsafe { finalize() }, 0);
    Ok(())
}

fn job(launcher: Launcher) -> Job {
    Job::new(RANKS).launcher(launcher)
}

#[test]
fn a_hundred_worlds_start_from_open_mpi_and_leave_it_working() {
    let handles = |mpi: &Library| {
        // SAFETY: only the symbols' addresses are used.
        let address = |name| Ok(unsafe { mpi.get::<*mut c_void>(name) }?.into_raw() as Handle);
        let [world, byte]: [Result<Handle>; 2] =
            [&b"ompi_mpi_comm_world"[..], b"ompi_mpi_byte"].map(address);
        Ok([world?, byte?])
    };
    let job = job(Launcher::OpenMpi).env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,vader");
    job.launch(|| cycle_beside("libmpi.so.40", handles), Outcome::assert_success);
}

#[test]
fn a_hundred_worlds_start_from_mpich_and_leave_it_working() {
    // `MPI_COMM_WORLD` and `MPI_BYTE`, as MPICH's binary interface fixes them.
    let handles = |_: &Library| Ok([0x4400_0000, 0x4c00_010d]);
    job(Launcher::Mpich)
        .launch(|| cycle_beside("libmpich.so.12", handles), Outcome::assert_success);
}
