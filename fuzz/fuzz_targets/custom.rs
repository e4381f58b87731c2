#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flyball_fuzz::custom::check(input));
