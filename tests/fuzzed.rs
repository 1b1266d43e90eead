//! The fuzz targets, on their kept inputs and on seeded noise.

#[path = "../fuzz/targets/mod.rs"]
mod targets;

use std::panic::catch_unwind;

const NOISE_PER_TARGET: usize = 300;

#[test]
fn no_parser_panics_on_a_kept_input() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/inputs");
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let is_its_target = |(name, _): &&(&str, _)| path.file_stem().unwrap() == *name;
        let Some((_, target)) = targets::ALL.iter().find(is_its_target) else {
            panic!("{path:?} is not named after a target");
        };
        let input = std::fs::read(&path).unwrap();
        assert!(catch_unwind(|| target(&input)).is_ok(), "{path:?}");
    }
}

#[test]
fn no_parser_panics_on_noise() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, target) in targets::ALL {
        for _ in 0..NOISE_PER_TARGET {
            // Small bytes are counts, commands and types that mean something.
            let length = random.usize(..80) >> random.u8(..4);
            let input: Vec<_> = (0..length)
                .map(|_| random.u8(..) >> random.u8(..8))
                .collect();
            assert!(catch_unwind(|| target(&input)).is_ok(), "{name}: {input:?}");
        }
    }
}
