//! What the processor and the operating system provide, and where they set limits.

pub(crate) mod fence;
pub(crate) mod fork;
pub(crate) mod limits;
pub(crate) mod room;
