//! A GPU's memory, as a window and as the origin's buffer.
//!
//! [`queue`] applies batches to this rank's part, [`remote`] maps a local peer's, and [`pipeline`]
//! stages a buffer through the pinned [`slot`]s of a [`pool`].

mod part;
pub(crate) mod pipeline;
mod pool;
mod queue;
mod remote;
mod slot;

pub(crate) use part::{Part, is_on_device};
pub(crate) use pool::Staging;
pub(crate) use remote::{Mapping, Remote};
