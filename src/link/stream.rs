//! The part of a link that outlives its connections: a numbered, acknowledged stream of messages.
//!
//! Bytes are numbered, not frames. Whenever the path changes, the sender starts again from the first
//! byte that is not acknowledged. Each path keeps order, so the receiver sees repeats, which it
//! drops, but never a gap.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::buffer_pool::BufferPool;
use super::frame::{Decoder, Header, MAX_FRAME_BYTES};
use crate::error::{Result, invalid};
use crate::limits;
use crate::util::chunks::{Chunks, ChunksBuilder, fill, take_front, total_length};

/// The most bytes on their way at once, which bounds what a path or the hub has to buffer.
pub const WINDOW: u64 = 4 << 20;
/// Each message follows its length, a little-endian `u32`.
const PREFIX_BYTES: usize = 4;

/// What was sent or is still to be, until it is acknowledged.
#[derive(Debug, Default)]
pub struct Outgoing {
    in_flight: VecDeque<Bytes>,
    unsent: VecDeque<Bytes>,
    /// Messages since the last frame, which come after all of `unsent`.
    gathered: ChunksBuilder,
    /// Places in the stream.
    acknowledged: u64,
    sent: u64,
    /// How far `sent` was before the rewinds.
    furthest: u64,
    end: u64,
}

impl Outgoing {
    /// Queues one message, without copying its large pieces.
    pub fn push(&mut self, message: Chunks) {
        let length = total_length(&message);
        self.gathered.copy(&(length as u32).to_le_bytes());
        for piece in &message {
            self.gathered.push(piece);
        }
        self.end += (PREFIX_BYTES + length) as u64;
    }

    /// Bytes that the peer has not acknowledged, sent or not.
    pub fn backlog(&self) -> u64 {
        self.end - self.acknowledged
    }

    /// Whether there is something to send, and the window allows it.
    pub fn can_send(&self) -> bool {
        self.sent < self.end && self.sent - self.acknowledged < WINDOW
    }

    /// Whether some bytes have not gone out on any path yet.
    pub fn has_fresh_bytes(&self) -> bool {
        self.sent.max(self.furthest) < self.end
    }

    /// The next frame. It is a bare acknowledgement if nothing can be sent.
    pub fn frame(&mut self, received: u64) -> Chunks {
        self.unsent.extend(self.gathered.take());
        let offset = self.sent;
        let mut frame = Vec::with_capacity(4);
        // The header's place, filled in once the length is known.
        frame.push(Bytes::new());
        let limit = if self.can_send() { MAX_FRAME_BYTES } else { 0 };
        for piece in take_front(&mut self.unsent, limit) {
            self.sent += piece.len() as u64;
            self.in_flight.push_back(piece.clone());
            frame.push(piece);
        }
        frame[0] = Header {
            offset,
            received,
            length: (self.sent - offset) as u32,
        }
        .encode();
        frame
    }

    /// Forgets what the peer has. Returns whether that is more than before.
    pub fn acknowledge(&mut self, received: u64) -> Result<bool> {
        if received > self.end {
            return Err(invalid("it acknowledged bytes that were never sent"));
        }
        let progress = received > self.acknowledged;
        // After a rewind, an old path may acknowledge what the new one has yet to carry.
        for queue in [&mut self.in_flight, &mut self.unsent] {
            let pieces = take_front(queue, received.saturating_sub(self.acknowledged) as usize);
            self.acknowledged += pieces.map(|piece| piece.len() as u64).sum::<u64>();
        }
        self.sent = self.sent.max(self.acknowledged);
        Ok(progress)
    }

    /// Prepares to send again all that is not acknowledged.
    pub fn rewind(&mut self) {
        self.in_flight.append(&mut self.unsent);
        std::mem::swap(&mut self.in_flight, &mut self.unsent);
        self.furthest = self.furthest.max(self.sent);
        self.sent = self.acknowledged;
    }
}

/// Where a connection's next bytes belong, so that the kernel can put them there and save a copy.
#[derive(Debug)]
pub struct Destination<'a> {
    /// The unfinished message, to be appended to.
    pub message: &'a mut Vec<u8>,
    /// The most bytes that may be appended. The message has the capacity for them.
    pub room: usize,
}

/// Puts messages together again, each in a buffer of its own.
#[derive(Debug, Default)]
pub struct Incoming {
    received: u64,
    prefix: Vec<u8>,
    message: Vec<u8>,
}

impl Incoming {
    /// How many bytes have arrived, repeats not counted.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Takes the bytes at `offset`, and delivers each message that they complete.
    pub fn receive(
        &mut self,
        offset: u64,
        bytes: &[u8],
        pool: &mut BufferPool,
        mut deliver: impl FnMut(Bytes),
    ) -> Result<()> {
        let repeated = self
            .received
            .checked_sub(offset)
            .ok_or_else(|| invalid("it skipped bytes"))?;
        let mut bytes = bytes.get(repeated as usize..).unwrap_or_default();
        self.received += bytes.len() as u64;
        while !bytes.is_empty() && fill(&mut self.prefix, PREFIX_BYTES, &mut bytes) {
            let length = self.prefix.as_slice().get_u32_le() as usize;
            if self.message.capacity() == 0 {
                limits::check("bytes in a message", length, limits::MESSAGE)?;
                self.message = pool.take(length)?;
            }
            if fill(&mut self.message, length, &mut bytes) {
                self.prefix.clear();
                deliver(pool.lend(std::mem::take(&mut self.message)));
            }
        }
        Ok(())
    }

    /// Where the rest of a frame belongs, if it continues the unfinished message. The message's last
    /// byte is left out, so that only [`Self::receive`] delivers.
    pub fn destination(&mut self, decoder: &Decoder) -> Option<Destination<'_>> {
        let (offset, in_frame) = decoder.rest();
        if offset != self.received || self.prefix.len() < PREFIX_BYTES {
            return None;
        }
        let length = self.prefix.as_slice().get_u32_le() as usize;
        let room = in_frame.min(length.saturating_sub(self.message.len() + 1));
        let message = &mut self.message;
        (room > 0).then_some(Destination { message, room })
    }

    /// So many bytes were appended to the [destination](Self::destination).
    pub fn handle_appended(&mut self, decoder: &mut Decoder, length: usize) {
        decoder.skip(length);
        self.received += length as u64;
    }

    /// The bytes of the message that is not yet whole.
    pub fn partial_bytes(&self) -> usize {
        self.message.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::{Strategy, prop_oneof};

    /// Messages, and the breaks of their paths. Short ones are often cut in a header, and long ones are not gathered.
    fn traffic(
        longest: usize,
        furthest: usize,
    ) -> impl Strategy<Value = (Vec<Vec<u8>>, Vec<(usize, bool)>)> {
        (
            vec(vec(0..255u8, 0..longest), 1..20),
            vec((0..furthest, proptest::bool::ANY), 0..20),
        )
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 512, ..crate::seeded() })]
        #[test]
        fn paths_may_break_at_any_byte((messages, cuts) in prop_oneof![traffic(50, 400), traffic(4000, 16_000)], read_size in prop_oneof![1..60usize, 60..100_000usize]) {
            let (mut sender, mut receiver, mut delivered) = (Outgoing::default(), Incoming::default(), Vec::new());
            for message in &messages {
                sender.push(vec![message.clone().into()]);
            }
            for (cut, acknowledge) in cuts.into_iter().chain([(usize::MAX, true)]) {
                sender.rewind();
                let wire = sender.frame(0).concat();
                let (mut decoder, mut bytes) = (Decoder::default(), &wire[..cut.min(wire.len())]);
                while !bytes.is_empty() {
                    if let Some(Destination { message, room }) = receiver.destination(&decoder) {
                        let appended = bytes.split_off(..room.min(bytes.len())).unwrap();
                        message.extend(appended);
                        receiver.handle_appended(&mut decoder, appended.len());
                    }
                    let mut read = bytes.split_off(..read_size.min(bytes.len())).unwrap();
                    while let Some(piece) = decoder.next(&mut read).unwrap() {
                        receiver.receive(piece.offset, piece.bytes, &mut BufferPool::default(), |message| delivered.push(message)).unwrap();
                    }
                }
                if acknowledge {
                    sender.acknowledge(receiver.received()).unwrap();
                }
            }
            assert_eq!(delivered, messages);
            assert_eq!(sender.backlog(), 0);
        }
    }

    #[test]
    fn a_large_message_waits_for_the_window() {
        let mut sender = Outgoing::default();
        sender.push(vec![vec![0; 2 * WINDOW as usize].into()]);
        while sender.can_send() {
            assert!(total_length(&sender.frame(0)) <= MAX_FRAME_BYTES + Header::SIZE);
        }
        assert_eq!(sender.sent, WINDOW);
        assert!(sender.acknowledge(1).unwrap() && sender.can_send());
    }

    #[test]
    fn lies_are_refused_before_anything_is_allocated() {
        assert!(Outgoing::default().acknowledge(1).is_err());
        assert!(
            Incoming::default()
                .receive(1, b"x", &mut BufferPool::default(), drop)
                .is_err()
        );
        assert!(
            Incoming::default()
                .receive(0, &[0xff; 4], &mut BufferPool::default(), drop)
                .unwrap_err()
                .message
                .contains("over the limit")
        );
    }
}
