//! Runs a program of `tests/programs/` on a real libpmix, against a session with no node behind it.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::client::environment::{PmiAccess, variables};
use crate::client::session::NodeInfo;
use crate::job::Rank;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A program, built on one stack, and the port that it will call.
pub struct Program {
    command: Command,
    listener: TcpListener,
    _folder: TempDir,
}

impl Program {
    /// `stack` is one of `tests/programs/Makefile`.
    pub fn new(stack: &str, name: &str, arguments: &[&str], rank: Rank, here: &NodeInfo) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join(stack).join(name);
        let mut make = Command::new("make");
        make.env_remove("MAKEFLAGS")
            .args(["-sC", &format!("{ROOT}/tests/programs")]);
        make.arg(format!("OUT={}", folder.path().display()))
            .arg(&program);
        assert!(make.status().unwrap().success());

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener)
            .set_read_timeout(Some(PATIENCE))
            .unwrap();
        let port = listener.local_addr().unwrap().port();
        let pmi = PmiAccess::Descriptor(-1);
        // The library sends its name, directory and variables, which must not be this machine's.
        let mut command = Command::new(program);
        command
            .arg0(name)
            .args(arguments)
            .current_dir("/")
            .env_clear()
            .envs(variables(here, rank, (0, 1), port, pmi));
        Self {
            command,
            listener,
            _folder: folder,
        }
    }

    /// Answers what the program sends with `exchange`, and returns whether it succeeded.
    pub fn run(mut self, mut exchange: impl FnMut(&[u8]) -> Vec<u8>) -> bool {
        let mut child = self.command.spawn().unwrap();
        let (mut stream, _) = self.listener.accept().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = stream.read(&mut buffer) {
            stream.write_all(&exchange(&buffer[..length])).unwrap();
        }
        drop(stream);
        child.wait().unwrap().success()
    }
}
