//! Synchronisation that involves no window's memory: groups, their collectives, and the rules of
//! which epoch may follow which.

pub(crate) mod collective;
pub(crate) mod dissemination;
pub(crate) mod epochs;
pub(crate) mod team;
pub(crate) mod turns;
