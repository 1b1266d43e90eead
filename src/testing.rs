//! Small values that the unit tests of several modules need.

use std::sync::Arc;

use bytes::Bytes;

use crate::client::call::{KeyValue, RequestId};
use crate::client::session::NodeInfo;
use crate::hub::Launch;
use crate::job::hostlist::HostList;
use crate::job::layout::Layout;
use crate::job::world::World;
use crate::job::{NamespaceId, NodeId, Process, Rank};
use crate::util::time::Time;

pub fn seconds(count: u64) -> Time {
    Time::from_secs(count)
}

pub const fn request(client: u64, tag: u32) -> RequestId {
    RequestId { client, tag }
}

pub fn entry(key: &str, value: impl Into<Bytes>) -> KeyValue {
    KeyValue {
        key: key.to_owned().into(),
        value: value.into(),
    }
}

/// A rank of the first namespace.
pub const fn process(rank: u32) -> Process {
    Process {
        namespace: NamespaceId(0),
        rank: Rank(rank),
    }
}

/// Ranks in blocks on hosts `n1`, `n2` and so on.
pub fn layout(nodes: u32, ranks: u32) -> Layout {
    let hosts = HostList::parse(&format!("n[1-{nodes}]")).unwrap();
    Layout::blocks(hosts, ranks).unwrap()
}

/// What the first node of such a job knows.
pub fn node_info(nodes: u32, ranks: u32) -> NodeInfo {
    let launch = Launch {
        name: "job".into(),
        layout: layout(nodes, ranks),
        universe: 0,
    };
    let mut info = NodeInfo::new(NodeId(0));
    info.namespace = Arc::new(launch.into_namespace());
    info.world.insert(info.namespace.clone()).unwrap();
    info
}

pub fn world(nodes: u32, ranks: u32) -> World {
    node_info(nodes, ranks).world
}
