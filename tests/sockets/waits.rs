//! A program that waits on a launcher other than ours says so once, and then goes on waiting.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use rollcall::Peer;

use crate::{PATIENCE, assert_passed, child, config, in_child};

/// This test again, as rank 0 of a launcher that the test plays.
struct Rank {
    process: Child,
    launcher: BufReader<TcpStream>,
    stderr: BufReader<UnixStream>,
}

impl Rank {
    fn start(size: u32) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (launcher, _) = listener.accept().unwrap();
        let (stderr, theirs) = UnixStream::pair().unwrap();
        launcher.set_read_timeout(PATIENCE).unwrap();
        stderr.set_read_timeout(PATIENCE).unwrap();
        let process = child()
            .envs([("PMI_FD", "0"), ("PMI_RANK", "0")])
            .env("PMI_SIZE", size.to_string())
            .env("ROLLCALL_STALL_NOTICE", "0.5")
            .stdin(OwnedFd::from(connection))
            .stdout(Stdio::piped())
            .stderr(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        Self {
            process,
            launcher: BufReader::new(launcher),
            stderr: BufReader::new(stderr),
        }
    }

    /// Takes a request, and returns its value if it has one.
    fn expect(&mut self, command: &str) -> String {
        let mut line = String::new();
        self.launcher.read_line(&mut line).unwrap();
        assert!(line.starts_with(&format!("cmd={command}")), "{line}");
        line.trim().rsplit('=').next().unwrap().into()
    }

    fn reply(&mut self, fields: &str) {
        let line = format!("cmd=result rc=0 {fields}\n");
        self.launcher.get_ref().write_all(line.as_bytes()).unwrap();
    }

    fn serve(&mut self, command: &str, fields: &str) -> String {
        let value = self.expect(command);
        self.reply(fields);
        value
    }

    fn await_message(&mut self, words: &str) {
        let mut lines = (&mut self.stderr).lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains(words)).expect(words);
        assert!(line.starts_with("rollcall: "), "{line}");
    }

    /// Serves a peer's joining from after its `init`, and returns the contact.
    fn serve_joining(&mut self, size: u32) -> String {
        self.serve("get_my_kvsname", "kvsname=job");
        let host = self.serve("put", "");
        self.serve("barrier_in", "");
        for _ in 0..size {
            self.serve("get", &format!("value={host}"));
        }
        let contact = self.serve("put", "");
        self.serve("barrier_in", "");
        self.serve("get", &format!("value={contact}"));
        contact
    }

    /// Returns what else it printed.
    fn finish(mut self) -> String {
        self.serve("finalize", "");
        let mut rest = String::new();
        self.stderr.read_to_string(&mut rest).unwrap();
        assert_passed(&self.process.wait_with_output().unwrap());
        rest
    }
}

fn join_and_leave() {
    let peer = Peer::join_from_environment(&config(&[])).unwrap();
    peer.leave().unwrap();
}

#[test]
fn a_launcher_that_does_not_answer_is_reported_once() {
    if in_child() {
        return join_and_leave();
    }
    let mut rank = Rank::start(1);
    rank.expect("init");
    rank.await_message("the launcher has not answered PMI's init");
    rank.reply("");
    rank.serve_joining(1);
    assert!(!rank.finish().contains("has not answered"));
}

#[test]
fn rank_0_says_that_it_waits_for_the_others_to_leave() {
    if in_child() {
        return join_and_leave();
    }
    let mut rank = Rank::start(2);
    rank.serve("init", "");
    let contact = rank.serve_joining(2);
    let other = Peer::join(&config(&[]), &contact, 1).unwrap();
    rank.await_message("rank 0 is still waiting for the other ranks to leave");
    other.leave().unwrap();
    assert!(!rank.finish().contains("still waiting"));
}
