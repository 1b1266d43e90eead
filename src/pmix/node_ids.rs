//! Tells libpmix 4.2 the node ids of other hosts.
//!
//! It looks for a remote rank's node id among the plain keys of that rank's node, and never files
//! one there from a node's array. It does file a loose one under the client's own host, so the client
//! is told that it is on each host in turn, its own last.

use bytes::Bytes;

use super::codec::{Integer, Writer};
use super::constants::data_type::{BYTE_OBJECT, UINT32};
use super::hello::Client;
use super::keys;
use super::value::Value;
use crate::client::session::NodeInfo;

/// The message for a node's clients, cut at each place where the client's rank goes.
#[derive(Debug)]
pub struct NodeIds(Vec<Bytes>);

impl NodeIds {
    /// It serves every client with this one's encoding and the same length of [`encoded_rank`].
    pub fn new(client: Client, here: &NodeInfo) -> Self {
        let namespace = &here.namespace;
        let own = here.node.0 - namespace.first_node.0;
        let others = (0..).zip(namespace.layout.hosts().iter());
        let hosts = others
            .filter(|(index, _)| *index != own)
            .chain([(own, here.host_name())]);
        let rank_length = encoded_rank(client).len();

        let mut pieces = Vec::new();
        let mut piece = client.writer();
        for (index, host) in hosts {
            let mut host_key = client.writer();
            host_key.key_value(keys::HOSTNAME, &Value::string(host));
            let host_key = host_key.into_bytes();

            piece.item().string(keys::PROC_BLOB);
            piece.integer(Integer::U16, BYTE_OBJECT.into());
            piece.size(rank_length + host_key.len());
            pieces.push(piece.into_bytes());

            piece = client.writer();
            let id = Value::number(UINT32, namespace.host_id(index));
            piece.copy(&host_key).key_value(keys::NODEID, &id);
        }
        pieces.push(piece.into_bytes());
        Self(pieces)
    }

    /// Writes the message for the client whose [`encoded_rank`] this is.
    pub fn write(&self, writer: &mut Writer, rank: &[u8]) {
        writer.raw(&self.0.join(rank).into());
    }
}

/// The only bytes in which the messages of a node's clients differ.
pub fn encoded_rank(client: Client) -> Bytes {
    let mut writer = client.writer();
    writer.item().rank(client.rank);
    writer.into_bytes()
}
