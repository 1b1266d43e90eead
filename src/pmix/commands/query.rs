//! `PMIx_Query_info`, `PMIx_Resolve_peers` and `PMIx_Resolve_nodes`, which the node can answer alone.

use bytes::Bytes;

use crate::client::session::NodeInfo;
use crate::error::Result;
use crate::job::Rank;
use crate::pmix::codec::{Integer, Reader};
use crate::pmix::constants::data_type;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Request, unsupported};
use crate::pmix::value::{Info, Value};
use crate::util::text::commas;

/// `PMIx_Query_info`: a list of queries. The reply holds the keys that we can answer.
pub fn handle_query(request: &mut Request<'_>) -> Handled {
    let queries = request.reader.list(read_query)?;
    let mut answers = Vec::new();
    for key in queries.into_iter().flatten() {
        if let Some(value) = answer(&key, request.here) {
            answers.push(Info::new(key, value));
        }
    }
    if answers.is_empty() {
        return Err(unsupported("the query is not served"));
    }
    let mut reply = request.client.success();
    reply.infos(&answers);
    Ok(Outcome::Reply(reply))
}

fn read_query(reader: &mut Reader) -> Result<Vec<Bytes>> {
    let keys = reader.counted(Integer::I32, Reader::string)?;
    let _qualifiers = reader.counted(Integer::SIZE, Reader::info)?;
    Ok(keys)
}

fn answer(key: &[u8], here: &NodeInfo) -> Option<Value> {
    match str::from_utf8(key).ok()? {
        // The process sets that MPI defines are the library's own. The launcher adds none.
        keys::QUERY_NUM_PSETS => Some(Value::number(data_type::SIZE, 0)),
        keys::QUERY_PSET_NAMES => Some(Value::string("")),
        keys::QUERY_NAMESPACES => {
            let names = here.world.iter().map(|namespace| &namespace.name);
            Some(Value::string(commas(names)))
        }
        _ => None,
    }
}

/// `PMIx_Resolve_peers`: a host, or none for the caller's, then a namespace, or none for all.
pub fn handle_resolve_peers(request: &mut Request<'_>) -> Handled {
    let mut host = request.reader.item()?.text()?;
    let name = request.reader.item()?.text()?;
    if host.is_empty() {
        host = request.here.host_name();
    }
    let namespaces = if name.is_empty() {
        request.here.world.iter().collect()
    } else {
        vec![request.namespace(&name)?]
    };

    let mut peers = Vec::new();
    for namespace in namespaces {
        for node in namespace.layout.hosts().positions(&host) {
            for rank in namespace.layout.ranks_on(node) {
                peers.push((namespace.name.clone(), Rank(rank)));
            }
        }
    }
    let mut reply = request.client.success();
    reply.processes(&peers);
    Ok(Outcome::Reply(reply))
}

/// `PMIx_Resolve_nodes`: a namespace.
pub fn handle_resolve_nodes(request: &mut Request<'_>) -> Handled {
    let name = request.reader.item()?.text()?;
    let hosts = request.namespace(&name)?.layout.hosts();
    let mut reply = request.client.success();
    reply.item().string(commas(hosts.iter()));
    Ok(Outcome::Reply(reply))
}
