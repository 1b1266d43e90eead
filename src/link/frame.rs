//! Frames: a slice of the stream, and an acknowledgement of the opposite stream.

use bytes::{Buf, BufMut, Bytes};

use crate::error::Result;
use crate::limits;
use crate::util::chunks::fill;

/// The most bytes in one frame.
pub const MAX_FRAME_BYTES: usize = 512 << 10;

/// What precedes a frame's bytes, little-endian.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    /// The place of the first byte in the stream.
    pub offset: u64,
    /// How much of the opposite stream has arrived.
    pub received: u64,
    /// How many bytes follow.
    pub length: u32,
}

impl Header {
    /// Its size on the wire.
    pub const SIZE: usize = 20;

    /// Its bytes.
    pub fn encode(self) -> Bytes {
        let mut bytes = Vec::with_capacity(Self::SIZE);
        bytes.put_u64_le(self.offset);
        bytes.put_u64_le(self.received);
        bytes.put_u32_le(self.length);
        bytes.into()
    }
}

/// As much of a frame as has arrived.
#[derive(Debug)]
pub struct Piece<'a> {
    /// The place of `bytes` in the stream.
    pub offset: u64,
    /// The frame's acknowledgement.
    pub received: u64,
    /// Empty in a bare acknowledgement.
    pub bytes: &'a [u8],
}

/// Reads the frames of one path without buffering their bytes.
#[derive(Debug, Default)]
pub struct Decoder {
    partial: Vec<u8>,
    /// What is left of the current frame.
    rest: Header,
}

impl Decoder {
    /// The place in the stream of the current frame's next byte, and how many the frame has left.
    pub fn rest(&self) -> (u64, usize) {
        (self.rest.offset, self.rest.length as usize)
    }

    /// Passes over bytes of [the rest](Self::rest), which were read without it.
    pub fn skip(&mut self, length: usize) {
        self.rest.offset = self.rest.offset.saturating_add(length as u64);
        self.rest.length -= length as u32;
    }

    /// Takes the next piece off the front of `bytes`.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Piece<'a>>> {
        if bytes.is_empty() {
            return Ok(None);
        }
        if self.rest.length == 0 {
            if !fill(&mut self.partial, Header::SIZE, bytes) {
                return Ok(None);
            }
            let mut header = self.partial.as_slice();
            self.rest = Header {
                offset: header.get_u64_le(),
                received: header.get_u64_le(),
                length: header.get_u32_le(),
            };
            self.partial.clear();
            limits::check(
                "bytes in a frame",
                self.rest.length as usize,
                MAX_FRAME_BYTES,
            )?;
        }
        let (taken, rest) = bytes.split_at(bytes.len().min(self.rest.length as usize));
        let piece = Piece {
            offset: self.rest.offset,
            received: self.rest.received,
            bytes: taken,
        };
        self.skip(taken.len());
        *bytes = rest;
        Ok(Some(piece))
    }
}
