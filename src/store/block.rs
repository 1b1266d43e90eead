//! Blocks: the changes of one node's ranks, in the form in which they travel.
//!
//! A block is its length and node, then an index, then the values back to back. Blocks are passed
//! on whole, and only opened on a node where a rank reads from them.

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::client::call::KeyValue;
use crate::error::{Error, Result, invalid};
use crate::job::{NodeId, Process};
use crate::util::chunks::{Chunks, ChunksBuilder, total_length};

const HEADER: usize = 12;

/// Changes of one rank, each with its version.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// Whose keys.
    pub owner: Process,
    /// With what came before, they are complete up to this version.
    pub version: u64,
    /// Ascending.
    pub changes: Vec<(u64, KeyValue)>,
}

#[derive(Serialize, Deserialize)]
struct Index<'a> {
    owner: Process,
    version: u64,
    /// Version, key and length of each value.
    #[serde(borrow)]
    changes: Vec<(u64, &'a [u8], usize)>,
}

/// One block.
pub fn encode(node: NodeId, updates: &[Update]) -> Chunks {
    let index = updates.iter().map(
        |Update {
             owner,
             version,
             changes,
         }| {
            let changes = changes
                .iter()
                .map(|(version, entry)| (*version, &entry.key[..], entry.value.len()))
                .collect();
            Index {
                owner: *owner,
                version: *version,
                changes,
            }
        },
    );
    let index = postcard::to_stdvec(&index.collect::<Vec<_>>()).expect("indexes can be encoded");
    let mut body = ChunksBuilder::default();
    body.copy(&index);
    updates
        .iter()
        .flat_map(|update| &update.changes)
        .for_each(|(_, entry)| body.push(&entry.value));
    let mut chunks = body.take();
    let mut header = Vec::with_capacity(HEADER);
    header.put_u64_le(total_length(&chunks) as u64);
    header.put_u32_le(node.0);
    chunks.insert(0, header.into());
    chunks
}

/// The block of a node that has no changes.
pub fn empty(node: NodeId) -> Chunks {
    encode(node, &[])
}

/// Takes the first block off `blocks`, and returns its node and body.
pub fn split(blocks: &mut Bytes) -> Result<(NodeId, Bytes)> {
    let length = blocks.try_get_u64_le().map_err(|_| cut_short())?;
    let node = NodeId(blocks.try_get_u32_le().map_err(|_| cut_short())?);
    Ok((
        node,
        take(blocks, usize::try_from(length).unwrap_or(usize::MAX))?,
    ))
}

/// The first `count` of some blocks.
pub fn first(blocks: &Bytes, count: u64) -> Result<Bytes> {
    let mut rest = blocks.clone();
    for _ in 0..count {
        split(&mut rest)?;
    }
    Ok(blocks.slice(..blocks.len() - rest.len()))
}

/// Opens a block's body. Keys and values share its buffer.
pub fn decode(body: &Bytes) -> Result<Vec<Update>> {
    let (index, values) = postcard::take_from_bytes::<Vec<Index<'_>>>(body)?;
    let mut values = body.slice_ref(values);
    let updates = index.into_iter().map(
        |Index {
             owner,
             version,
             changes,
         }| {
            let changes = changes.into_iter().map(|(version, key, length)| {
                Ok((
                    version,
                    KeyValue {
                        key: body.slice_ref(key),
                        value: take(&mut values, length)?,
                    },
                ))
            });
            Ok(Update {
                owner,
                version,
                changes: changes.collect::<Result<_>>()?,
            })
        },
    );
    updates.collect()
}

fn take(bytes: &mut Bytes, length: usize) -> Result<Bytes> {
    if length <= bytes.len() {
        Ok(bytes.split_to(length))
    } else {
        Err(cut_short())
    }
}

fn cut_short() -> Error {
    invalid("a block of keys is cut short")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::NamespaceId;

    #[test]
    fn small_and_large_values_come_back_and_no_prefix_panics() {
        let entry = |size: usize| {
            (
                size as u64,
                KeyValue {
                    key: size.to_string().into(),
                    value: vec![size as u8; size].into(),
                },
            )
        };
        let owner = Process {
            namespace: NamespaceId(1),
            rank: crate::job::Rank(2),
        };
        let updates = [Update {
            owner,
            version: 9000,
            changes: [0, 5, 2000, 3000, 7].map(entry).into(),
        }];
        let whole = Bytes::from(
            [encode(NodeId(4), &updates), empty(NodeId(5))]
                .concat()
                .concat(),
        );
        let (node, body) = split(&mut whole.clone()).unwrap();
        assert_eq!(
            (node, decode(&body).unwrap()),
            (NodeId(4), updates.to_vec())
        );
        assert_eq!(first(&whole, 1).unwrap().len(), HEADER + body.len());
        assert!((0..body.len()).all(|length| decode(&body.slice(..length)).is_err()));
    }
}
