//! PMIx values. They carry no length, so finding the end of one takes the layout of its type.
//!
//! A [`Value`] is kept as its bytes in the newer encoding, and is only rewritten for or from a
//! client that uses the older one. PMI and the C ABI store their values the same way.

use bytes::Bytes;

use super::codec::{Encoding, Integer, Reader, Writer};
use crate::client::call::KeyValue;
use crate::error::{ErrorKind, Result, invalid};
use crate::job::Rank;
use crate::limits;

/// The numbers of the types that we write or look into.
pub mod types {
    pub const NONE: u16 = 0;
    pub const BOOL: u16 = 1;
    pub const BYTE: u16 = 2;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const PID: u16 = 5;
    pub const INT: u16 = 6;
    pub const I32: u16 = 9;
    pub const I64: u16 = 10;
    pub const U16: u16 = 13;
    pub const U32: u16 = 14;
    pub const U64: u16 = 15;
    pub const VALUE: u16 = 21;
    pub const PROCESS: u16 = 22;
    pub const INFO: u16 = 24;
    pub const BYTES: u16 = 27;
    pub const ARRAY: u16 = 39;
    pub const RANK: u16 = 40;
    pub const VARIABLE: u16 = 46;
    pub const COORDINATE: u16 = 47;
}
use types::*;

/// The flag of an info that qualifies another.
pub const QUALIFIER: u32 = 8;

#[derive(Clone, Copy)]
enum Shape {
    Byte,
    Integer(Integer),
    String,
    Bytes,
    /// These types, one after another.
    Fields(&'static [u16]),
    /// These fields, then a count of this kind, then that many of this type.
    Counted(&'static [u16], Integer, u16),
    /// A type number, then one element or, for an array, a size and that many.
    Typed {
        is_array: bool,
    },
    Application,
    Query,
    Regex,
    Topology,
}

fn shape(kind: u16) -> Result<Shape> {
    Ok(match kind {
        NONE => Shape::Fields(&[]),
        BOOL | BYTE | 7 | 12 | 30..=34 | 37 | 43 | 50 | 51 | 71 => Shape::Byte,
        STRING | 16 | 17 | 52 | 60 => Shape::String,
        SIZE => Shape::Integer(Integer::SIZE),
        PID => Shape::Integer(Integer::PID),
        INT => Shape::Integer(Integer::INT),
        8 => Shape::Integer(Integer::I16),
        I32 | 20 => Shape::Integer(Integer::I32),
        I64 => Shape::Integer(Integer::I64),
        11 => Shape::Integer(Integer::UNSIGNED),
        U16 | 36 | 45 | 58 | 69 => Shape::Integer(Integer::U16),
        U32 | 35 | RANK => Shape::Integer(Integer::U32),
        U64 | 19 | 57 | 66..=68 => Shape::Integer(Integer::U64),
        18 => Shape::Fields(&[I64, I64]),
        VALUE => Shape::Typed { is_array: false },
        PROCESS => Shape::Fields(&[STRING, RANK]),
        23 => Shape::Application,
        INFO => Shape::Fields(&[STRING, U32, VALUE]),
        25 => Shape::Fields(&[PROCESS, STRING, VALUE]),
        26 => Shape::Fields(&[BYTE, BYTES]),
        BYTES | 42 | 59 | 65 => Shape::Bytes,
        28 => Shape::Fields(&[STRING, VALUE]),
        38 => Shape::Fields(&[PROCESS, STRING, STRING, PID, BYTE]),
        ARRAY => Shape::Typed { is_array: true },
        41 => Shape::Query,
        VARIABLE => Shape::Fields(&[STRING, STRING, BYTE]),
        COORDINATE => Shape::Counted(&[BYTE], Integer::SIZE, U32),
        48 => Shape::Counted(&[STRING, STRING, U16], Integer::I32, STRING),
        49 => Shape::Regex,
        53 => Shape::Counted(&[SIZE, STRING, STRING], Integer::SIZE, COORDINATE),
        54 => Shape::Fields(&[STRING, STRING, U64, U16, U16]),
        55 => Shape::Fields(&[STRING, STRING, BYTES]),
        56 => Shape::Topology,
        70 => Shape::Fields(&[STRING, STRING, U64]),
        72 => Shape::Fields(&[U64, SIZE]),
        73 => Shape::Fields(&[STRING, U32, PID]),
        _ => {
            return Err(
                ErrorKind::Unsupported.because(format!("PMIx value type {kind} is not known"))
            );
        }
    })
}

/// Walks over values, and writes them again if there is a writer.
struct Walk<'a> {
    reader: &'a mut Reader,
    writer: Option<&'a mut Writer>,
    depth: usize,
}

impl Walk<'_> {
    fn integer(&mut self, kind: Integer) -> Result<i64> {
        let value = self.reader.integer(kind)?;
        self.writer
            .as_mut()
            .map(|writer| writer.integer(kind, value));
        Ok(value)
    }

    fn raw(&mut self, length: usize) -> Result<()> {
        let bytes = self.reader.raw(length)?;
        self.writer.as_mut().map(|writer| writer.raw(&bytes));
        Ok(())
    }

    fn counted(&mut self, count: Integer, kind: u16) -> Result<()> {
        let count =
            usize::try_from(self.integer(count)?).map_err(|_| invalid("a count is negative"))?;
        self.elements(kind, count)
    }

    fn elements(&mut self, kind: u16, count: usize) -> Result<()> {
        if count == 0 || kind == NONE {
            return Ok(());
        }
        self.depth += 1;
        // An array of infos takes three levels.
        limits::check(
            "levels of nesting in a value",
            (self.depth - 1) / 3,
            limits::NESTING,
        )?;
        match shape(kind)? {
            Shape::Byte => self.raw(count)?,
            // A tag stands once, before all elements.
            Shape::Integer(kind) => (0..count).try_for_each(|i| {
                self.integer(if i == 0 { kind } else { kind.bare() })
                    .map(drop)
            })?,
            shape => (0..count).try_for_each(|_| self.element(shape))?,
        }
        self.depth -= 1;
        Ok(())
    }

    fn element(&mut self, shape: Shape) -> Result<()> {
        match shape {
            Shape::Byte => self.raw(1),
            Shape::Integer(kind) => self.integer(kind).map(drop),
            Shape::String => self.counted(Integer::I32, BYTE),
            Shape::Bytes => self.counted(Integer::SIZE, BYTE),
            Shape::Fields(fields) => fields.iter().try_for_each(|field| self.elements(*field, 1)),
            Shape::Counted(fields, count, kind) => self
                .element(Shape::Fields(fields))
                .and_then(|()| self.counted(count, kind)),
            Shape::Typed { is_array } => {
                let kind = self.integer(Integer::U16)? as u16;
                if is_array {
                    self.counted(Integer::SIZE, kind)
                } else {
                    self.elements(kind, 1)
                }
            }
            Shape::Application => {
                self.element(Shape::Counted(&[STRING], Integer::INT, STRING))?;
                self.counted(Integer::I32, STRING)?;
                self.element(Shape::Counted(&[STRING, INT], Integer::SIZE, INFO))
            }
            Shape::Query => self
                .counted(Integer::I32, STRING)
                .and_then(|()| self.counted(Integer::SIZE, INFO)),
            Shape::Regex => self.regex(),
            Shape::Topology => {
                // The XML is followed by hwloc's support flags, whose number depends on its version.
                // They are all 0 or 1, and whatever can come next begins with more.
                self.element(Shape::String)?;
                self.raw(
                    self.reader
                        .rest
                        .iter()
                        .take_while(|flag| **flag <= 1)
                        .count(),
                )
            }
        }
    }

    /// A known form is text up to a NUL, or a compressed blob whose header gives its size.
    fn regex(&mut self) -> Result<()> {
        const BLOB: &[u8] = b"blob:\0component=zlib:\0size=";
        let rest = &self.reader.rest;
        let text = |from: usize| {
            rest[from..]
                .split(|byte| *byte == 0)
                .next()
                .unwrap_or_default()
        };
        if rest.starts_with(BLOB) {
            let size = String::from_utf8_lossy(text(BLOB.len()));
            let bytes: u32 = size
                .trim_end_matches(':')
                .parse()
                .map_err(|_| invalid("a malformed regex"))?;
            self.raw(BLOB.len() + size.len() + 1 + bytes as usize)
        } else if rest.starts_with(b"pmix") || rest.starts_with(b"raw:") {
            self.raw(text(0).len() + 1)
        } else {
            self.element(Shape::String)
        }
    }
}

/// A type number and its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value(pub Bytes);

/// A value with a key and flags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Info {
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

    pub fn into_entry(self) -> KeyValue {
        KeyValue {
            key: self.key,
            value: self.value.0,
        }
    }
}

/// The value of a key among some infos.
pub fn find<'a>(infos: &'a [Info], key: &str) -> Option<&'a Value> {
    infos
        .iter()
        .find(|info| info.key == key)
        .map(|info| &info.value)
}

/// Whether a key is among some infos, and not false.
pub fn is_set(infos: &[Info], key: &str) -> bool {
    find(infos, key).is_some_and(|value| value.as_number() != Some(0))
}

impl Value {
    fn build(kind: u16, payload: impl FnOnce(&mut Writer) -> &mut Writer) -> Self {
        let mut writer = Writer::new(Encoding::V41);
        payload(writer.integer(Integer::U16, kind.into()));
        Self(writer.into_bytes())
    }

    /// A number of an integer or one-byte type.
    pub fn number(kind: u16, number: impl Into<i64>) -> Self {
        Self::build(kind, |writer| match shape(kind) {
            Ok(Shape::Integer(integer)) => writer.integer(integer, number.into()),
            _ => writer.byte(number.into() as u8),
        })
    }

    pub fn string(text: impl AsRef<[u8]>) -> Self {
        Self::build(STRING, |writer| writer.string(text))
    }

    pub fn bytes(bytes: &[u8]) -> Self {
        Self::build(BYTES, |writer| writer.size(bytes.len()).copy(bytes))
    }

    pub fn process(namespace: &str, rank: Rank) -> Self {
        Self::build(PROCESS, |writer| writer.process(namespace, rank))
    }

    pub fn infos(infos: &[Info]) -> Self {
        Self::build(ARRAY, |writer| {
            infos.iter().fold(
                writer.integer(Integer::U16, INFO.into()).size(infos.len()),
                Writer::info,
            )
        })
    }

    /// Its type, and a reader of its payload.
    pub fn open(&self) -> Option<(u16, Reader)> {
        let mut reader = Reader::new(self.0.clone(), Encoding::V41);
        Some((reader.integer(Integer::U16).ok()? as u16, reader))
    }

    pub fn as_number(&self) -> Option<i64> {
        let (kind, mut reader) = self.open()?;
        match shape(kind).ok()? {
            Shape::Byte => reader.byte().ok().map(i64::from),
            Shape::Integer(integer) => reader.integer(integer).ok(),
            _ => None,
        }
    }

    /// The content of a string or of bytes.
    pub fn as_bytes(&self) -> Option<Bytes> {
        match self.open()? {
            (STRING, mut reader) => reader.string().ok(),
            (BYTES, mut reader) => reader.bytes().ok(),
            _ => None,
        }
    }

    /// The elements of an array of this type, or a single one.
    pub fn as_list<T>(
        &self,
        wanted: u16,
        element: impl FnMut(&mut Reader) -> Result<T>,
    ) -> Option<Vec<T>> {
        let (mut kind, mut reader) = self.open()?;
        let mut count = 1;
        if kind == ARRAY {
            (kind, count) = (
                reader.integer(Integer::U16).ok()? as u16,
                reader.count(Integer::SIZE).ok()?,
            );
        }
        (kind == wanted).then(|| reader.repeat(count, element).ok())?
    }
}

impl Reader {
    pub fn value(&mut self) -> Result<Value> {
        let (start, mut converted) = (
            self.rest.clone(),
            (self.encoding != Encoding::V41).then(|| Writer::new(Encoding::V41)),
        );
        Walk {
            reader: self,
            writer: converted.as_mut(),
            depth: 0,
        }
        .elements(VALUE, 1)?;
        Ok(Value(converted.map_or_else(
            || start.slice(..start.len() - self.rest.len()),
            Writer::into_bytes,
        )))
    }

    pub fn info(&mut self) -> Result<Info> {
        Ok(Info {
            key: self.string()?,
            flags: self.integer(Integer::U32)? as u32,
            value: self.value()?,
        })
    }

    pub fn infos(&mut self) -> Result<Vec<Info>> {
        self.list(Self::info)
    }
}

impl Writer {
    pub fn value(&mut self, value: &Value) -> &mut Self {
        if self.encoding == Encoding::V41 {
            return self.raw(&value.0);
        }
        // Only a node that broke the protocol can have stored a malformed value, and the client
        // then finds its reply malformed too.
        let mut reader = Reader::new(value.0.clone(), Encoding::V41);
        let _ = Walk {
            reader: &mut reader,
            writer: Some(self),
            depth: 0,
        }
        .elements(VALUE, 1);
        self
    }

    pub fn info(&mut self, info: &Info) -> &mut Self {
        self.string(&info.key)
            .integer(Integer::U32, info.flags.into())
            .value(&info.value)
    }

    pub fn infos(&mut self, infos: &[Info]) -> &mut Self {
        self.list(infos, |writer, info| _ = writer.info(info))
    }

    /// A key and its value, as an item.
    pub fn pair(&mut self, key: impl AsRef<[u8]>, value: &Value) -> &mut Self {
        self.item().string(key).value(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_cross_between_the_encodings() {
        let sizes = Value::build(ARRAY, |writer| {
            writer
                .integer(Integer::U16, SIZE.into())
                .size(2)
                .size(7)
                .size(1 << 40)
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
            read(Value::build(ARRAY, |writer| writer
                .integer(Integer::U16, 18)
                .size(usize::MAX >> 1)))
            .is_err()
        );
    }
}
