//! What passes between the processes that start a job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rollcall::{CommandLine, Exit, Rank, Settings};

use super::damage;
use super::job::{identity, launch};
use rollcall::internals::{Endpoints, Node, NodeId, Setup};
use rollcall::launch::slurm::ticket::Ticket;
use rollcall::launch::{agent, slurm};

static TICKET: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let ticket = Ticket {
        contact: Some("contact".into()),
        namespace: launch().into_namespace(),
        first_node: 0,
        job: 7,
        variables: [("ROLLCALL_TIMEOUT".into(), "5".into())].into(),
        srun_ports: Some(60001..=60100),
        command_lines: vec![command_line()],
    };
    let bytes = ticket.encode().unwrap();
    assert_eq!(Ticket::decode(&bytes), Ok(ticket));
    bytes
});

static FROM_AGENT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    use agent::{AgentMessage, NodeReport, Stream};
    let output = AgentMessage::Output {
        stream: Stream::Error,
        length: 3,
    };
    let failure = AgentMessage::Report(NodeReport::RankFailed {
        rank: Rank(1),
        exit: Exit::Signal(9),
    });
    let stream = [
        format!("a login shell's line\n{}", agent::greeting()).into(),
        agent::encode(&output).unwrap(),
        b"ab\n".to_vec(),
        agent::encode(&failure).unwrap(),
    ];
    assert_eq!(read_from_agent(&stream.concat()), 2);
    stream.concat()
});

static TO_AGENT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    use agent::{Binding, Input, NodeCommand, NodeOptions, NodeSpec, ProgramSpec, Tags};
    let variables = vec![("NAME".into(), "value".into())];
    let spec = NodeSpec {
        contact: "contact".into(),
        namespace: 1,
        index: 0,
        programs: vec![ProgramSpec {
            command_line: command_line(),
            variables: variables.clone(),
            ranks: vec![Rank(0)],
        }],
        ranks_before: 0,
        ranks_on_machine: 1,
        inherited: variables.clone(),
        replaces_slurm_variables: false,
        input: Input::Forwarded,
        options: NodeOptions {
            settings: vec![("timeout".into(), "5".into())],
            defaults: variables,
            simulated: false,
            binding: Binding::Core,
            tags: Tags::Hydra,
            terminal: false,
            prompts: true,
        },
    };
    let stream = [
        agent::encode(&spec).unwrap(),
        agent::encode(&NodeCommand::Input(b"ab\n".into())).unwrap(),
        agent::encode(&NodeCommand::Stop).unwrap(),
    ];
    assert_eq!(read_to_agent(&stream.concat()), 2);
    stream.concat()
});

/// Root reads the ticket, which the job's user can forge.
pub fn ticket(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let only_first = |name: &str| name.ends_with("_0").then(|| text.to_string());
    let tickets = [
        Ticket::from_variables(only_first),
        Ticket::decode(input),
        Ticket::decode(&damage(&TICKET, input)),
    ];
    for ticket in tickets.into_iter().flatten() {
        start_node(ticket);
    }
}

pub fn multi_prog(input: &[u8]) {
    for size in [1, 5] {
        let Some(file) = slurm::multi_prog::parse(input, size) else {
            continue;
        };
        let groups = || file.groups.iter();
        assert_eq!(groups().map(|group| group.ranks).sum::<u32>(), size);
        assert!(groups().all(|group| group.command < file.commands.len()));
    }
}

/// Each line of the input is a word.
pub fn srun_command_line(input: &[u8]) {
    let lines = input.split(|byte| *byte == b'\n');
    let words: Vec<_> = lines.map(|word| OsString::from_vec(word.into())).collect();
    for options in [0, words.len() / 2, usize::MAX] {
        let commands = slurm::command::parse(&words, options, "/".as_ref(), |_| None);
        assert!(!commands.is_empty());
    }
}

pub fn from_agent(input: &[u8]) {
    read_from_agent(input);
    read_from_agent(&[agent::greeting().as_bytes(), input].concat());
    read_from_agent(&damage(&FROM_AGENT, input));
}

pub fn to_agent(input: &[u8]) {
    read_to_agent(input);
    read_to_agent(&damage(&TO_AGENT, input));
}

/// Uses a ticket's namespace as slurmstepd does.
fn start_node(ticket: Ticket) {
    let Ok(index) = ticket.index_of("a") else {
        return;
    };
    let identity = identity(NodeId(ticket.namespace.first_node.0 + index));
    let nowhere = Endpoints::default;
    let setup = Setup {
        hub: None,
        namespace: Some(Arc::new(ticket.namespace)),
        ..Setup::new(identity, nowhere(), nowhere(), Settings::default())
    };
    if let Ok(mut node) = Node::new(setup, Duration::ZERO) {
        node.finish(Duration::ZERO);
        node.advance(Duration::ZERO);
    }
}

/// Returns how many messages followed the greeting.
fn read_from_agent(mut stream: &[u8]) -> usize {
    let (mut output, mut count) = (Vec::new(), 0);
    if agent::read_greeting(&mut stream, |_| {}).is_ok() {
        while agent::read_message(&mut stream, &mut output).is_ok() {
            count += 1;
        }
    }
    count
}

/// Returns how many commands followed the spec.
fn read_to_agent(mut stream: &[u8]) -> usize {
    let mut count = 0;
    if agent::read_spec(&mut stream).is_ok() {
        while agent::read_command(&mut stream).is_ok() {
            count += 1;
        }
    }
    count
}

fn command_line() -> CommandLine {
    CommandLine {
        words: vec!["program".into(), "argument".into()],
        directory: "/".into(),
    }
}
