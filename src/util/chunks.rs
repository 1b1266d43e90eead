//! Byte strings in pieces, so that large values travel by reference.

use std::collections::VecDeque;

use bytes::Bytes;

/// Pieces below this size are copied together, which is cheaper than tracking each.
const SMALL: usize = 2048;
/// Most messages are shorter than this, and so never have to grow.
const FIRST_CAPACITY: usize = 64;

/// One byte string, held as pieces.
pub type Chunks = Vec<Bytes>;

/// The number of bytes in all the pieces together.
pub fn total_length(chunks: &[Bytes]) -> usize {
    chunks.iter().map(Bytes::len).sum()
}

/// Takes up to `most` bytes off the front of a queue, in the pieces that they come in.
pub fn take_front(queue: &mut VecDeque<Bytes>, mut most: usize) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        if most == 0 {
            return None;
        }
        let front = queue.front_mut()?;
        let piece = if front.len() > most {
            front.split_to(most)
        } else {
            queue.pop_front()?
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

/// Builds [`Chunks`] with few pieces, by copying small ones together.
#[derive(Debug, Default)]
pub struct ChunksBuilder {
    chunks: Chunks,
    tail: Vec<u8>,
}

impl ChunksBuilder {
    /// Appends a copy.
    pub fn copy(&mut self, bytes: &[u8]) {
        if self.tail.is_empty() {
            self.tail.reserve(bytes.len().max(FIRST_CAPACITY));
        }
        self.tail.extend_from_slice(bytes);
    }

    /// Appends a piece, which is copied only if it is small.
    pub fn push(&mut self, piece: &Bytes) {
        if piece.len() < SMALL {
            self.copy(piece);
            return;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_pieces_are_joined_and_large_ones_are_not_copied() {
        let large = Bytes::from(vec![0; SMALL]);
        let mut builder = ChunksBuilder::default();
        builder.copy(b"a");
        builder.push(&"b".into());
        builder.push(&large);
        builder.push(&Bytes::new());
        let chunks = builder.take();
        assert_eq!(chunks, [Bytes::from("ab"), large.clone()]);
        assert_eq!(chunks[1].as_ptr(), large.as_ptr());
    }

    #[test]
    fn taking_from_the_front_splits_only_the_last_piece() {
        let mut queue = VecDeque::from(["ab", "cde", "f"].map(Bytes::from));
        assert_eq!(take_front(&mut queue, 3).collect::<Vec<_>>(), ["ab", "c"]);
        assert_eq!(queue, ["de", "f"]);
    }
}
