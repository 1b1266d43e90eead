//! The two encodings of OpenPMIx's wire format.
//!
//! A body is a series of items, each a count and that many elements. The encodings differ only in
//! how they write integers: `v3` at full width, `v41` as varints.

use bytes::{Buf, Bytes};

use super::constants::data_type;
use crate::error::{Error, Result, invalid};
use crate::job::Rank;
use crate::limits;
use crate::util::chunks::{Chunks, ChunksBuilder, total_length};

/// A process as the wire names it: a namespace, or a group, and a rank in it.
pub type ProcessName = (String, Rank);

/// How a client writes integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Encoding {
    /// libpmix 3.
    V3,
    /// libpmix 4.1 and later. Stored values use it.
    V41,
}

/// An integer type: its width in bytes, its sign, and for those whose width depends on the
/// machine, the type number that says it.
#[derive(Clone, Copy, Debug)]
pub struct Integer {
    width: usize,
    signed: bool,
    tag: Option<u16>,
    /// Whether `v41` writes the tag too.
    always_tagged: bool,
}

impl Integer {
    pub const U16: Self = Self {
        width: 2,
        signed: false,
        tag: None,
        always_tagged: false,
    };
    pub const U32: Self = Self {
        width: 4,
        ..Self::U16
    };
    pub const U64: Self = Self {
        width: 8,
        ..Self::U16
    };
    pub const I16: Self = Self {
        signed: true,
        ..Self::U16
    };
    pub const I32: Self = Self {
        signed: true,
        ..Self::U32
    };
    pub const I64: Self = Self {
        signed: true,
        ..Self::U64
    };
    pub const SIZE: Self = Self {
        tag: Some(data_type::UINT64),
        ..Self::U64
    };
    pub const INT: Self = Self {
        tag: Some(data_type::INT32),
        ..Self::I32
    };
    pub const UNSIGNED: Self = Self {
        tag: Some(data_type::UINT32),
        ..Self::U32
    };
    pub const PID: Self = Self {
        always_tagged: true,
        ..Self::UNSIGNED
    };

    /// The tag to write before one or more of them.
    pub fn tag(self, encoding: Encoding) -> Option<u16> {
        self.tag
            .filter(|_| self.always_tagged || encoding == Encoding::V3)
    }

    /// A copy that is written without a tag.
    pub fn bare(self) -> Self {
        Self { tag: None, ..self }
    }
}

/// Reads a body. Nothing is allocated on the word of a length.
#[derive(Clone, Debug)]
pub struct Reader {
    pub rest: Bytes,
    pub encoding: Encoding,
}

impl Reader {
    pub fn new(rest: Bytes, encoding: Encoding) -> Self {
        Self { rest, encoding }
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.rest.try_get_u8().map_err(|_| cut_short())
    }

    /// The next `length` bytes, as they are.
    pub fn raw(&mut self, length: usize) -> Result<Bytes> {
        if length <= self.rest.len() {
            Ok(self.rest.split_to(length))
        } else {
            Err(cut_short())
        }
    }

    /// Unsigned values above `i64::MAX` wrap, and come back whole when written.
    pub fn integer(&mut self, kind: Integer) -> Result<i64> {
        if let Some(tag) = kind.tag(self.encoding)
            && self.integer(Integer::U16)? != i64::from(tag)
        {
            return Err(invalid(
                "the client's integers have another width than ours",
            ));
        }
        if self.encoding == Encoding::V3 {
            let value = if kind.signed {
                self.rest.try_get_int(kind.width)
            } else {
                self.rest.try_get_uint(kind.width).map(|v| v as i64)
            };
            return value.map_err(|_| cut_short());
        }
        // A varint has seven bits in each byte, lowest first. The top bit says that more follow.
        let mut value = 0u64;
        for shift in (0..64).step_by(7).take(9) {
            let byte = self.byte()?;
            // The ninth byte holds the last eight bits whole.
            value |= u64::from(if shift == 56 { byte } else { byte & 0x7f }) << shift;
            if byte & 0x80 == 0 {
                break;
            }
        }
        // Signed values are zigzag-encoded: 0, -1, 1, -2 and so on.
        Ok(if kind.signed {
            (value >> 1) as i64 ^ -((value & 1) as i64)
        } else {
            value as i64
        })
    }

    /// A number of things that follow, each of at least one byte.
    pub fn count(&mut self, kind: Integer) -> Result<usize> {
        usize::try_from(self.integer(kind)?)
            .ok()
            .filter(|count| *count <= self.rest.len())
            .ok_or_else(cut_short)
    }

    /// Without its NUL. `None` for a null pointer.
    pub fn optional_string(&mut self) -> Result<Option<Bytes>> {
        let length = self.count(Integer::I32)?;
        let string = self.raw(length)?;
        Ok(length.checked_sub(1).map(|length| string.slice(..length)))
    }

    pub fn string(&mut self) -> Result<Bytes> {
        Ok(self.optional_string()?.unwrap_or_default())
    }

    pub fn bytes(&mut self) -> Result<Bytes> {
        let length = self.count(Integer::SIZE)?;
        self.raw(length)
    }

    pub fn rank(&mut self) -> Result<Rank> {
        Ok(Rank(self.integer(Integer::U32)? as u32))
    }

    pub fn status(&mut self) -> Result<i32> {
        Ok(self.integer(Integer::I32)? as i32)
    }

    /// A string that is a name or a message.
    pub fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.string()?).into_owned())
    }

    pub fn process(&mut self) -> Result<ProcessName> {
        Ok((self.text()?, self.rank()?))
    }

    /// Skips the count of an item of one element.
    pub fn item(&mut self) -> Result<&mut Self> {
        if self.integer(Integer::I32)? == 1 {
            Ok(self)
        } else {
            Err(invalid("expected a single element"))
        }
    }

    /// `count` elements.
    pub fn repeat<T>(
        &mut self,
        count: usize,
        mut element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        limits::check("elements in a list", count, limits::LIST)?;
        (0..count).map(|_| element(self)).collect()
    }

    /// A count of this kind, then that many elements.
    pub fn counted<T>(
        &mut self,
        kind: Integer,
        element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let count = self.count(kind)?;
        self.repeat(count, element)
    }

    /// A size as one item and, unless it is zero, that many elements as another.
    pub fn list<T>(&mut self, element: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = if self.item()?.count(Integer::SIZE)? == 0 {
            0
        } else {
            self.count(Integer::I32)?
        };
        self.repeat(count, element)
    }
}

fn cut_short() -> Error {
    invalid("a PMIx message is cut short")
}

/// Writes a body.
#[derive(Debug)]
pub struct Writer {
    pub encoding: Encoding,
    bytes: ChunksBuilder,
}

impl Writer {
    pub fn new(encoding: Encoding) -> Self {
        Self {
            encoding,
            bytes: ChunksBuilder::default(),
        }
    }

    pub fn finish(mut self) -> Chunks {
        self.bytes.take()
    }

    /// All that was written, in one piece.
    pub fn into_bytes(self) -> Bytes {
        match <[Bytes; 1]>::try_from(self.finish()) {
            Ok([whole]) => whole,
            Err(chunks) => chunks.concat().into(),
        }
    }

    pub fn byte(&mut self, byte: u8) -> &mut Self {
        self.copy(&[byte])
    }

    pub fn copy(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.copy(bytes);
        self
    }

    /// Like [`Self::copy`], but large bytes are shared.
    pub fn raw(&mut self, bytes: &Bytes) -> &mut Self {
        self.bytes.push(bytes);
        self
    }

    pub fn integer(&mut self, kind: Integer, value: i64) -> &mut Self {
        if let Some(tag) = kind.tag(self.encoding) {
            self.integer(Integer::U16, tag.into());
        }
        if self.encoding == Encoding::V3 {
            return self.copy(&value.to_be_bytes()[8 - kind.width..]);
        }
        let mut value = if kind.signed {
            (value << 1) ^ (value >> 63)
        } else {
            value
        } as u64;
        for _ in 0..8 {
            if value < 0x80 {
                break;
            }
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8)
    }

    pub fn size(&mut self, size: usize) -> &mut Self {
        self.integer(Integer::SIZE, size as i64)
    }

    pub fn status(&mut self, status: i32) -> &mut Self {
        self.integer(Integer::I32, status.into())
    }

    pub fn rank(&mut self, rank: Rank) -> &mut Self {
        self.integer(Integer::U32, rank.0.into())
    }

    pub fn string(&mut self, string: impl AsRef<[u8]>) -> &mut Self {
        self.integer(Integer::I32, string.as_ref().len() as i64 + 1)
            .copy(string.as_ref())
            .byte(0)
    }

    pub fn process(&mut self, namespace: &str, rank: Rank) -> &mut Self {
        self.string(namespace).rank(rank)
    }

    /// Begins an item of one element.
    pub fn item(&mut self) -> &mut Self {
        self.integer(Integer::I32, 1)
    }

    /// Bytes that hold a body of their own.
    pub fn nested(&mut self, body: impl FnOnce(&mut Self)) -> &mut Self {
        let mut inner = Self::new(self.encoding);
        body(&mut inner);
        let inner = inner.finish();
        self.size(total_length(&inner));
        for chunk in &inner {
            self.raw(chunk);
        }
        self
    }

    /// The counterpart of [`Reader::list`].
    pub fn list<T>(&mut self, elements: &[T], mut element: impl FnMut(&mut Self, &T)) -> &mut Self {
        self.item().size(elements.len());
        if !elements.is_empty() {
            self.integer(Integer::I32, elements.len() as i64);
        }
        for each in elements {
            element(self, each);
        }
        self
    }

    pub fn processes(&mut self, processes: &[ProcessName]) -> &mut Self {
        self.list(processes, |writer, (name, rank)| {
            writer.process(name, *rank);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pmix::constants::{Command, rank};

    #[test]
    fn the_start_of_a_real_fence_is_read() {
        let wire = b"\x02\x03\x02\x01\x02\x06ab\x00\xfe\xff\xff\xff\x0f";
        let mut reader = Reader::new(Bytes::from_static(wire), Encoding::V41);
        assert_eq!(reader.item().unwrap().byte(), Ok(Command::Fence as u8));
        assert_eq!(
            reader.list(Reader::process),
            Ok(vec![("ab".into(), rank::WILDCARD)])
        );
    }

    #[test]
    fn the_ninth_byte_is_whole() {
        let mut writer = Writer::new(Encoding::V41);
        writer.integer(Integer::U64, -1);
        assert_eq!(writer.into_bytes(), [0xff; 9].as_slice());
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn integers_come_back(value: i64, shift in 0..64u32) {
            let value = value >> shift;
            for encoding in [Encoding::V3, Encoding::V41] {
                for (kind, value) in [
                    (Integer::I64, value),
                    (Integer::SIZE, value),
                    (Integer::INT, value as i32 as i64),
                    (Integer::PID, value as u32 as i64),
                ] {
                    let mut writer = Writer::new(encoding);
                    writer.integer(kind, value);
                    assert_eq!(Reader::new(writer.into_bytes(), encoding).integer(kind), Ok(value));
                }
            }
        }
    }
}
