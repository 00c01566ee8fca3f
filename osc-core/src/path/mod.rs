//! The three ways to a target's memory, and the target's side of the batched one.
//!
//! Nothing here checks an operation: the raw window has. The exception is the [`inbox`], which
//! trusts no batch.

#![allow(unsafe_code)]

pub(crate) mod applier;
pub(crate) mod batch;
pub(crate) mod channel;
pub(crate) mod control;
pub(crate) mod direct;
pub(crate) mod inbox;
pub(crate) mod ledger;
#[cfg(any(test, fuzzing))]
pub(crate) mod model;
mod native;
pub(crate) mod regions;
mod reply;
mod shortcut;
pub(crate) mod stripe;
pub(crate) mod ticket;
pub(crate) mod transfer;
pub(crate) mod tray;

pub(crate) use reply::Outcome;
