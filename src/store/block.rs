//! Blocks: the changes of one node's ranks, in the form in which they travel.
//!
//! Blocks are passed on whole, and opened only on a node where a rank reads from them.
//!
//! ```text
//! block  = length of the body (u64), node (u32), body
//! body   = Contents, then an update for each rank
//! update = UpdateHeader, then a change for each key
//! change = ChangeHeader, key, value
//! ```
//!
//! The length and the node are little-endian. The named structs are in postcard's encoding.

use bytes::{Buf, BufMut, Bytes};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::client::call::KeyValue;
use crate::error::{Error, Result, invalid};
use crate::job::{NodeId, Process};
use crate::util::chunks::{Chunks, ChunksBuilder, total_length};

/// The length and the node.
const PREFIX_BYTES: usize = 12;
/// Enough for any of the headers: four numbers of up to ten bytes.
const LONGEST_HEADER: usize = 40;

/// What one rank changed, ready to be encoded.
#[derive(Debug)]
pub struct Update<'a> {
    /// Whose keys.
    pub owner: Process,
    /// With what came before, the changes are complete up to this version.
    pub version: u64,
    /// Each with its version, ascending.
    pub changes: Vec<(u64, &'a KeyValue)>,
}

/// How much a block holds, so that the cost of opening it is known beforehand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// The number of updates.
    pub ranks: usize,
    /// The number of changes in them.
    pub keys: usize,
    /// The length of those keys together.
    pub key_bytes: usize,
}

/// Begins an [`Update`] in a block.
#[derive(Debug, Serialize, Deserialize)]
pub struct UpdateHeader {
    /// Whose keys.
    pub owner: Process,
    /// With what came before, the changes are complete up to this version.
    pub version: u64,
    /// How many changes follow.
    pub changes: usize,
}

#[derive(Serialize, Deserialize)]
struct ChangeHeader {
    version: u64,
    key_length: usize,
    value_length: usize,
}

/// One block. Large values are not copied.
pub fn encode(node: NodeId, updates: &[Update<'_>]) -> Chunks {
    let mut contents = Contents {
        ranks: updates.len(),
        ..Contents::default()
    };
    for (_, entry) in updates.iter().flat_map(|update| &update.changes) {
        contents.keys += 1;
        contents.key_bytes += entry.key.len();
    }

    let mut body = ChunksBuilder::default();
    write_header(&mut body, &contents);
    for update in updates {
        let header = UpdateHeader {
            owner: update.owner,
            version: update.version,
            changes: update.changes.len(),
        };
        write_header(&mut body, &header);
        for (version, entry) in &update.changes {
            let header = ChangeHeader {
                version: *version,
                key_length: entry.key.len(),
                value_length: entry.value.len(),
            };
            write_header(&mut body, &header);
            body.copy(&entry.key);
            body.push(&entry.value);
        }
    }

    let mut chunks = body.take();
    let mut prefix = Vec::with_capacity(PREFIX_BYTES);
    prefix.put_u64_le(total_length(&chunks) as u64);
    prefix.put_u32_le(node.0);
    chunks.insert(0, prefix.into());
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
    let body = take(blocks, usize::try_from(length).unwrap_or(usize::MAX))?;
    Ok((node, body))
}

/// The first `count` of some blocks.
pub fn first(blocks: &Bytes, count: u64) -> Result<Bytes> {
    let mut rest = blocks.clone();
    for _ in 0..count {
        split(&mut rest)?;
    }
    Ok(blocks.slice(..blocks.len() - rest.len()))
}

/// What a block's body says that it holds. A [`Reader`] never returns more.
pub fn contents(body: &[u8]) -> Result<Contents> {
    Ok(postcard::from_bytes(body)?)
}

/// Reads a block's body, and allocates nothing: keys and values are slices of it.
#[derive(Debug)]
pub struct Reader {
    rest: Bytes,
    left: Contents,
}

impl Reader {
    /// Stands before the first update.
    pub fn new(mut body: Bytes) -> Result<Self> {
        let left = read_header(&mut body)?;
        Ok(Self { rest: body, left })
    }

    /// The next update. Read all of its changes before calling this again.
    pub fn next_update(&mut self) -> Result<Option<UpdateHeader>> {
        if self.left.ranks == 0 {
            return Ok(None);
        }
        self.left.ranks -= 1;
        read_header(&mut self.rest).map(Some)
    }

    /// The next change of the current update, with its version.
    pub fn next_change(&mut self) -> Result<(u64, KeyValue)> {
        let header: ChangeHeader = read_header(&mut self.rest)?;
        if self.left.keys == 0 || self.left.key_bytes < header.key_length {
            return Err(invalid("a block has more keys than it announced"));
        }
        self.left.keys -= 1;
        self.left.key_bytes -= header.key_length;
        let key = take(&mut self.rest, header.key_length)?;
        let value = take(&mut self.rest, header.value_length)?;
        Ok((header.version, KeyValue { key, value }))
    }
}

fn write_header(body: &mut ChunksBuilder, header: &impl Serialize) {
    let mut buffer = [0; LONGEST_HEADER];
    body.copy(postcard::to_slice(header, &mut buffer).expect("every header fits the buffer"));
}

fn read_header<T: DeserializeOwned>(bytes: &mut Bytes) -> Result<T> {
    let (header, rest) = postcard::take_from_bytes(bytes)?;
    bytes.advance(bytes.len() - rest.len());
    Ok(header)
}

fn take(bytes: &mut Bytes, length: usize) -> Result<Bytes> {
    if length > bytes.len() {
        return Err(cut_short());
    }
    Ok(bytes.split_to(length))
}

fn cut_short() -> Error {
    invalid("a block of keys is cut short")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{entry, process};

    fn read_all(body: Bytes) -> Result<Vec<KeyValue>> {
        let mut reader = Reader::new(body)?;
        let mut entries = Vec::new();
        while let Some(update) = reader.next_update()? {
            assert_eq!((update.owner, update.version), (process(2), u64::MAX));
            for _ in 0..update.changes {
                entries.push(reader.next_change()?.1);
            }
        }
        Ok(entries)
    }

    /// A block of node 4 with these entries, and an empty one of node 5.
    fn two_blocks(entries: &[KeyValue]) -> Bytes {
        let update = Update {
            owner: process(2),
            version: u64::MAX,
            changes: (1..).zip(entries).collect(),
        };
        let blocks = [encode(NodeId(4), &[update]), empty(NodeId(5))];
        blocks.concat().concat().into()
    }

    #[test]
    fn small_and_large_values_come_back_and_every_prefix_is_refused() {
        let entries =
            [0, 5, 2000, 3000, 7].map(|size| entry(&size.to_string(), vec![size as u8; size]));
        let blocks = two_blocks(&entries);
        let (node, body) = split(&mut blocks.clone()).unwrap();
        assert_eq!(node, NodeId(4));
        assert_eq!(read_all(body.clone()).unwrap(), entries);
        assert_eq!(first(&blocks, 1).unwrap().len(), PREFIX_BYTES + body.len());
        assert!((0..body.len()).all(|length| read_all(body.slice(..length)).is_err()));
    }

    #[test]
    fn a_block_cannot_hold_more_than_it_announced() {
        let (_, body) = split(&mut two_blocks(&[entry("a", "1"), entry("bc", "2")])).unwrap();
        assert_eq!(
            contents(&body),
            Ok(Contents {
                ranks: 1,
                keys: 2,
                key_bytes: 3
            })
        );
        // The number of keys is the body's second byte, and their length the third.
        for index in [1, 2] {
            let mut forged = body.to_vec();
            forged[index] -= 1;
            assert!(
                read_all(forged.into())
                    .unwrap_err()
                    .message
                    .contains("announced")
            );
        }
    }
}
