//! Job data: what a client is told about its job when it starts, and about another when it connects.
//!
//! libpmix answers questions about a rank's host, node id and program from this alone, so every
//! rank has those three. Its other keys are sent for local ranks, and else when asked for.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::codec::{Encoding, Integer, Writer};
use super::value::types::{BOOL, BYTES, RANK, U16, U32};
use super::value::{Info, Value};
use crate::client::session::NodeInfo;
use crate::job::world::Namespace;
use crate::job::{NamespaceId, Rank};
use crate::util::text::{commas, ranges};

/// Job data, encoded once and shared by a node's clients.
#[derive(Debug)]
pub struct JobData {
    /// Above this many ranks, only local ones are described.
    layout_ranks: usize,
    encoded: BTreeMap<(NamespaceId, Encoding, bool), Bytes>,
}

impl JobData {
    /// Nothing is encoded until a client asks.
    pub fn new(layout_ranks: usize) -> Self {
        Self {
            layout_ranks,
            encoded: BTreeMap::new(),
        }
    }

    /// A namespace's name and keys. `asks_for_peers` says that the client's library asks us about
    /// other nodes' ranks, and so need not be told in advance.
    pub fn of(
        &mut self,
        namespace: &Namespace,
        here: &NodeInfo,
        encoding: Encoding,
        asks_for_peers: bool,
    ) -> Bytes {
        let everything = namespace.layout.size() as usize <= self.layout_ranks;
        let all_nodes = everything || !asks_for_peers;
        let encode = || {
            let mut writer = Writer::new(encoding);
            writer.item().string(&namespace.name);
            for Info { key, value, .. } in job_keys(namespace, here) {
                writer.pair(key, &value);
            }
            let our_host = here.world.host(here.node);
            for ((node, host), ranks) in (0..)
                .zip(namespace.layout.hosts().iter())
                .zip(namespace.layout.ranks_by_node())
            {
                let is_ours = namespace.first_node.0 + node == here.node.0;
                if all_nodes || host == our_host {
                    writer.pair(
                        "pmix.node.arr",
                        &Value::infos(&node_keys(node, &host, &ranks, is_ours.then_some(here))),
                    );
                }
                for (index, rank) in (0..).zip(ranks).filter(|_| everything || is_ours) {
                    let rank = Rank(rank);
                    let mut keys = placement_keys(namespace, rank, node, &host);
                    if is_ours {
                        keys.extend(further_keys(namespace, rank, index));
                        keys.extend(binding_keys(rank, here));
                    }
                    write_rank(&mut writer, rank, &keys);
                }
            }
            writer.into_bytes()
        };
        self.encoded
            .entry((namespace.id, encoding, all_nodes))
            .or_insert_with(encode)
            .clone()
    }

    /// A sequel to a rank's own job data, for libpmix 4.2. That looks for a remote rank's node id
    /// among the plain keys of its node, and never files one there from a node's array. It does
    /// file a loose one under the rank's own host, so the rank is told that it is on each in turn.
    pub fn node_ids(&self, writer: &mut Writer, rank: Rank, here: &NodeInfo) {
        let layout = &here.namespace.layout;
        let Some(own) = layout
            .node_of(rank.0)
            .filter(|_| layout.size() as usize <= self.layout_ranks)
        else {
            return;
        };
        let others = (0..)
            .zip(layout.hosts().iter())
            .filter(|(node, _)| *node != own);
        for (node, host) in others.chain(layout.hosts().get(own).map(|host| (own, host))) {
            write_rank(writer, rank, &[string("pmix.hname", host)]);
            writer.pair("pmix.nodeid", &Value::number(U32, node));
        }
    }
}

fn write_rank(writer: &mut Writer, rank: Rank, keys: &[Info]) {
    writer
        .item()
        .string("pmix.pblob")
        .integer(Integer::U16, BYTES.into())
        .nested(|blob| {
            keys.iter().fold(blob.item().rank(rank), |blob, info| {
                blob.pair(&info.key, &info.value)
            });
        });
}

fn number(key: &'static str, kind: u16, number: u32) -> Info {
    Info::new(key, Value::number(kind, number))
}

fn string(key: &'static str, text: impl AsRef<[u8]>) -> Info {
    Info::new(key, Value::string(text))
}

/// The keys of a namespace as a whole.
pub fn job_keys(namespace: &Namespace, here: &NodeInfo) -> Vec<Info> {
    let layout = &namespace.layout;
    let mut keys = vec![
        number("pmix.job.size", U32, layout.size()),
        number("pmix.max.size", U32, namespace.universe),
        number("pmix.job.napps", U32, layout.programs().count() as u32),
        number("pmix.num.nodes", U32, layout.hosts().len()),
        number("pmix.offset", RANK, 0),
        number("pmix.spawned", BOOL, namespace.parent.is_some().into()),
        string("pmix.jobid", &namespace.name),
        string("pmix.nlist", commas(layout.hosts().iter())),
        string("pmix.anlmap", layout.process_mapping()),
    ];
    keys.extend(parent_key(namespace));
    for (program, ranks) in (0..).zip(layout.programs()) {
        let about = [
            number("pmix.appnum", U32, program),
            number("pmix.app.size", U32, ranks.len() as u32),
            number("pmix.aldr", RANK, ranks.start),
        ];
        keys.push(Info::new("pmix.app.arr", Value::infos(&about)));
    }
    // The rest would overwrite the client's own if it came with another namespace.
    if namespace.id == here.namespace.id {
        keys.push(number("pmix.univ.size", U32, namespace.universe));
        if let Some(directory) = &here.machine.directory {
            keys.extend([
                string("pmix.tmpdir", directory),
                string("pmix.nsdir", directory),
                number("pmix.tdir.rmclean", BOOL, 1),
            ]);
        }
        keys.extend(
            here.machine
                .topology
                .iter()
                .map(|topology| string("pmix.hwlocxml2", topology.xml())),
        );
    }
    keys
}

/// The keys of any rank that follow from the layout.
pub fn rank_keys(namespace: &Namespace, rank: Rank) -> Vec<Info> {
    let Some(node) = namespace.layout.node_of(rank.0) else {
        return Vec::new();
    };
    let index = namespace
        .layout
        .ranks_on(node)
        .take_while(|other| *other < rank.0)
        .count();
    let mut keys = placement_keys(
        namespace,
        rank,
        node,
        &namespace.layout.hosts().get(node).unwrap_or_default(),
    );
    keys.extend(further_keys(namespace, rank, index as u32));
    keys
}

fn parent_key(namespace: &Namespace) -> Option<Info> {
    namespace
        .parent
        .as_ref()
        .map(|(name, rank)| Info::new("pmix.parent", Value::process(name, *rank)))
}

fn node_keys(node: u32, host: &str, ranks: &[u32], ours: Option<&NodeInfo>) -> Vec<Info> {
    let mut keys = vec![
        string("pmix.hname", host),
        number("pmix.nodeid", U32, node),
        string("pmix.lpeers", commas(ranks)),
        number(
            "pmix.lldr",
            RANK,
            ranks.first().copied().unwrap_or_default(),
        ),
        number("pmix.local.size", U32, ranks.len() as u32),
        number("pmix.node.size", U32, ranks.len() as u32),
    ];
    let cpus = ours.map(|here| {
        ranks
            .iter()
            .flat_map(|rank| cpus_of(Rank(*rank), here))
            .collect::<BTreeSet<_>>()
            .len()
    });
    // Open MPI 5 takes the key's presence for yes, and then yields the CPU while it waits.
    if cpus.is_some_and(|cpus| (1..ranks.len()).contains(&cpus)) {
        keys.push(number("pmix.ndosub", BOOL, 1));
    }
    keys
}

fn placement_keys(namespace: &Namespace, rank: Rank, node: u32, host: &str) -> Vec<Info> {
    vec![
        string("pmix.hname", host),
        number("pmix.nodeid", U32, node),
        number("pmix.appnum", U32, namespace.layout.program_of(rank.0).0),
    ]
}

fn further_keys(namespace: &Namespace, rank: Rank, index: u32) -> impl Iterator<Item = Info> {
    let keys = [
        number("pmix.rank", RANK, rank.0),
        number("pmix.grank", RANK, rank.0),
        number(
            "pmix.apprank",
            RANK,
            rank.0 - namespace.layout.program_of(rank.0).1,
        ),
        number("pmix.lrank", U16, index),
        number("pmix.nrank", U16, index),
    ];
    keys.into_iter().chain(parent_key(namespace))
}

fn cpus_of(rank: Rank, here: &NodeInfo) -> &[u32] {
    here.bindings.get(&rank).unwrap_or(&here.machine.cpus)
}

fn binding_keys(rank: Rank, here: &NodeInfo) -> Vec<Info> {
    let cpus = cpus_of(rank, here);
    let Some(topology) = here.machine.topology.as_ref().filter(|_| !cpus.is_empty()) else {
        return Vec::new();
    };
    let mut keys = vec![string("pmix.locstr", topology.locality(cpus))];
    // Open MPI takes a rank that has a cpuset to be bound.
    if cpus.len() < topology.objects("PU").len() {
        keys.push(string(
            "pmix.cpuset",
            format!("hwloc:{}", ranges(cpus.iter().copied())),
        ));
    }
    keys
}
