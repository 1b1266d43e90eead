//! Gives each input to the targets of one group. `fuzz/run` runs this.
#![no_main]

mod targets;

use std::sync::LazyLock;

/// `TARGET` names a group, such as `pmix`, or one target, such as `pmix-hello`.
static CHOSEN: LazyLock<Vec<targets::Target>> = LazyLock::new(|| {
    let wanted = std::env::var("TARGET").expect("TARGET names a group or a target");
    let mut chosen = Vec::new();
    for (name, target) in targets::ALL {
        if *name == wanted || name.starts_with(&format!("{wanted}-")) {
            chosen.push(*target);
        }
    }
    assert!(!chosen.is_empty(), "targets/mod.rs lists no {wanted}");
    chosen
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for target in CHOSEN.iter() {
        target(input);
    }
});
