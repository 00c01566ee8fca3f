//! Feeds arbitrary bytes to the target's side of the batched path.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| osc_core::fuzz::batch(input));
