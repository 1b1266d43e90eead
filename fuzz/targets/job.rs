//! A job for inputs to be sent into: a hub, and the first of its two nodes.

use std::time::Duration;

use rollcall::{HostList, Launch, Layout, Path, Settings};

use rollcall::internals::{
    Action, ConnectionId, Endpoints, Hub, Identity, Node, NodeId, Secret, Setup,
};

/// The node has ranks 0 and 1, and the namespace has this name.
pub const NAME: &str = "j";

pub struct Job {
    pub hub: Hub,
    pub node: Node,
    pub now: Duration,
    connection: Option<Connection>,
}

#[derive(Clone, Copy)]
struct Connection {
    at_node: ConnectionId,
    at_hub: ConnectionId,
}

pub fn identity(node: NodeId) -> Identity {
    Identity {
        node,
        secret: Secret([1; 32]),
        instance: 1,
        prefer: Path::Relay,
        timeout: Duration::from_secs(300),
        memory_limit: 64 << 20,
    }
}

pub fn launch() -> Launch {
    Launch {
        name: NAME.into(),
        layout: Layout::blocks(HostList::parse("a,b").unwrap(), 3).unwrap(),
        universe: 0,
    }
}

impl Job {
    /// The node has registered.
    pub fn new() -> Self {
        let with_report = Settings {
            report: true,
            ..Settings::default()
        };
        // Nothing dials it: the two machines are joined in memory.
        let hub_endpoints = Endpoints {
            addresses: vec![([127, 0, 0, 1], 1).into()],
            ucx: None,
        };
        let setup = Setup::new(
            identity(NodeId(0)),
            hub_endpoints,
            Endpoints::default(),
            Settings::default(),
        );
        let mut job = Self {
            hub: Hub::new(identity(NodeId::HUB), launch(), with_report).unwrap(),
            node: Node::new(setup, Duration::ZERO).unwrap(),
            now: Duration::ZERO,
            connection: None,
        };
        job.run();
        assert_eq!(job.hub.registered(), 1);
        job
    }

    /// Lets the hub and the node act until neither has more to say.
    pub fn run(&mut self) {
        loop {
            self.node.advance(self.now);
            self.hub.advance(self.now);
            let node_sent = self.carry_to_hub();
            let hub_sent = self.carry_to_node();
            if !node_sent && !hub_sent {
                return;
            }
        }
    }

    /// Lets every timer run out, and the job end.
    pub fn finish(mut self) {
        for _ in 0..3 {
            self.now += Duration::from_secs(20);
            self.run();
        }
        self.node.finish(self.now);
        self.run();
        self.hub.finish();
        self.hub.trace();
    }

    fn carry_to_hub(&mut self) -> bool {
        let (links, mut has_sent) = (self.hub.links(), false);
        while let Some(action) = self.node.poll_action() {
            match (action, self.connection) {
                (Action::Dial(at_node, _), None) => {
                    let at_hub = links.handle_accepted(Path::Tcp, None, self.now);
                    self.connection = Some(Connection { at_node, at_hub });
                }
                (Action::Write(id, bytes), Some(connection)) if id == connection.at_node => {
                    links.handle_bytes(connection.at_hub, &bytes.concat(), self.now);
                }
                _ => continue,
            }
            has_sent = true;
        }
        has_sent
    }

    fn carry_to_node(&mut self) -> bool {
        let mut has_sent = false;
        while let Some(action) = self.hub.links().poll_action() {
            if let (Action::Write(_, bytes), Some(connection)) = (action, self.connection) {
                self.node
                    .handle_bytes(connection.at_node, &bytes.concat(), self.now);
                has_sent = true;
            }
        }
        has_sent
    }
}
