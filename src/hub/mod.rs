//! The hub: the launcher's end of a job. It introduces nodes to each other, keeps published names,
//! relays when it must, and gives every verdict, so that each is given once.
//!
//! It never sends a node anything per node of the job, so its work is linear in their number.
//!
//! [`Hub`] only passes things between its components. `messages` does so for what nodes send,
//! `failures` for ranks and nodes that are gone, and `spawning` for spawns. Every other file here is
//! one component with private state.

mod failures;
mod messages;
mod spawning;

mod archive;
mod directory;
mod events;
mod evidence;
mod names;
mod outages;
mod report;
mod rescues;
mod spawns;
mod stall;
mod terminations;
mod verdicts;
mod waits;

use std::sync::Arc;

use bytes::Bytes;

use self::archive::Archive;
use self::directory::Directory;
use self::events::EventQueue;
use self::names::Names;
use self::outages::Outages;
use self::report::Report;
use self::rescues::Rescues;
use self::spawns::Spawns;
use self::stall::Stall;
use self::terminations::Terminations;
use self::verdicts::Verdicts;
use self::waits::SlowWaits;
use crate::client::call::{Reply, RequestId, Spawn};
use crate::error::Result;
use crate::job::layout::Layout;
use crate::job::world::{Namespace, World};
use crate::job::{NamespaceId, NodeId, Process};
use crate::link::{Identity, Links};
use crate::message::ToNode;
use crate::settings::{Setting, Settings};
use crate::util::text::one_line;
use crate::util::time::{Time, earliest};

/// What a launcher starts.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The first namespace's name: letters, digits and `-_.`.
    pub name: String,
    /// Where its ranks run.
    pub layout: Layout,
    /// How many ranks there is room for, spawned ones included; 0 if only these.
    pub universe: u32,
}

impl Launch {
    /// The job's first namespace.
    pub fn into_namespace(self) -> Namespace {
        Namespace {
            id: NamespaceId(0),
            name: self.name,
            first_node: NodeId(0),
            universe: self.universe.max(self.layout.size()),
            layout: self.layout,
            parent: None,
            host_ids: Vec::new(),
            preset: Vec::new(),
        }
    }
}

/// What the hub tells its launcher.
#[derive(Clone, Debug, PartialEq)]
pub enum HubEvent {
    /// One line for standard error, after `rollcall: `.
    Message(String),
    /// Text to print as it is.
    Output {
        /// Standard output, or else standard error.
        to_stdout: bool,
        /// Any bytes.
        text: Bytes,
    },
    /// Kill every rank. This comes at most once.
    End {
        /// The job's exit status. It is 0 after `MPI_Abort(0)`.
        status: i32,
        /// One line that says why, or nothing.
        message: String,
    },
    /// Start more ranks, and say so with `spawned` or `spawn_failed`.
    Spawn {
        /// Names the request.
        id: u64,
        /// What to start.
        request: Spawn,
    },
    /// The ranks of one spawn are being killed by their nodes, and the job goes on: they could not all
    /// start, or one failed after it had disconnected. A [`Self::Message`] has said why.
    SpawnEnded {
        /// The id that came with its [`Self::Spawn`].
        id: u64,
        /// Counts towards the job's status in place of those ranks' own. 0 if the parent was given an error.
        status: i32,
    },
    /// Every node has finished or is lost. This comes last.
    Finished,
}

/// A rank's call that the hub has yet to answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Caller {
    node: NodeId,
    request: RequestId,
    process: Process,
}

/// The hub's state machine.
#[derive(Debug)]
pub struct Hub {
    links: Links,
    settings: Settings,
    /// The settings that are to be taken from the first node that registers.
    adoptable: Vec<&'static Setting>,
    relies_on_scheduler: bool,
    /// Why the job must end as soon as a rank joins.
    deferred_failure: Option<String>,
    world: World,
    events: EventQueue,
    directory: Directory,
    archive: Archive,
    names: Names,
    spawns: Spawns,
    terminations: Terminations,
    waits: SlowWaits,
    rescues: Rescues,
    verdicts: Verdicts,
    outages: Outages,
    stall: Stall,
    report: Report,
}

impl Hub {
    /// A hub that waits for the nodes of one namespace.
    pub fn new(identity: Identity, launch: Launch, settings: Settings) -> Result<Self> {
        let mut hub = Self {
            links: Links::new(identity),
            adoptable: Vec::new(),
            relies_on_scheduler: false,
            deferred_failure: None,
            world: World::default(),
            events: EventQueue::default(),
            directory: Directory::default(),
            archive: Archive::new(settings.memory_limit),
            names: Names::new(settings.memory_limit),
            spawns: Spawns::default(),
            terminations: Terminations::default(),
            waits: SlowWaits::default(),
            rescues: Rescues::default(),
            verdicts: Verdicts::default(),
            outages: Outages::default(),
            stall: Stall::default(),
            report: Report::default(),
            settings,
        };
        hub.admit(launch.into_namespace())?;
        Ok(hub)
    }

    /// Says that a scheduler watches the nodes, so that one which is out of reach need only be given up
    /// once a rank waits for it. Nodes know the site's policy better than the launcher's host may, so
    /// `adoptable` settings are taken from the first that registers.
    pub fn rely_on_scheduler(&mut self, adoptable: Vec<&'static Setting>) {
        self.relies_on_scheduler = true;
        self.adoptable = adoptable;
    }

    /// Takes the events of connections, and has the work for transports.
    pub fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    /// The settings that are in force.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The namespace that a node serves.
    pub fn namespace(&self, node: NodeId) -> Option<&Arc<Namespace>> {
        self.world.served_by(node)
    }

    /// How many nodes have registered.
    pub fn registered(&self) -> u32 {
        self.directory.registered()
    }

    /// Whether a node has left or was given up.
    #[cfg(feature = "internals")]
    pub fn has_departed(&self, node: NodeId) -> bool {
        self.directory.has_departed(node)
    }

    /// Shows the user a line, once.
    pub fn warn(&mut self, text: &str) {
        self.events.warn(text, text);
    }

    /// Ends the job, unless it has ended.
    pub fn end(&mut self, status: i32, message: &str) {
        let message = one_line(message);
        if self.events.end(status, &message) {
            let nodes = self.directory.nodes();
            self.directory
                .broadcast(nodes, &ToNode::End(status, message));
        }
    }

    /// Ends the job because the hub cannot serve it. Under a scheduler, a step that uses no MPI runs on.
    pub fn fail_if_used(&mut self, message: String) {
        if self.relies_on_scheduler && !self.directory.is_any_open() {
            self.deferred_failure.get_or_insert(message);
        } else {
            self.end(1, &message);
        }
    }

    /// Stops waiting for the nodes that are left.
    pub fn finish(&mut self) {
        if self.events.is_finished() {
            return;
        }
        if self.settings.report {
            self.events.push(HubEvent::Output {
                to_stdout: false,
                text: self.report.summary(&self.world).into(),
            });
        }
        self.events.finish();
    }

    /// Whether [`HubEvent::Finished`] has come.
    pub fn is_finished(&self) -> bool {
        self.events.is_finished()
    }

    /// Whether every node has left, and no more will come.
    pub fn is_deserted(&self) -> bool {
        self.directory.is_deserted() && self.spawns.is_idle()
    }

    /// The timeline in Chrome's trace event format.
    pub fn trace(&self) -> String {
        self.report.trace(&self.world)
    }

    /// Does all that is possible and all that is due.
    pub fn advance(&mut self, now: Time) {
        loop {
            while let Some(event) = self.links.poll_event() {
                self.handle_link_event(event, now);
            }
            self.names.advance(now);
            while let Some((caller, reply)) = self.names.poll_reply() {
                self.answer(caller, reply);
            }
            self.review_outages(now);
            self.give_verdicts(now);
            self.report_stalls(now);
            while let Some((node, message)) = self.directory.poll_transmit() {
                self.links.send(node, message, now);
            }
            self.links.advance(now);
            if !self.links.has_events() {
                break;
            }
        }
        if self.is_deserted() {
            self.finish();
        }
    }

    /// When [`Self::advance`] is next needed.
    pub fn poll_timeout(&self) -> Option<Time> {
        earliest([
            self.links.poll_timeout(),
            self.names.poll_timeout(),
            self.outages.poll_timeout(),
            self.verdicts.poll_timeout(),
            self.stall.poll_timeout(),
        ])
    }

    /// The next piece of news for the launcher.
    pub fn poll_event(&mut self) -> Option<HubEvent> {
        self.events.poll_event()
    }

    /// Whether there is any.
    pub fn has_output(&self) -> bool {
        self.events.has_events()
    }

    /// Lets the nodes of a namespace register.
    fn admit(&mut self, namespace: Namespace) -> Result<Arc<Namespace>> {
        let namespace = Arc::new(namespace);
        self.world.insert(namespace.clone())?;
        self.directory.admit(&namespace);
        self.links.admit(namespace.nodes().end);
        Ok(namespace)
    }

    fn answer(&mut self, caller: Caller, reply: Reply) {
        let answer = ToNode::Answer(caller.request, reply);
        self.directory.send(caller.node, &answer);
    }

    /// Whether nodes are to record a timeline.
    fn is_observing(&self) -> bool {
        self.settings.report || self.settings.trace.is_some()
    }
}
