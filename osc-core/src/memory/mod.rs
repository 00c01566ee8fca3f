//! Memory that other processes can reach, what describes an access to it, and the ways of touching it.

pub(crate) mod control;
pub(crate) mod kind;
pub(crate) mod layout;
pub(crate) mod list;
pub(crate) mod lock_free;
pub(crate) mod node_bias;
pub(crate) mod racy;
pub(crate) mod reduction;
pub(crate) mod regions;
pub(crate) mod segment;
pub(crate) mod stripe;
pub(crate) mod ticket;
pub(crate) mod transfer;
