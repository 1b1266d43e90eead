//! Byte strings in pieces, so that large values travel by reference.

use std::collections::VecDeque;

use bytes::Bytes;

/// Pieces below this size are copied together, which is cheaper than tracking each.
const SMALL: usize = 2048;

/// One byte string, held as pieces.
pub type Chunks = Vec<Bytes>;

/// The number of bytes in a chunks.
pub fn total_length(chunks: &[Bytes]) -> usize {
    chunks.iter().map(Bytes::len).sum()
}

/// Takes up to `most` bytes off the front of a queue, in the pieces that they come in.
pub fn take_front(queue: &mut VecDeque<Bytes>, mut most: usize) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        let piece = match queue.front_mut()? {
            _ if most == 0 => return None,
            front if front.len() > most => front.split_to(most),
            _ => queue.pop_front()?,
        };
        most -= piece.len();
        Some(piece)
    })
}

/// Moves bytes into `buffer` until it holds `length`. Returns whether it does.
pub fn fill(buffer: &mut Vec<u8>, length: usize, bytes: &mut &[u8]) -> bool {
    let (taken, rest) = bytes.split_at(length.saturating_sub(buffer.len()).min(bytes.len()));
    buffer.extend_from_slice(taken);
    *bytes = rest;
    buffer.len() >= length
}

/// Makes a chunks of few pieces.
#[derive(Debug, Default)]
pub struct ChunksBuilder {
    chunks: Chunks,
    tail: Vec<u8>,
}

impl ChunksBuilder {
    /// Appends a copy.
    pub fn copy(&mut self, bytes: &[u8]) {
        // Most messages are short, and then never have to grow.
        self.tail.reserve(if self.tail.is_empty() {
            bytes.len().max(64)
        } else {
            0
        });
        self.tail.extend_from_slice(bytes);
    }

    /// Appends a piece, which is copied only if it is small.
    pub fn push(&mut self, piece: &Bytes) {
        if piece.len() < SMALL {
            return self.copy(piece);
        }
        self.seal();
        self.chunks.push(piece.clone());
    }

    /// Takes all that was appended. No piece of it is empty.
    pub fn take(&mut self) -> Chunks {
        self.seal();
        std::mem::take(&mut self.chunks)
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(std::mem::take(&mut self.tail).into());
        }
    }
}
