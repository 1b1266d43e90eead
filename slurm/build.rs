//! rustc would export the library's C functions from the plugin too. This hides them, so that Slurm's
//! programs gain no symbol but the hooks, and the linker can leave that code out.

use std::path::Path;

fn main() {
    const HEADER: &str = "../include/rollcall.h";
    println!("cargo::rerun-if-changed={HEADER}");
    let header = std::fs::read_to_string(HEADER).expect("the header is committed");
    let names = header
        .lines()
        .filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let directives: String = names
        .filter(|name| name.starts_with("rollcall_"))
        .map(|name| format!(".hidden {name}\n"))
        .collect();
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    std::fs::write(Path::new(&folder).join("hidden.s"), directives)
        .expect("OUT_DIR can be written");
    // Slurm unloads a plugin right after `fini`, when a thread of ours may still be ending.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
}
