//! Memory that other processes can reach, and the ways of touching it.

#![allow(unsafe_code)]

pub(crate) mod kernel;
pub(crate) mod process;
pub(crate) mod racy;
pub(crate) mod segment;
