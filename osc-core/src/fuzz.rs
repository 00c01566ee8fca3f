//! The entry points of the targets in `fuzz/`. Each panics if a parser misbehaves on its input.

/// Decodes `stream` as PMI-1.
pub fn pmi1_lines(stream: &[u8]) {
    crate::sys::launcher::pmi1::line::check(stream);
}

/// Checks and applies a batch: all but the first byte, which picks the window and its state.
pub fn batch(input: &[u8]) {
    if let Some((&scene, batch)) = input.split_first() {
        let _verdict = crate::protocol::aggregated::model::check(scene, batch);
    }
}

/// Decodes `input` as a token, and as what an agent is sent.
pub fn agent(input: &[u8]) {
    crate::agent::model::check_token(input);
    let _served = crate::agent::model::serve(input);
}
