//! Feeds arbitrary bytes to the PMI-1 parser.

#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| osc_core::fuzz::pmi1_lines(stream));
