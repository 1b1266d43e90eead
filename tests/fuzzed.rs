//! The fuzz targets, on their kept inputs and on seeded noise.

#[path = "../fuzz/targets.rs"]
mod targets;

#[test]
fn no_parser_panics_on_a_kept_input() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/inputs")).unwrap() {
        let path = entry.unwrap().path();
        let (_, target) = targets::ALL
            .iter()
            .find(|(name, _)| path.file_stem().unwrap() == *name)
            .unwrap();
        assert!(
            std::panic::catch_unwind(|| target(&std::fs::read(&path).unwrap())).is_ok(),
            "{path:?}"
        );
    }
}

#[test]
fn no_parser_panics_on_noise() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, target) in targets::ALL.into_iter().flat_map(|target| [target; 300]) {
        // Small bytes are counts, commands and types that mean something.
        let input: Vec<_> = (0..random.usize(..80))
            .map(|_| random.u8(..) >> random.u8(..8))
            .collect();
        assert!(
            std::panic::catch_unwind(|| target(&input)).is_ok(),
            "{name}: {input:?}"
        );
    }
}
