//! The PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`.

#![allow(unsafe_code)]

mod abi;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::io::ErrorKind::AddrInUse;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::{env, ptr, slice};

use self::abi::{Api, Bytes, Data, Info, NO_INFO, Proc, Status, Value};
use super::environment;
use super::store::{Identity, Store};
use crate::error::{ensure, error};
use crate::sys::fork;
use crate::{Result, wire};

/// The shared-memory store of PMIx 4 refuses a value that does not fit one 4 MiB segment.
const CAPACITY: usize = 1 << 20;

pub(super) struct Client {
    api: Api,
    me: Proc,
}

impl Client {
    pub(super) fn connect() -> Result<(Box<dyn Store>, Identity)> {
        // Without a server libpmix would make up a job of one rank.
        let rank: u32 = environment::required("PMIX_RANK")?;
        ensure!(
            env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI")),
            Launcher,
            "the launcher set PMIX_RANK={rank} but no PMIX_SERVER_URI"
        );
        ensure!(
            claim_rank(),
            Launcher,
            "another process is rank {rank} of this job: a rank started this one, which inherited \
             PMIX_RANK. Remove that and OMPI_COMM_WORLD_SIZE from its environment to run it alone"
        );
        let me = Proc { namespace: [0; 256], rank };
        let mut client = Self { api: Api::load()?, me };
        // SAFETY: `me` is writable, and there are no options.
        let status = unsafe { (client.api.init)(&mut client.me, NO_INFO, 0) };
        client.check("PMIx_Init", status)?;
        let size = client.fetch(abi::RANK_WILDCARD, abi::JOB_SIZE, abi::TYPE_UINT32)?;
        let size = bytemuck::pod_read_unaligned::<u32>(&size) as usize;
        let (events, on_event) = (&abi::LOST_CONNECTION, abi::note_lost_connection);
        let (register, none) = (client.api.register_event_handler, ptr::null());
        // SAFETY: the codes are static, and there are no options and no callback.
        unsafe { register(events.as_ptr(), events.len(), NO_INFO, 0, on_event, none, none) };
        let rank = client.me.rank as usize;
        Ok((Box::new(client), Identity { rank, size, launcher: "pmix", capacity: CAPACITY }))
    }

    /// The bytes of a value, which must be of the type `kind`.
    fn fetch(&self, rank: u32, key: &CStr, kind: u16) -> Result<Vec<u8>> {
        let (owner, mut value) = (Proc { rank, ..self.me }, ptr::null_mut());
        // SAFETY: the pointers are valid for the call, and there are no options.
        let status = unsafe { (self.api.get)(&owner, key.as_ptr(), NO_INFO, 0, &mut value) };
        self.check("PMIx_Get", status)?;
        ensure!(!value.is_null(), Launcher, "PMIx has no {key:?}");
        // SAFETY: the call has just allocated it.
        let bytes = unsafe { take(value, kind) };
        bytes.ok_or_else(|| error!(Launcher, "PMIx gave a {key:?} of the wrong type"))
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let why = unsafe { CStr::from_ptr((self.api.error_string)(status)) };
        Err(error!(Launcher, "{call} failed: {}", why.to_string_lossy()))
    }
}

impl Store for Client {
    fn host_ranks(&mut self, _: Identity) -> Option<Vec<usize>> {
        let peers = self.fetch(abi::RANK_WILDCARD, abi::LOCAL_PEERS, abi::TYPE_STRING).ok()?;
        let ranks = str::from_utf8(&peers).ok()?.split(',').map(|rank| rank.parse().ok());
        Some(ranks.collect::<Option<BTreeSet<_>>>()?.into_iter().collect())
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let key = c_key(key);
        let bytes = Bytes { start: value.as_ptr().cast_mut(), len: value.len() };
        let mut value = Value { kind: abi::TYPE_BYTES, data: Data { bytes } };
        // SAFETY: the call copies the key and the bytes, and writes to neither.
        let status = unsafe { (self.api.put)(abi::SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.check("PMIx_Put", status)
    }

    fn fence(&mut self) -> Result<()> {
        // SAFETY: the library is initialised.
        self.check("PMIx_Commit", unsafe { (self.api.commit)() })?;
        let (all, collect) =
            (Proc { rank: abi::RANK_WILDCARD, ..self.me }, Info::flag(abi::COLLECT_DATA));
        // SAFETY: each pointer is to one element, as its count says.
        self.check("PMIx_Fence", unsafe { (self.api.fence)(&all, 1, &collect, 1) })
            .map_err(|error| error!(Launcher, "{error}; another rank may have ended"))
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.fetch(rank as u32, &c_key(key), abi::TYPE_BYTES)
    }

    fn is_lost(&self) -> bool {
        abi::IS_LOST.load(Ordering::Relaxed)
    }

    fn finalize(&mut self) {
        // SAFETY: it undoes our one `PMIx_Init`; the library counts its users.
        unsafe { (self.api.finalize)(NO_INFO, 0) };
    }

    fn abort(&mut self) {
        // An exit without `PMIx_Finalize` is a failure already, and `PMIx_Abort` would wait.
    }
}

/// Says whether this process is the first that lives to take the rank which PMIx's variables name.
///
/// A rank's children inherit those, and the server would take one for the rank and leave it waiting
/// for the others. The claim is the name of a socket, which takes no messages and ends with us.
pub(crate) fn claim_rank() -> bool {
    static CLAIM: LazyLock<Result<Option<UnixDatagram>, ()>> = LazyLock::new(|| {
        let names_rank = |name: &str| {
            ["PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI"].iter().any(|it| name.starts_with(it))
        };
        let variables = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(names_rank));
        let rank = BTreeSet::from_iter(variables);
        if rank.is_empty() {
            return Ok(None);
        }
        let address = SocketAddr::from_abstract_name(format!("osc-{:x}", wire::digest(rank)));
        match address.and_then(|address| UnixDatagram::bind_addr(&address)) {
            Err(why) if why.kind() == AddrInUse => Err(()),
            bound => Ok(bound.ok().inspect(|socket| {
                let _ = socket.shutdown(Shutdown::Both);
                fork::close_in_children(socket.as_raw_fd());
            })),
        }
    });
    CLAIM.is_ok()
}

fn c_key(key: &str) -> CString {
    CString::new(key).expect("keys are made of letters, digits and hyphens")
}

/// A copy of the bytes of `value`, if it is of the type `wanted`.
///
/// # Safety
///
/// `PMIx_Get` allocated `value`, which this frees.
unsafe fn take(value: *mut Value, wanted: u16) -> Option<Vec<u8>> {
    // SAFETY: the kind says which member is set, and the value owns what that points to. Both came
    // from `malloc`. Before 4.2.3 the way to release them is a macro that does just this, so there
    // is no function to call.
    unsafe {
        let &Value { kind, ref data } = &*value;
        let (copy, owned) = match kind {
            abi::TYPE_UINT32 => (Some(data.uint32.to_ne_bytes().into()), ptr::null_mut()),
            abi::TYPE_STRING if !data.string.is_null() => {
                (Some(CStr::from_ptr(data.string).to_bytes().into()), data.string.cast())
            }
            abi::TYPE_BYTES if !data.bytes.start.is_null() => {
                let Bytes { start, len } = data.bytes;
                (Some(slice::from_raw_parts(start, len).into()), start.cast())
            }
            _ => (None, ptr::null_mut()),
        };
        libc::free(owned);
        libc::free(value.cast());
        copy.filter(|_| kind == wanted)
    }
}
