//! What the processor and the operating system provide, and where they set limits.

pub(crate) mod fence;
