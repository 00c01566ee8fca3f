//! What the engine sees of GPUs without the `device` feature: neither type has a value.

#![allow(unsafe_code)]

use super::pools::Pools;
use crate::Result;
use crate::memory::kind::QueuedMemory;
use crate::memory::transfer::Transfer;

pub(crate) fn is_on_device(_: *const u8) -> Result<bool> {
    Ok(false)
}

#[derive(Clone, Copy)]
pub(crate) enum Part {}

impl Part {
    pub unsafe fn open(
        _: &Pools,
        _: *mut u8,
        _: usize,
    ) -> Result<Option<(Self, Box<dyn QueuedMemory>)>> {
        Ok(None)
    }

    pub fn export(self) -> Vec<u8> {
        match self {}
    }
}

pub(crate) enum Remote {}

impl Remote {
    pub fn new(_: Option<&[u8]>, _: Option<Part>) -> Option<Self> {
        None
    }

    pub fn copy(&self, _: &Pools, _: &Transfer) -> bool {
        match *self {}
    }

    pub fn unmap(&self) {}
}
