//! The mock ranks: where each runs, how far it has come, and what it does next.

use std::collections::BTreeMap;

use bytes::Bytes;
use rollcall::{Exit, Layout, Program, Spawn};

use super::script::{Key, QUEUE, Step, Target, process, value};
use rollcall::internals::{
    Call, Fence, Get, KeyValue, NamespaceId, NodeId, Operation, Owner, Participants, Process,
    Question, Scope, Wait,
};

/// The name of the first namespace.
pub const JOB_NAME: &str = "simulated";

#[derive(Clone, Default)]
struct MockRank {
    /// An index into its script.
    step: usize,
    exit: Option<Exit>,
}

struct MockNamespace {
    layout: Layout,
    first_node: NodeId,
    script: Vec<Step>,
    /// The rank that spawned it, and in which step.
    origin: Option<(Process, usize)>,
    ranks: Vec<MockRank>,
}

#[derive(Default)]
pub struct Ranks {
    namespaces: Vec<MockNamespace>,
    /// For each step of the launch's script, how many ranks have completed it.
    completed: BTreeMap<usize, u32>,
}

impl Ranks {
    /// Adds the next namespace.
    pub fn add(
        &mut self,
        layout: Layout,
        first_node: NodeId,
        script: &[Step],
        origin: Option<(Process, usize)>,
    ) {
        self.namespaces.push(MockNamespace {
            ranks: vec![MockRank::default(); layout.size() as usize],
            script: [&[Step::Join], script, &[Step::Finalize]].concat(),
            layout,
            first_node,
            origin,
        });
    }

    /// How many there are, in all namespaces.
    pub fn count(&self) -> usize {
        self.namespaces.iter().map(|each| each.ranks.len()).sum()
    }

    pub fn all(&self) -> impl Iterator<Item = Process> {
        (0..self.namespaces.len() as u32).flat_map(|id| self.in_namespace(NamespaceId(id)))
    }

    pub fn in_namespace(&self, id: NamespaceId) -> impl Iterator<Item = Process> + use<> {
        (0..self.size(id)).map(move |rank| process(id.0, rank))
    }

    pub fn on(&self, node: NodeId) -> Vec<Process> {
        let mut namespaces = self.namespaces.iter();
        let id = namespaces
            .rposition(|each| each.first_node <= node)
            .unwrap();
        let namespace = &self.namespaces[id];
        let ranks = namespace.layout.ranks_on(node.0 - namespace.first_node.0);
        ranks.map(|rank| process(id as u32, rank)).collect()
    }

    pub fn node_of(&self, rank: Process) -> NodeId {
        let namespace = self.namespace(rank.namespace);
        NodeId(namespace.first_node.0 + namespace.layout.node_of(rank.rank.0).unwrap())
    }

    /// The first rank of the next node of its namespace.
    pub fn receiver_of(&self, sender: Process) -> Process {
        let layout = &self.namespace(sender.namespace).layout;
        let next = (layout.node_of(sender.rank.0).unwrap() + 1) % layout.hosts().len();
        process(sender.namespace.0, layout.ranks_on(next).next().unwrap())
    }

    pub fn resolve(&self, caller: Process, target: Target) -> Process {
        let size = self.size(NamespaceId(target.namespace));
        process(target.namespace, (caller.rank.0 + target.distance) % size)
    }

    pub fn script(&self, id: NamespaceId) -> &[Step] {
        &self.namespace(id).script
    }

    /// The rank that spawned a namespace, and in which step.
    pub fn origin(&self, id: NamespaceId) -> Option<(Process, usize)> {
        self.namespace(id).origin
    }

    /// The number of the step that a rank is in.
    pub fn position(&self, rank: Process) -> usize {
        self.rank(rank).step
    }

    pub fn step(&self, rank: Process) -> &Step {
        &self.script(rank.namespace)[self.position(rank)]
    }

    pub fn exit(&self, rank: Process) -> Option<Exit> {
        self.rank(rank).exit
    }

    /// How many ran their whole script.
    pub fn succeeded(&self) -> usize {
        let has_succeeded = |rank: &Process| self.exit(*rank) == Some(Exit::Code(0));
        self.all().filter(has_succeeded).count()
    }

    /// Whether every launched rank has completed a step.
    pub fn have_completed(&self, step: usize) -> bool {
        self.completed.get(&step) == Some(&self.size(NamespaceId(0)))
    }

    /// Moves a rank on. Returns whether it has another step.
    pub fn complete_step(&mut self, rank: Process) -> bool {
        if rank.namespace.0 == 0 {
            *self.completed.entry(self.position(rank)).or_default() += 1;
        }
        self.rank_mut(rank).step += 1;
        self.position(rank) < self.script(rank.namespace).len()
    }

    /// Ends a rank, unless it has ended. Returns how it ended.
    pub fn end(&mut self, rank: Process, exit: Exit) -> Exit {
        *self.rank_mut(rank).exit.get_or_insert(exit)
    }

    /// The call that a rank's current step makes, if it makes one.
    pub fn call(&self, caller: Process) -> Option<Call> {
        let (step, position) = (self.step(caller), self.position(caller));
        Some(match *step {
            Step::Join => Call::Join(caller.rank),
            Step::Put(key, size) => {
                let entry = KeyValue {
                    key: key.name(caller),
                    value: value(caller, position, size),
                };
                Call::Commit(vec![(Scope::Global, entry)])
            }
            Step::Fence {
                without,
                collect,
                timeout,
            } => {
                let ranks = self.in_namespace(caller.namespace);
                let participants = match without {
                    Some(_) => Participants::of(ranks.filter(|other| step.includes(other.rank))),
                    None => self.whole(&[caller.namespace]),
                };
                Call::Fence(Fence {
                    operation: Operation::Plain,
                    participants,
                    collect,
                    timeout,
                })
            }
            Step::Connect(other, collect) => Call::Fence(Fence {
                operation: Operation::Connect,
                participants: self.whole(&[caller.namespace, NamespaceId(other)]),
                collect,
                timeout: None,
            }),
            Step::Get(target, key, wait) => get(self.resolve(caller, target), key, wait),
            Step::Publish => publish(caller, Key::Unique.name(caller), false),
            Step::Offer => publish(caller, QUEUE.into(), true),
            Step::Lookup(target) => lookup(Key::Unique.name(self.resolve(caller, target))),
            Step::Take => lookup(QUEUE.into()),
            Step::Spawn { ref layout, .. } => {
                spawn(caller, layout.as_ref().map_or(1, Layout::size))
            }
            Step::Discover(id) => Call::Ask(Question::Namespace(namespace_name(NamespaceId(id)))),
            Step::Finalize => Call::Finalize,
            Step::Send(_) | Step::Sleep(..) | Step::Pause(_) => return None,
        })
    }

    fn whole(&self, namespaces: &[NamespaceId]) -> Participants {
        Participants::new(namespaces.iter().map(|id| (*id, 0..self.size(*id))))
    }

    fn size(&self, id: NamespaceId) -> u32 {
        self.namespace(id).layout.size()
    }

    fn namespace(&self, id: NamespaceId) -> &MockNamespace {
        &self.namespaces[id.0 as usize]
    }

    fn rank(&self, rank: Process) -> &MockRank {
        &self.namespace(rank.namespace).ranks[rank.rank.0 as usize]
    }

    fn rank_mut(&mut self, rank: Process) -> &mut MockRank {
        &mut self.namespaces[rank.namespace.0 as usize].ranks[rank.rank.0 as usize]
    }
}

pub fn namespace_name(id: NamespaceId) -> String {
    match id.0 {
        0 => JOB_NAME.into(),
        number => format!("{JOB_NAME}@{number}"),
    }
}

/// The rank that asked for a spawn.
pub fn parent_of(request: &Spawn) -> Process {
    let command = &request.programs[0].command;
    let number = |index: usize| command[index].to_str().unwrap().parse().unwrap();
    process(number(0), number(1))
}

fn get(owner: Process, key: Key, wait: Wait) -> Call {
    Call::Get(Get {
        owner: match key {
            Key::Unique => Owner::Any(owner.namespace),
            Key::Common | Key::Absent => Owner::Process(owner),
        },
        key: Some(key.name(owner)),
        wait,
        refresh: false,
        others_since: None,
    })
}

fn publish(caller: Process, key: Bytes, once: bool) -> Call {
    let value = Key::Unique.name(caller);
    Call::Ask(Question::Publish {
        entries: vec![KeyValue { key, value }],
        once,
        exchange: false,
    })
}

fn lookup(name: Bytes) -> Call {
    Call::Ask(Question::Lookup(vec![name], Wait::Forever))
}

/// The command names the parent, in whose step the mock launcher finds what to start.
fn spawn(parent: Process, ranks: u32) -> Call {
    let words = [parent.namespace.0, parent.rank.0].map(|number| number.to_string().into());
    let program = Program {
        command: words.into(),
        ranks,
        ..Program::default()
    };
    Call::Ask(Question::Spawn(Spawn {
        programs: vec![program],
        ..Spawn::default()
    }))
}
