//! The bindings to `c/host.h`, and the predefined handles of `c/host.c`.

// Bindgen declares all of the host's `PMPI_` functions, and this library calls only some.
#[allow(dead_code, missing_docs, nonstandard_style)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/host.rs"));
}

pub use generated::*;

unsafe extern "C" {
    pub safe static OSC_COMM_NULL: MPI_Comm;
    pub safe static OSC_COMM_SELF: MPI_Comm;
    pub safe static OSC_COMM_WORLD: MPI_Comm;
    pub safe static OSC_BYTE: MPI_Datatype;
    pub safe static OSC_DATATYPE_NULL: MPI_Datatype;
    pub safe static OSC_INT: MPI_Datatype;
    pub safe static OSC_ERRHANDLER_NULL: MPI_Errhandler;
    pub safe static OSC_ERRORS_ABORT: MPI_Errhandler;
    pub safe static OSC_ERRORS_ARE_FATAL: MPI_Errhandler;
    pub safe static OSC_ERRORS_RETURN: MPI_Errhandler;
    pub safe static OSC_GROUP_EMPTY: MPI_Group;
    pub safe static OSC_GROUP_NULL: MPI_Group;
    pub safe static OSC_INFO_NULL: MPI_Info;
    pub safe static OSC_MAX: MPI_Op;
    pub safe static OSC_WIN_NULL: MPI_Win;
    pub safe static OSC_STATUSES_IGNORE: *mut MPI_Status;
}
