//! The layout of each type of value on the wire.
//!
//! Values carry no length, so finding the end of one, or rewriting it in the other encoding, takes
//! a walk over all of its fields.

use super::codec::{Integer, Reader, Writer};
use super::constants::data_type::*;
use crate::error::{ErrorKind, Result, invalid};
use crate::limits;

/// How the values of a type are written.
#[derive(Clone, Copy)]
pub enum Shape {
    Byte,
    Integer(Integer),
    String,
    Bytes,
    /// These types, one after another.
    Fields(&'static [u16]),
    /// These fields, then a count of this kind, then that many of this type.
    Counted(&'static [u16], Integer, u16),
    /// A type number and one element.
    Value,
    /// A type number, a size and that many elements.
    Array,
    App,
    Query,
    Regex,
    Topology,
}

impl Shape {
    pub fn of(data_type: u16) -> Result<Self> {
        Ok(match data_type {
            UNDEF => Self::Fields(&[]),
            BOOL | BYTE | INT8 | UINT8 | PERSIST | POINTER | SCOPE | DATA_RANGE | COMMAND => {
                Self::Byte
            }
            PROC_STATE | JOB_STATE | LINK_STATE | ALLOC_DIRECTIVE | RESBLOCK_DIRECTIVE => {
                Self::Byte
            }
            STRING | FLOAT | DOUBLE | PROC_CPUSET | PROC_NSPACE => Self::String,
            BYTE_OBJECT | COMPRESSED_STRING | COMPRESSED_BYTE_OBJECT | DATA_BUFFER => Self::Bytes,

            SIZE => Self::Integer(Integer::SIZE),
            PID => Self::Integer(Integer::PID),
            INT => Self::Integer(Integer::INT),
            UINT => Self::Integer(Integer::UNSIGNED),
            INT16 => Self::Integer(Integer::I16),
            INT32 | STATUS => Self::Integer(Integer::I32),
            INT64 => Self::Integer(Integer::I64),
            UINT16 | DATA_TYPE | IOF_CHANNEL | LOCTYPE | STOR_ACCESS_TYPE => {
                Self::Integer(Integer::U16)
            }
            UINT32 | INFO_DIRECTIVES | PROC_RANK => Self::Integer(Integer::U32),
            UINT64 | TIME | DEVTYPE | STOR_MEDIUM | STOR_ACCESS | STOR_PERSIST => {
                Self::Integer(Integer::U64)
            }

            TIMEVAL => Self::Fields(&[INT64, INT64]),
            PROC => Self::Fields(&[STRING, PROC_RANK]),
            INFO => Self::Fields(&[STRING, INFO_DIRECTIVES, VALUE]),
            PDATA => Self::Fields(&[PROC, STRING, VALUE]),
            BUFFER => Self::Fields(&[BYTE, BYTE_OBJECT]),
            KVAL => Self::Fields(&[STRING, VALUE]),
            PROC_INFO => Self::Fields(&[PROC, STRING, STRING, PID, PROC_STATE]),
            ENVAR => Self::Fields(&[STRING, STRING, BYTE]),
            DEVICE_DIST => Self::Fields(&[STRING, STRING, DEVTYPE, UINT16, UINT16]),
            ENDPOINT => Self::Fields(&[STRING, STRING, BYTE_OBJECT]),
            DEVICE => Self::Fields(&[STRING, STRING, DEVTYPE]),
            RESOURCE_UNIT => Self::Fields(&[DEVTYPE, SIZE]),
            NODE_PID => Self::Fields(&[STRING, UINT32, PID]),

            COORD => Self::Counted(&[BYTE], Integer::SIZE, UINT32),
            REGATTR => Self::Counted(&[STRING, STRING, DATA_TYPE], Integer::I32, STRING),
            GEOMETRY => Self::Counted(&[SIZE, STRING, STRING], Integer::SIZE, COORD),

            VALUE => Self::Value,
            DATA_ARRAY => Self::Array,
            APP => Self::App,
            QUERY => Self::Query,
            REGEX => Self::Regex,
            TOPO => Self::Topology,
            _ => {
                let message = format!("PMIx value type {data_type} is not known");
                return Err(ErrorKind::Unsupported.because(message));
            }
        })
    }
}

/// Reads past one value, and copies it to `writer`, in the writer's encoding, if there is one.
pub fn walk_value(reader: &mut Reader, writer: Option<&mut Writer>) -> Result<()> {
    let mut walk = Walk {
        reader,
        writer,
        depth: 0,
    };
    walk.elements(VALUE, 1)
}

struct Walk<'a> {
    reader: &'a mut Reader,
    writer: Option<&'a mut Writer>,
    depth: usize,
}

impl Walk<'_> {
    fn integer(&mut self, kind: Integer) -> Result<i64> {
        let value = self.reader.integer(kind)?;
        if let Some(writer) = &mut self.writer {
            writer.integer(kind, value);
        }
        Ok(value)
    }

    fn raw(&mut self, length: usize) -> Result<()> {
        let bytes = self.reader.raw(length)?;
        if let Some(writer) = &mut self.writer {
            writer.raw(&bytes);
        }
        Ok(())
    }

    fn counted(&mut self, count: Integer, data_type: u16) -> Result<()> {
        let count =
            usize::try_from(self.integer(count)?).map_err(|_| invalid("a count is negative"))?;
        self.elements(data_type, count)
    }

    fn elements(&mut self, data_type: u16, count: usize) -> Result<()> {
        if count == 0 || data_type == UNDEF {
            return Ok(());
        }
        // An array of infos takes three levels: the array, an info and its value.
        limits::check(
            "levels of nesting in a value",
            self.depth / 3,
            limits::NESTING,
        )?;
        self.depth += 1;
        match Shape::of(data_type)? {
            Shape::Byte => self.raw(count)?,
            Shape::Integer(kind) => {
                // A tag stands once, before all elements.
                self.integer(kind)?;
                for _ in 1..count {
                    self.integer(kind.bare())?;
                }
            }
            shape => {
                for _ in 0..count {
                    self.element(shape)?;
                }
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn element(&mut self, shape: Shape) -> Result<()> {
        match shape {
            Shape::Byte => self.raw(1),
            Shape::Integer(kind) => {
                self.integer(kind)?;
                Ok(())
            }
            Shape::String => self.counted(Integer::I32, BYTE),
            Shape::Bytes => self.counted(Integer::SIZE, BYTE),
            Shape::Fields(fields) => {
                for field in fields {
                    self.elements(*field, 1)?;
                }
                Ok(())
            }
            Shape::Counted(fields, count, data_type) => {
                self.element(Shape::Fields(fields))?;
                self.counted(count, data_type)
            }
            Shape::Value => {
                let data_type = self.integer(Integer::U16)? as u16;
                self.elements(data_type, 1)
            }
            Shape::Array => {
                let data_type = self.integer(Integer::U16)? as u16;
                self.counted(Integer::SIZE, data_type)
            }
            Shape::App => {
                // The command and its arguments; the variables; the directory, size and infos.
                self.element(Shape::Counted(&[STRING], Integer::INT, STRING))?;
                self.counted(Integer::I32, STRING)?;
                self.element(Shape::Counted(&[STRING, INT], Integer::SIZE, INFO))
            }
            Shape::Query => {
                self.counted(Integer::I32, STRING)?;
                self.counted(Integer::SIZE, INFO)
            }
            Shape::Regex => self.regex(),
            Shape::Topology => {
                // The XML is followed by hwloc's support flags, whose number depends on its version.
                // They are all 0 or 1, and whatever can come next begins with more.
                self.element(Shape::String)?;
                let flags = self.reader.rest.iter().take_while(|flag| **flag <= 1);
                self.raw(flags.count())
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
