//! Messages on the stream: a header with a tag and a length, then a body.
//!
//! A reply repeats its request's tag. The header is big-endian, except that of the hello, which is
//! in the host's byte order.

use bytes::{BufMut, Bytes};

use super::codec::Writer;
use super::constants::tag;
use crate::error::{Result, invalid};
use crate::limits;
use crate::util::chunks::{Chunks, fill, total_length};

/// Four words: the sender's index, the tag, the body's length, and padding.
const HEADER_LENGTH: usize = 16;
const TAG_OFFSET: usize = 4;
const LENGTH_OFFSET: usize = 8;
/// libpmix 6 sends its whole command line.
const LONGEST_HELLO: usize = 4 << 20;

/// Cuts a client's stream into messages. The first must be a hello, and no other may be.
#[derive(Debug, Default)]
pub struct Decoder {
    header: Vec<u8>,
    body: Vec<u8>,
    is_past_hello: bool,
}

impl Decoder {
    /// Takes the next whole message off the front of `bytes`, and returns its tag and body.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Result<Option<(u32, Bytes)>> {
        if bytes.is_empty() || !fill(&mut self.header, HEADER_LENGTH, bytes) {
            return Ok(None);
        }
        let tag = self.header_word(TAG_OFFSET);
        let length = self.header_word(LENGTH_OFFSET) as usize;
        if self.is_past_hello == (tag == tag::HELLO) {
            return Err(invalid("it does not speak PMIx"));
        }
        if self.body.capacity() == 0 {
            let longest = if self.is_past_hello {
                limits::MESSAGE
            } else {
                LONGEST_HELLO
            };
            limits::check("bytes in a PMIx request", length, longest)?;
            limits::reserve(&mut self.body, length)?;
        }
        if !fill(&mut self.body, length, bytes) {
            return Ok(None);
        }
        self.header.clear();
        self.is_past_hello = true;
        Ok(Some((tag, std::mem::take(&mut self.body).into())))
    }

    /// The bytes of the message that is not yet whole.
    pub fn held_bytes(&self) -> usize {
        self.body.len()
    }

    fn header_word(&self, offset: usize) -> u32 {
        let word = std::array::from_fn(|index| self.header[offset + index]);
        if self.is_past_hello {
            u32::from_be_bytes(word)
        } else {
            u32::from_ne_bytes(word)
        }
    }
}

/// Puts a header before a body.
pub fn encode(tag: u32, body: Writer) -> Chunks {
    let mut message = body.finish();
    let mut header = Vec::with_capacity(HEADER_LENGTH);
    for word in [0, tag, total_length(&message) as u32, 0] {
        header.put_u32(word);
    }
    message.insert(0, header.into());
    message
}
