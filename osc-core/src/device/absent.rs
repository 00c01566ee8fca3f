//! What the engine sees of GPUs without the `device` feature. No owner or remote can exist, so the
//! compiler removes every branch that has one.

#![allow(unsafe_code)]

use crate::Result;
use crate::path::transfer::{Action, Span, Transfer};
use crate::runtime::Runtime;
use crate::runtime::message::{Address, Envelope};
use crate::runtime::port::Port;

pub(crate) fn is_on_device(_: *const u8) -> Result<bool> {
    Ok(false)
}

#[derive(Default)]
pub(crate) struct Backlog;

pub(crate) enum Owner {}

impl Owner {
    pub unsafe fn of(_: &Runtime, _: *mut u8, _: usize) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn advert(&self, _: bool) -> Vec<u8> {
        match *self {}
    }

    pub fn push(&self, _: (Action, Span), _: &[u8], _: usize, _: &mut Backlog) {}

    pub fn has_caught_up(&self, _: &mut Backlog) -> bool {
        match *self {}
    }

    pub fn answer(&self, _: &Port, _: (Address, Envelope), _: Vec<u8>, _: Backlog) {}

    pub fn advance(&self, _: &Port) {}

    pub fn is_busy(&self) -> bool {
        match *self {}
    }

    pub fn close(&self) {}
}

pub(crate) enum Remote {}

impl Remote {
    pub fn of(_: &Runtime, _: usize, _: &[u8], _: Option<&Owner>) -> Option<Self> {
        None
    }

    pub unsafe fn try_copy(&self, _: &Runtime, _: &Transfer) -> bool {
        match *self {}
    }

    pub fn unmap(&self) {}
}
