//! The harness of the multi-process tests.
