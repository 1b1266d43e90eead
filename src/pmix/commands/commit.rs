//! `PMIx_Commit`, which brings the keys that `PMIx_Put` has gathered.

use bytes::Bytes;

use super::fence::ConnectedSets;
use crate::client::call::{Call, KeyValue, Scope};
use crate::error::{Result, invalid};
use crate::limits;
use crate::pmix::codec::{Encoding, Reader, Writer};
use crate::pmix::constants::scope;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Request};
use crate::pmix::value::Info;

/// `PMIx_Commit`: any number of scopes, each followed by a buffer of keys and values.
pub fn handle_commit(request: &mut Request<'_>, connections: &mut ConnectedSets) -> Handled {
    let reader = &mut request.reader;
    let mut entries = Vec::new();
    while !reader.rest.is_empty() {
        let scope = match reader.item()?.byte()? {
            scope::LOCAL => Scope::Local,
            scope::REMOTE => Scope::Remote,
            _ => Scope::Global,
        };
        let _buffer_type = reader.item()?.byte()?;
        let mut buffer = Reader::new(reader.bytes()?, reader.encoding);
        while !buffer.rest.is_empty() {
            let entry = read_key_value(&mut buffer)?;
            connections.handle_committed_key(&entry.key);
            entries.push((scope, entry));
            limits::check("keys in a commit", entries.len(), limits::NODES as usize)?;
        }
    }
    Ok(Outcome::call(Call::Commit(entries)))
}

fn read_key_value(buffer: &mut Reader) -> Result<KeyValue> {
    let mut key = buffer.item()?.string()?;
    let value = buffer.value()?;
    // Such a value is an array: the real key and value, then the qualifiers.
    if key == keys::QUALIFIED_VALUE {
        let infos = value.as_infos().unwrap_or_default();
        let Some((first, qualifiers)) = infos.split_first() else {
            return Err(invalid("an empty qualified value"));
        };
        key = qualified_key(&first.key, qualifiers);
    }
    Ok(KeyValue {
        key,
        value: value.0,
    })
}

/// The key under which we store a value with qualifiers. Values that differ only in those must be
/// kept apart, so the key is followed by a NUL, which no plain key has, and by the qualifiers.
pub fn qualified_key<'a>(key: &Bytes, qualifiers: impl IntoIterator<Item = &'a Info>) -> Bytes {
    let mut qualifiers: Vec<_> = qualifiers.into_iter().collect();
    if qualifiers.is_empty() {
        return key.clone();
    }
    qualifiers.sort_by_key(|info| &info.key);
    let mut writer = Writer::new(Encoding::V41);
    writer.copy(key).byte(0);
    for info in qualifiers {
        writer.string(&info.key).value(&info.value);
    }
    writer.into_bytes()
}

/// The key under which a stored value travels to a client.
pub fn wire_key(stored: &[u8]) -> &[u8] {
    if stored.contains(&0) {
        keys::QUALIFIED_VALUE.as_bytes()
    } else {
        stored
    }
}
