//! What an agent sees of GPUs without the `device` feature: there is none.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::memory::reduction::Kernel;
use crate::{Error, Result};

pub(super) type Walk<'a> = &'a mut dyn FnMut(usize, &mut dyn FnMut(*mut u8, usize));

#[derive(Default)]
pub(crate) struct Gpus {}

#[derive(Default)]
pub(super) struct Flow {}

pub(crate) enum Gpu {}

pub(crate) enum After {}

impl Gpus {
    pub fn of(&self, _: *const u8, _: usize, _: bool) -> Result<Option<Arc<Gpu>>> {
        Ok(None)
    }
}

impl Gpu {
    pub(super) fn failure(&self) -> Option<Error> {
        match *self {}
    }

    pub(super) fn settle(&self) {}

    pub(super) unsafe fn pack(&self, _: &mut Flow, _: usize, _: Walk<'_>) -> Option<usize> {
        match *self {}
    }

    pub(super) fn take(&self, _: &mut Flow, _: &mut [u8]) -> Option<()> {
        match *self {}
    }

    pub(super) unsafe fn unpack(&self, _: &mut Flow, _: (&[u8], usize), _: Walk<'_>) -> Option<()> {
        match *self {}
    }

    pub(super) fn has_unpacked(&self, _: &Flow) -> Option<bool> {
        match *self {}
    }

    pub(super) unsafe fn update(&self, _: &Kernel, _: *mut u8, _: &[u8; 16]) -> Option<[u8; 8]> {
        match *self {}
    }
}

impl After {
    pub(super) fn is_over(&self) -> Result<bool> {
        match *self {}
    }
}
