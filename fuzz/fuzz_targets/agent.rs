//! Feeds arbitrary bytes to the decoders of an agent: tokens, and lists with their data.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| osc_core::fuzz::agent(input));
