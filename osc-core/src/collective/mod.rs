//! Groups of ranks and their collectives.

mod algorithms;
pub(crate) mod dissemination;
mod team;

pub(crate) use algorithms::{Call, Kind, Turn};
pub(crate) use team::Team;
