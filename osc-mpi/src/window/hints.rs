//! A window's info: the standard's hints, of which two change what the engine does.

use std::ffi::{CStr, CString};

use parking_lot::Mutex;

use crate::error::Result;
use crate::host::Info;

const ORDERING: &CStr = c"accumulate_ordering";
const NONCONTIGUOUS: &CStr = c"alloc_shared_noncontig";

/// Each hint with its default. The others are promises that the engine has no use for.
const HINTS: [(&CStr, &CStr); 7] = [
    (ORDERING, c"rar,raw,war,waw"),
    (NONCONTIGUOUS, c"false"),
    (c"no_locks", c"false"),
    (c"accumulate_ops", c"same_op_no_op"),
    (c"mpi_accumulate_granularity", c"0"),
    (c"same_size", c"false"),
    (c"same_disp_unit", c"false"),
];

pub struct Hints {
    /// Whether the accumulates of different threads keep their order.
    pub(super) ordered: bool,
    pub(super) contiguous: bool,
    values: Mutex<[CString; HINTS.len()]>,
}

impl Hints {
    pub(super) fn new(info: Info, shared: bool) -> Result<Self> {
        let says = |key, value| -> Result<_> { Ok(info.get(key)?.as_deref() == Some(value)) };
        let (ordered, contiguous) = (!says(ORDERING, c"none")?, !says(NONCONTIGUOUS, c"true")?);
        let values = HINTS.map(|(key, default)| match key {
            _ if key == ORDERING && !ordered => c"none".into(),
            _ if key == NONCONTIGUOUS && shared && !contiguous => c"true".into(),
            _ => default.into(),
        });
        let hints = Self { ordered, contiguous, values: Mutex::new(values) };
        hints.set(info).map(|()| hints)
    }

    /// Takes the hints that can still apply. The layout cannot change, nor can order be regained.
    pub fn set(&self, info: Info) -> Result<()> {
        for ((key, _), value) in HINTS.into_iter().zip(&mut *self.values.lock()) {
            let fixed = key == NONCONTIGUOUS || (key == ORDERING && !self.ordered);
            if let Some(given) = info.get(key)?.filter(|_| !fixed) {
                *value = given;
            }
        }
        Ok(())
    }

    pub fn get(&self) -> Result<Info> {
        let values = self.values.lock();
        Info::new(HINTS.iter().zip(&*values).map(|((key, _), value)| (*key, value.as_c_str())))
    }
}
