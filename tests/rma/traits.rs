//! The traits that programs rely on, most of which a new field could take away unnoticed. The
//! compiler checks these.

use std::fmt::Debug;
use std::hash::Hash;

use osc_core::*;

const fn shared<T: Debug + Send + Sync>() {}
const fn cloned<T: Clone + Debug + Send + Sync>() {}
const fn value<T: Copy + Debug + Eq + Hash + Send + Sync>() {}
const fn error<T: std::error::Error + Send + Sync + 'static>() {}
const fn movable<T: Debug + Send>() {}
const fn lendable<T: Debug + Sync>() {}

const _: () = {
    shared::<(World, Window<u8>, Epoch<u8>, Request<Vec<u8>>)>();
    shared::<(LockAll<u8>, OwnedLockAll<u8>, Fence<u8>, Access<u8>, Exposure)>();
    shared::<(Array<u8>, ReadOnly<u8>, Mailbox<u8>)>();
    movable::<Sender<u8, ()>>();
    shared::<(raw::Window, raw::Request)>();
    cloned::<(Group, WindowBuilder, View<u8>, Layout, Stats, Spawner, JobStatus, Error)>();
    value::<(ErrorKind, LockKind, Op, Path, raw::Scalar)>();
    error::<Error>();
    error::<Refused<World>>();
    error::<Refused<Window<u8>>>();
    movable::<WorldBuilder>();
    lendable::<Lock<u8>>();
};

#[cfg(feature = "device")]
const _: () = {
    use osc_core::device::*;
    shared::<(DeviceBuffer<u8>, &DeviceSlice<u8>, OwnedLockAll<u8, DeviceWindow<u8>>)>();
    cloned::<MemoryInfo>();
    value::<(Backend, Device, MemoryKind)>();
};
