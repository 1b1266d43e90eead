//! A target for each parser. Each hands its input to the real state machine behind that parser, and
//! passes if nothing panics or hangs. `inputs/` has starting points for the fuzzer, named after their
//! target. `cargo test` replays them, so an input that finds a fault belongs there too.

use std::time::Duration;

use rollcall::hub::Hub;
use rollcall::job::NodeId;
use rollcall::job::contact::{Contact, Secret};
use rollcall::launch::mpi_conf::Site;
use rollcall::link::{Action, ConnectionId, Endpoints, Identity, Links};
use rollcall::node::Node;
use rollcall::{Config, HostList, Launch, Layout, Path, SETTINGS, Settings, Topology};

pub type Target = fn(&[u8]);

pub const ALL: [(&str, Target); 11] = [
    ("pmix-hello", |input| {
        Job::new().speak(false, [input.to_vec()])
    }),
    ("pmix", |input| pmix(b"v41", input)),
    ("pmix-v3", |input| pmix(b"v3", input)),
    ("pmi", |input| {
        Job::new().speak(true, [b"cmd=init pmi_version=1\n".to_vec(), input.to_vec()])
    }),
    ("handshake", handshake),
    ("frames", frames),
    ("to-hub", |input| {
        Job::new().forge(input, |job, message, now| {
            job.node
                .links()
                .send(NodeId::HUB, vec![message.into()], now)
        })
    }),
    ("to-node", |input| {
        Job::new().forge(input, |job, message, now| {
            job.hub.links().send(NodeId(0), vec![message.into()], now)
        })
    }),
    ("to-peer", to_peer),
    ("text", text),
    ("files", files),
];

/// A hub and the first of its two nodes, connected.
struct Job {
    hub: Hub,
    node: Node,
    /// The node's name for their connection, and the hub's.
    connection: Option<(ConnectionId, ConnectionId)>,
    now: Duration,
}

fn identity(node: NodeId) -> Identity {
    let timeout = Duration::from_secs(300);
    Identity {
        node,
        secret: Secret([1; 32]),
        instance: 1,
        prefer: Path::Relay,
        timeout,
        memory_limit: 64 << 20,
    }
}

/// The input as several messages, each after its length.
fn messages(mut input: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let length = usize::from(*input.split_off_first()?).min(input.len());
        input.split_off(..length).map(<[u8]>::to_vec)
    })
}

impl Job {
    fn new() -> Self {
        let layout = Layout::blocks(HostList::parse("a,b").unwrap(), 3).unwrap();
        let hub = Hub::new(
            identity(NodeId::HUB),
            Launch {
                name: "j".into(),
                layout,
                universe: 0,
            },
            Settings {
                report: true,
                ..Settings::default()
            },
        );
        let endpoints = Endpoints {
            addresses: vec![([127, 0, 0, 1], 1).into()],
            ucx: None,
        };
        let node = Node::new(
            rollcall::node::Setup::new(
                identity(NodeId(0)),
                endpoints,
                Endpoints::default(),
                Settings::default(),
            ),
            Duration::ZERO,
        )
        .unwrap();
        let mut job = Self {
            hub: hub.unwrap(),
            node,
            connection: None,
            now: Duration::ZERO,
        };
        job.settle();
        job
    }

    fn settle(&mut self) {
        let (now, mut busy) = (self.now, true);
        while std::mem::take(&mut busy) {
            self.node.advance(now);
            self.hub.advance(now);
            while let Some(action) = self.node.poll_action() {
                match (action, self.connection) {
                    (Action::Dial(id, _), None) => {
                        self.connection =
                            Some((id, self.hub.links().handle_accepted(Path::Tcp, None, now)))
                    }
                    (Action::Write(id, bytes), Some((ours, theirs))) if id == ours => {
                        self.hub.links().handle_bytes(theirs, &bytes.concat(), now)
                    }
                    _ => continue,
                }
                busy = true;
            }
            while let (Some(action), Some((theirs, _))) =
                (self.hub.links().poll_action(), self.connection)
            {
                if let Action::Write(_, bytes) = action {
                    self.node.links().handle_bytes(theirs, &bytes.concat(), now);
                    busy = true;
                }
            }
        }
    }

    /// Lets every timer run out, and the job end.
    fn wind_down(&mut self) {
        for _ in 0..3 {
            self.now += Duration::from_secs(20);
            self.settle();
        }
        self.node.finish(self.now);
        self.settle();
        self.hub.finish();
        self.hub.trace();
    }

    fn speak(mut self, is_pmi: bool, pieces: impl IntoIterator<Item = Vec<u8>>) {
        let client = if is_pmi {
            self.node.pmi_client(rollcall::Rank(0))
        } else {
            self.node.pmix_client(self.now)
        };
        for piece in pieces {
            self.node.client_received(client, &piece, self.now);
            self.settle();
        }
        self.wind_down();
    }

    /// Sends what only a holder of the job's secret could, while both ranks of the node are in a fence.
    fn forge(mut self, input: &[u8], mut send: impl FnMut(&mut Self, Vec<u8>, Duration)) {
        for rank in 0..2 {
            let client = self.node.pmi_client(rollcall::Rank(rank));
            self.node.client_received(
                client,
                b"cmd=init pmi_version=1\ncmd=put key=k value=v\ncmd=barrier_in\ncmd=get key=k\n",
                self.now,
            );
        }
        for message in messages(input) {
            send(&mut self, message, Duration::ZERO);
            self.settle();
        }
        self.wind_down();
    }
}

fn pmix(encoding: &[u8], input: &[u8]) {
    let hello = [b"none\0\0\0\0\0\0j\0\0\0\0\x005.0.8\0", encoding, b"\0\x01"].concat();
    let hello = [
        [u32::MAX, u32::MAX, hello.len() as u32, 0]
            .map(u32::to_ne_bytes)
            .concat(),
        hello,
    ]
    .concat();
    let requests = messages(input).zip(101..).map(|(body, tag)| {
        [
            [0, tag, body.len() as u32, 0]
                .map(u32::to_be_bytes)
                .concat(),
            body,
        ]
        .concat()
    });
    Job::new().speak(false, [hello].into_iter().chain(requests));
}

fn handshake(input: &[u8]) {
    let mut links = Links::new(identity(NodeId(0)));
    let id = links.handle_accepted(Path::Tcp, None, Duration::ZERO);
    links.handle_bytes(id, input, Duration::ZERO);
    links.advance(Duration::ZERO);
    assert!(
        std::iter::from_fn(|| links.poll_action()).all(|action| matches!(action, Action::Close(_))),
        "a stranger was answered"
    );
}

fn frames(input: &[u8]) {
    Job::new().forge(input, |job, frame, now| {
        job.node.links().handle_relayed(NodeId(1), &frame, now)
    });
}

fn to_peer(input: &[u8]) {
    let mut offset = 0u64;
    Job::new().forge(input, |job, message, now| {
        let length = message.len() as u32;
        let frame = [
            &offset.to_le_bytes()[..],
            &[0; 8],
            &(length + 4).to_le_bytes(),
            &length.to_le_bytes(),
            &message,
        ]
        .concat();
        offset += u64::from(length) + 4;
        job.node.links().handle_relayed(NodeId(1), &frame, now);
    });
}

fn text(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(contact) = Contact::parse(&text) {
        assert_eq!(Contact::parse(&contact.encode()), Ok(contact));
    }
    if let Some(hosts) = HostList::parse(&text)
        .ok()
        .filter(|hosts| hosts.len() < 1000)
    {
        assert_eq!(
            HostList::parse(&hosts.iter().collect::<Vec<_>>().join(",")),
            Ok(hosts)
        );
    }
    SETTINGS
        .iter()
        .for_each(|setting| _ = Config::new().set(setting.name, &text));
    Topology::parse(text.into_owned()).map(|topology| topology.locality(&[0]));
}

/// A host file and an `mpi.conf`.
fn files(input: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let _ = rollcall::launch::hosts::read_file(file.path());
    // An Include would have us read any file of this machine.
    if !input
        .to_ascii_lowercase()
        .windows(7)
        .any(|word| word == b"include")
        && !input.contains(&b'\\')
    {
        let _ =
            Site::read(file.path()).and_then(|site| site.configure(&mut Config::new(), |_| None));
    }
}
