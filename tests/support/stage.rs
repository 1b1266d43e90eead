//! A folder that every host and user of a test cluster can read, wherever the checkout is.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const BINARY: &str = env!("CARGO_BIN_EXE_rollcall");

/// The folder. It is one per build directory, and keeps the client programs between runs.
pub fn stage() -> &'static Path {
    static STAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        let user = nix::unistd::geteuid().as_raw();
        let build = BuildHasherDefault::<DefaultHasher>::new().hash_one((BINARY, user));
        let stage = PathBuf::from(format!("/var/tmp/rollcall-tests-{build:x}"));
        fs::create_dir_all(&stage).unwrap();
        assert_eq!(
            stage.symlink_metadata().unwrap().uid(),
            user,
            "{} is another user's",
            stage.display()
        );
        fs::set_permissions(&stage, Permissions::from_mode(0o755)).unwrap();
        stage
    });
    &STAGE
}

/// Runs a command that writes to the stage, while no other test does.
pub(super) fn prepare(command: &mut Command) {
    let lock = File::open(stage()).unwrap();
    lock.lock().unwrap();
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    // Explicitly, since a process that another test is just starting may share the descriptor.
    lock.unlock().unwrap();
}

fn copy(source: &Path, name: &str) -> String {
    let copy = stage().join(name);
    prepare(
        Command::new("install")
            .args(["-D", "--compare"])
            .arg(source)
            .arg(&copy),
    );
    copy.display().to_string()
}

/// The path of the `rollcall` command.
pub fn rollcall() -> &'static str {
    static COPY: LazyLock<String> = LazyLock::new(|| copy(Path::new(BINARY), "bin/rollcall"));
    &COPY
}

/// The path of a file of `scripts/`.
pub fn script(name: &str) -> String {
    copy(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("scripts")
            .join(name),
        &format!("scripts/{name}"),
    )
}

/// The path of the Slurm plugin, alone in its folder.
pub fn plugin() -> &'static Path {
    static COPY: LazyLock<PathBuf> = LazyLock::new(|| {
        // `cargo test` does not build it, and testing an old one would mislead.
        let built = Path::new(BINARY).with_file_name("libmpi_pmix_rollcall.so");
        let age = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let sources = fs::read_to_string(built.with_extension("d")).unwrap_or_default();
        let fresh = age(&built).is_some()
            && sources
                .split_whitespace()
                .all(|file| age(file.as_ref()) <= age(&built));
        assert!(
            fresh,
            "{} is missing or out of date: use `make test`",
            built.display()
        );
        copy(&built, "plugin/mpi_pmix_rollcall.so").into()
    });
    &COPY
}
