//! Both directions of one link's stream, and when acknowledgements are due.

use std::time::Duration;

use bytes::Bytes;

use super::buffer_pool::BufferPool;
use super::frame::Decoder;
use super::stream::{Destination, Incoming, Outgoing, WINDOW};
use crate::error::Result;
use crate::util::chunks::Chunks;
use crate::util::time::Time;

/// How long an acknowledgement waits for a frame to ride on.
const ACK_DELAY: Duration = Duration::from_millis(200);
/// This many bytes are acknowledged at once, so that the sender's window does not fill.
const ACK_BYTES: u64 = WINDOW / 4;
/// A path that acknowledges nothing for this long has stalled.
const STALL_LIMIT: Duration = Duration::from_secs(3);

/// Messages go in and frames come out, and the reverse. It does not know which path carries them.
#[derive(Debug, Default)]
pub struct Transfer {
    outgoing: Outgoing,
    incoming: Incoming,
    /// How much of the incoming stream our frames have acknowledged.
    acknowledged: u64,
    ack_due: Option<Time>,
    /// When the peer last acknowledged something, or was first given something to acknowledge.
    progress_at: Time,
}

impl Transfer {
    pub fn push(&mut self, message: Chunks, now: Time) {
        if self.backlog() == 0 {
            self.progress_at = now;
        }
        self.outgoing.push(message);
    }

    /// Reads frames that came on any path, and delivers the messages that they complete.
    pub fn handle_frames(
        &mut self,
        decoder: &mut Decoder,
        mut bytes: &[u8],
        pool: &mut BufferPool,
        mut deliver: impl FnMut(Bytes),
        now: Time,
    ) -> Result<()> {
        while let Some(piece) = decoder.next(&mut bytes)? {
            if self.outgoing.acknowledge(piece.received)? {
                self.progress_at = now;
            }
            if !piece.bytes.is_empty() {
                self.ack_due.get_or_insert(now + ACK_DELAY);
                self.incoming
                    .receive(piece.offset, piece.bytes, pool, &mut deliver)?;
            }
        }
        Ok(())
    }

    /// Where the next bytes of a path belong, if they can be received in place.
    pub fn destination(&mut self, decoder: &Decoder) -> Option<Destination<'_>> {
        self.incoming.destination(decoder)
    }

    /// So many bytes were appended to the [destination](Self::destination).
    pub fn handle_appended(&mut self, decoder: &mut Decoder, length: usize, now: Time) {
        self.ack_due.get_or_insert(now + ACK_DELAY);
        self.incoming.handle_appended(decoder, length);
    }

    /// The old path may have lost frames, and acknowledgements too.
    pub fn handle_path_change(&mut self, now: Time) {
        self.outgoing.rewind();
        self.progress_at = now;
        if self.incoming.received() > 0 {
            self.ack_due = Some(now);
        }
    }

    /// The next frame, if there is data or an acknowledgement to send.
    pub fn poll_frame(&mut self, now: Time) -> Option<Chunks> {
        let received = self.incoming.received();
        let must_acknowledge =
            received - self.acknowledged >= ACK_BYTES || self.ack_due.is_some_and(|due| due <= now);
        if !must_acknowledge && !self.outgoing.can_send() {
            return None;
        }
        self.acknowledged = received;
        self.ack_due = None;
        Some(self.outgoing.frame(received))
    }

    /// Frames for all that is not acknowledged, as far as the window allows.
    pub fn last_frames(&mut self) -> Vec<Chunks> {
        self.outgoing.rewind();
        let mut frames = Vec::new();
        while self.outgoing.can_send() {
            frames.push(self.outgoing.frame(self.incoming.received()));
        }
        frames
    }

    /// Whether [`Self::last_frames`] would leave nothing behind.
    pub fn fits_window(&self) -> bool {
        self.backlog() <= WINDOW
    }

    /// Bytes that the peer has not acknowledged, sent or not.
    pub fn backlog(&self) -> u64 {
        self.outgoing.backlog()
    }

    /// Whether the next frame would carry data.
    pub fn can_send(&self) -> bool {
        self.outgoing.can_send()
    }

    /// Whether some bytes have not gone out on any path yet.
    pub fn has_fresh_bytes(&self) -> bool {
        self.outgoing.has_fresh_bytes()
    }

    /// The bytes of the incoming message that is not yet whole.
    pub fn partial_bytes(&self) -> usize {
        self.incoming.partial_bytes()
    }

    /// When an acknowledgement must leave, with or without data.
    pub fn ack_due(&self) -> Option<Time> {
        self.ack_due
    }

    /// When the path will count as stalled, unless the peer acknowledges something first.
    pub fn stalls_at(&self) -> Option<Time> {
        (self.backlog() > 0).then_some(self.progress_at + STALL_LIMIT)
    }
}
