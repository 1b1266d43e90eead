//! Makes this machine behave like those with an older kernel or another release of Slurm. Each file of
//! `shims/` says what it changes. A wrapper is the words that go before a command.

use std::process::Command;

use super::stage::{prepare, stage};

/// What the kernel knows of processes that have exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// The one that runs.
    Running,
    /// It forgets a status once the process has been reaped.
    Before6_15,
    /// It has no pidfds.
    Before5_3,
}

impl Kernel {
    /// The wrapper that shows a command this kernel. It needs root.
    pub fn wrapper(self) -> String {
        match self {
            Self::Running => "env".into(),
            Self::Before6_15 => format!("{} no-exit-info", build("old_kernel", &[])),
            Self::Before5_3 => format!("{} no-pidfd", build("old_kernel", &[])),
        }
    }
}

/// The wrapper that preloads a shim.
pub fn preload(name: &str) -> String {
    format!("env LD_PRELOAD={}", build(name, &["-shared", "-fPIC"]))
}

fn build(name: &str, options: &[&str]) -> String {
    let source = format!(
        "{}/tests/support/shims/{name}.c",
        env!("CARGO_MANIFEST_DIR")
    );
    let output = stage().join(name).display().to_string();
    // Another test may be running the file, so it is replaced in one step.
    let script = r#"[ "$0" -nt "$1" ] || { cc -Wall -o "$0.new" "$@" && mv "$0.new" "$0"; }"#;
    prepare(
        Command::new("bash")
            .args(["-c", script, &output, &source])
            .args(options),
    );
    output
}
