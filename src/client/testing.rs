//! Runs a session with no node behind it, for the unit tests of the protocols.

use std::collections::VecDeque;
use std::sync::Arc;

use super::call::{Call, Reply};
use super::session::{Context, Effect, NodeInfo, Session};
use crate::error::Result;
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, NodeId, Rank};

/// A session, and all that it has asked for.
pub struct Harness {
    pub session: Box<dyn Session>,
    pub here: NodeInfo,
    pub calls: VecDeque<(u32, Call)>,
    pub written: Vec<u8>,
    pub warnings: Vec<String>,
}

impl Harness {
    pub fn new(session: impl Session + 'static, namespace: Namespace) -> Self {
        Self {
            session: Box::new(session),
            here: first_node_of(namespace),
            calls: VecDeque::new(),
            written: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.run(|session, context| session.handle_bytes(bytes, context))
    }

    /// Answers the oldest call, and returns it.
    pub fn answer(&mut self, reply: Reply) -> Call {
        let (tag, call) = self.calls.pop_front().expect("a call");
        self.run(|session, context| session.handle_reply(tag, reply, context))
            .unwrap();
        call
    }

    pub fn run<T>(&mut self, input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> T) -> T {
        let mut effects = Vec::new();
        let mut context = Context {
            here: &self.here,
            effects: &mut effects,
            keys: None,
        };
        let result = input(&mut *self.session, &mut context);
        for effect in effects {
            match effect {
                Effect::Call(tag, call) => self.calls.push_back((tag, call)),
                Effect::Write(chunks) => self.written.extend(chunks.concat()),
                Effect::Warn { text, .. } => self.warnings.push(text),
            }
        }
        result
    }
}

/// What the first node of a namespace knows.
pub fn first_node_of(namespace: Namespace) -> NodeInfo {
    let mut here = NodeInfo::new(namespace.first_node);
    here.namespace = Arc::new(namespace);
    here.world.insert(here.namespace.clone()).unwrap();
    here
}

/// The namespace `job`, with rank `r` on the host `n<placement[r] + 1>`.
pub fn job(placement: &[u32]) -> Namespace {
    let nodes = placement.iter().max().unwrap() + 1;
    let hosts = HostList::parse(&format!("n[1-{nodes}]")).unwrap();
    Namespace {
        id: NamespaceId(0),
        name: "job".into(),
        layout: Layout::new(hosts, placement).unwrap(),
        universe: placement.len() as u32,
        ..Namespace::unknown()
    }
}

/// Two ranks that rank 0 of a job on two hosts has spawned on the second.
pub fn child() -> Namespace {
    Namespace {
        id: NamespaceId(1),
        name: "job@1".into(),
        first_node: NodeId(2),
        layout: Layout::new(HostList::parse("n2").unwrap(), &[0, 0]).unwrap(),
        parent: Some(("job".into(), Rank(0))),
        host_ids: vec![1],
        ..job(&[0, 1])
    }
}
