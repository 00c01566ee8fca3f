//! Groups of ranks and their collectives.
//!
//! Each collective begins with a pass of [`dissemination`], which shows that all ranks are in the same
//! call and carries whatever is short. Long blocks follow by [`stream`], straight between the
//! program's buffers.

pub(crate) mod all_to_all;
pub(crate) mod barrier;
pub(crate) mod broadcast;
pub(crate) mod dissemination;
pub(crate) mod gather;
pub(crate) mod mailbox;
pub(crate) mod reduce;
mod stream;
mod team;
mod turn;

pub(crate) use team::Team;
pub(crate) use turn::{Call, Kind, Turn};
