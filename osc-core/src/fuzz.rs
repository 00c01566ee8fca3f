//! The entry points of the targets in `fuzz/`. Each panics if a parser misbehaves on its input.

/// Decodes `stream` as PMI-1.
pub fn pmi1_lines(stream: &[u8]) {
    crate::bootstrap::pmi1::line::check(stream);
}
