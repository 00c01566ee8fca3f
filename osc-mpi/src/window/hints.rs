//! A window's info: the standard's hints and one of Open MPI's, of which some change what the engine does.

use std::ffi::{CStr, CString};

use parking_lot::Mutex;

use crate::error::Result;
use crate::host::Info;

const ORDERING: &CStr = c"accumulate_ordering";
const GRANULARITY: &CStr = c"mpi_accumulate_granularity";
const SINGLE_WORDS: &CStr = c"acc_single_intrinsic";
const NONCONTIGUOUS: &CStr = c"alloc_shared_noncontig";

/// Each hint with its default. The others are promises that the engine has no use for.
const HINTS: [(&CStr, &CStr); 8] = [
    (SINGLE_WORDS, c"false"),
    (ORDERING, c"rar,raw,war,waw"),
    (NONCONTIGUOUS, c"false"),
    (c"no_locks", c"false"),
    (c"accumulate_ops", c"same_op_no_op"),
    (GRANULARITY, c"0"),
    (c"same_size", c"false"),
    (c"same_disp_unit", c"false"),
];

pub struct Hints {
    /// Whether the accumulates of different threads keep their order.
    pub(super) ordered: bool,
    /// Whether the window is shared, and each part starts where the one before ends.
    pub(super) contiguous: bool,
    /// What the address of allocated memory has to be a multiple of.
    pub(super) alignment: usize,
    /// Whether this rank promises that each atomic is one word. Open MPI's hint alone allows one
    /// element of any size.
    pub(super) word_atomics: bool,
    shared: bool,
    values: Mutex<[CString; HINTS.len()]>,
}

impl Hints {
    pub(super) fn new(info: Info, shared: bool) -> Result<Self> {
        let says = |key, value| -> Result<_> { Ok(info.get(key)?.as_deref() == Some(value)) };
        let ordered = !says(ORDERING, c"none")?;
        let contiguous = shared && !says(NONCONTIGUOUS, c"true")?;
        let values = HINTS
            .map(|(key, value)| if key == ORDERING && !ordered { c"none" } else { value }.into());
        let alignment = info.get(c"mpi_minimum_memory_alignment")?;
        let alignment = alignment.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(1);
        let hints = Self {
            ordered,
            contiguous,
            alignment,
            word_atomics: says(SINGLE_WORDS, c"true")?
                && (says(GRANULARITY, c"4")? || says(GRANULARITY, c"8")?),
            shared,
            values: Mutex::new(values),
        };
        hints.set(info).map(|()| hints)
    }

    /// Notes the hints that are for this kind of window. Order, once given up, cannot be regained.
    pub fn set(&self, info: Info) -> Result<()> {
        for ((key, _), value) in HINTS.into_iter().zip(&mut *self.values.lock()) {
            let fixed =
                (key == NONCONTIGUOUS && !self.shared) || (key == ORDERING && !self.ordered);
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
