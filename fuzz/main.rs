//! `TARGET=pmix cargo fuzz run --sanitizer none parsers`. The targets are listed in `targets.rs`.
#![no_main]

mod targets;

static TARGET: std::sync::LazyLock<fn(&[u8])> = std::sync::LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET names a target");
    targets::ALL.iter().find(|(known, _)| *known == name).expect("TARGET is in targets.rs").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
