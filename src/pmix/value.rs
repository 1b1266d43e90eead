//! PMIx values, and infos, which are values with a key.
//!
//! A [`Value`] is kept as its bytes in the newer encoding, and is only rewritten for or from a
//! client that uses the older one. PMI and the C ABI store their values the same way.

use bytes::Bytes;

use super::codec::{Encoding, Integer, ProcessName, Reader, Writer};
use super::constants::data_type::{
    BYTE_OBJECT, COMPRESSED_BYTE_OBJECT, DATA_ARRAY, INFO, PROC, STRING,
};
use super::constants::info_flag;
use super::shape::{Shape, walk_value};
use crate::client::call::KeyValue;
use crate::error::Result;
use crate::job::Rank;

/// A type number and its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value(pub Bytes);

impl Value {
    fn build(data_type: u16, payload: impl FnOnce(&mut Writer) -> &mut Writer) -> Self {
        let mut writer = Writer::new(Encoding::V41);
        payload(writer.integer(Integer::U16, data_type.into()));
        Self(writer.into_bytes())
    }

    fn array<T>(data_type: u16, elements: &[T], element: impl Fn(&mut Writer, &T)) -> Self {
        Self::build(DATA_ARRAY, |writer| {
            writer.integer(Integer::U16, data_type.into());
            writer.size(elements.len());
            for each in elements {
                element(writer, each);
            }
            writer
        })
    }

    /// A number of an integer or one-byte type.
    pub(super) fn number(data_type: u16, number: impl Into<i64>) -> Self {
        Self::build(data_type, |writer| match Shape::of(data_type) {
            Ok(Shape::Integer(integer)) => writer.integer(integer, number.into()),
            _ => writer.byte(number.into() as u8),
        })
    }

    /// A `PMIX_STRING`.
    pub fn string(text: impl AsRef<[u8]>) -> Self {
        Self::build(STRING, |writer| writer.string(text))
    }

    /// A `PMIX_BYTE_OBJECT`.
    pub fn bytes(bytes: &[u8]) -> Self {
        Self::build(BYTE_OBJECT, |writer| writer.size(bytes.len()).copy(bytes))
    }

    pub(super) fn process(namespace: &str, rank: Rank) -> Self {
        Self::build(PROC, |writer| writer.process(namespace, rank))
    }

    pub(super) fn processes(namespace: &str, ranks: &[Rank]) -> Self {
        Self::array(PROC, ranks, |writer, rank| {
            writer.process(namespace, *rank);
        })
    }

    pub(super) fn infos(infos: &[Info]) -> Self {
        Self::array(INFO, infos, |writer, info| {
            writer.info(info);
        })
    }

    /// Its type, and a reader of its payload.
    pub(super) fn open(&self) -> Option<(u16, Reader)> {
        let mut reader = Reader::new(self.0.clone(), Encoding::V41);
        let data_type = reader.integer(Integer::U16).ok()? as u16;
        Some((data_type, reader))
    }

    pub(super) fn as_number(&self) -> Option<i64> {
        let (data_type, mut reader) = self.open()?;
        match Shape::of(data_type).ok()? {
            Shape::Byte => reader.byte().ok().map(i64::from),
            Shape::Integer(integer) => reader.integer(integer).ok(),
            _ => None,
        }
    }

    /// Whether it turns a directive on. libpmix takes a directive with no value for true.
    pub(super) fn is_true(&self) -> bool {
        self.as_number() != Some(0)
    }

    /// The content of a string or of a byte object.
    pub fn as_bytes(&self) -> Option<Bytes> {
        match self.open()? {
            (STRING, mut reader) => reader.string().ok(),
            (BYTE_OBJECT, mut reader) => reader.bytes().ok(),
            _ => None,
        }
    }

    pub(super) fn is_byte_object(&self) -> bool {
        matches!(self.open(), Some((BYTE_OBJECT | COMPRESSED_BYTE_OBJECT, _)))
    }

    pub(super) fn as_processes(&self) -> Option<Vec<ProcessName>> {
        self.as_list(PROC, Reader::process)
    }

    pub(super) fn as_infos(&self) -> Option<Vec<Info>> {
        self.as_list(INFO, Reader::info)
    }

    /// The elements of an array of this type, or a single one.
    fn as_list<T>(&self, wanted: u16, element: fn(&mut Reader) -> Result<T>) -> Option<Vec<T>> {
        let (mut data_type, mut reader) = self.open()?;
        let mut count = 1;
        if data_type == DATA_ARRAY {
            data_type = reader.integer(Integer::U16).ok()? as u16;
            count = reader.count(Integer::SIZE).ok()?;
        }
        if data_type != wanted {
            return None;
        }
        reader.repeat(count, element).ok()
    }
}

/// A value with a key and flags: an attribute of something, or a directive of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Info {
    pub key: Bytes,
    pub flags: u32,
    pub value: Value,
}

impl Info {
    pub fn new(key: impl Into<Bytes>, value: Value) -> Self {
        Self {
            key: key.into(),
            flags: 0,
            value,
        }
    }

    pub fn is_qualifier(&self) -> bool {
        self.flags & info_flag::QUALIFIER != 0
    }

    /// Whether the caller wants the call to fail rather than have this directive ignored.
    pub fn is_required(&self) -> bool {
        self.flags & (info_flag::REQD | info_flag::REQD_PROCESSED) == info_flag::REQD
    }

    pub fn into_key_value(self) -> KeyValue {
        KeyValue {
            key: self.key,
            value: self.value.0,
        }
    }
}

/// The value of a key among some infos.
pub(super) fn find<'a>(infos: &'a [Info], key: &str) -> Option<&'a Value> {
    let info = infos.iter().find(|info| info.key == key)?;
    Some(&info.value)
}

/// The value of a key among some infos, if it is a string.
pub(super) fn find_string(infos: &[Info], key: &str) -> Option<Bytes> {
    find(infos, key)?.as_bytes()
}

/// Whether a key is among some infos, and not false.
pub(super) fn is_set(infos: &[Info], key: &str) -> bool {
    find(infos, key).is_some_and(Value::is_true)
}

impl Reader {
    pub(super) fn value(&mut self) -> Result<Value> {
        if self.encoding == Encoding::V41 {
            let start = self.rest.clone();
            walk_value(self, None)?;
            return Ok(Value(start.slice(..start.len() - self.rest.len())));
        }
        let mut converted = Writer::new(Encoding::V41);
        walk_value(self, Some(&mut converted))?;
        Ok(Value(converted.into_bytes()))
    }

    pub(super) fn info(&mut self) -> Result<Info> {
        Ok(Info {
            key: self.string()?,
            flags: self.integer(Integer::U32)? as u32,
            value: self.value()?,
        })
    }

    pub(super) fn infos(&mut self) -> Result<Vec<Info>> {
        self.list(Self::info)
    }
}

impl Writer {
    pub(super) fn value(&mut self, value: &Value) -> &mut Self {
        if self.encoding == Encoding::V41 {
            return self.raw(&value.0);
        }
        // Only a node that broke the protocol can have stored a malformed value, and the client
        // then finds its reply malformed too.
        let mut reader = Reader::new(value.0.clone(), Encoding::V41);
        if let Err(error) = walk_value(&mut reader, Some(self)) {
            tracing::debug!(%error, "a stored value is malformed");
        }
        self
    }

    pub(super) fn info(&mut self, info: &Info) -> &mut Self {
        self.string(&info.key)
            .integer(Integer::U32, info.flags.into())
            .value(&info.value)
    }

    pub(super) fn infos(&mut self, infos: &[Info]) -> &mut Self {
        self.list(infos, |writer, info| {
            writer.info(info);
        })
    }

    /// A key and its value, as an item.
    pub(super) fn key_value(&mut self, key: impl AsRef<[u8]>, value: &Value) -> &mut Self {
        self.item().string(key).value(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits;
    use crate::pmix::constants::data_type::{INT, PID, SIZE, TIMEVAL};

    #[test]
    fn values_cross_between_the_encodings() {
        let sizes = Value::array(SIZE, &[7, 1 << 40], |writer, size| {
            writer.size(*size);
        });
        let inner = [
            Value::number(INT, -5),
            Value::number(PID, 9),
            Value::bytes(&[1; 5000]),
            Value::process("a", Rank(3)),
            sizes,
        ];
        let value = Value::infos(&inner.map(|value| Info::new("key", value)));
        let mut old = Writer::new(Encoding::V3);
        old.value(&value);
        let old = old.into_bytes();
        assert!(
            old.ends_with(b"\0\x0f\0\0\0\0\0\0\0\x07\0\0\x01\0\0\0\0\0"),
            "one tag before both sizes"
        );
        assert_eq!(Reader::new(old, Encoding::V3).value(), Ok(value));
    }

    #[test]
    fn nesting_and_counts_are_bounded() {
        let nest = |levels| {
            (0..levels).fold(Value::string("x"), |value, _| {
                Value::infos(&[Info::new("k", value)])
            })
        };
        let read = |value: Value| Reader::new(value.0, Encoding::V41).value();
        assert!(read(nest(limits::NESTING)).is_ok());
        assert!(
            read(nest(limits::NESTING + 1))
                .unwrap_err()
                .message
                .contains("nesting")
        );
        assert!(
            read(Value::build(DATA_ARRAY, |writer| writer
                .integer(Integer::U16, TIMEVAL.into())
                .size(usize::MAX >> 1)))
            .is_err()
        );
    }
}
