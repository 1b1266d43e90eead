//! Both ends of a connection prove that they hold the job's secret, without sending it.
//!
//! The dialer sends a greeting, the other end its own as a challenge, and the dialer a proof. Each
//! step is a length, a body and an HMAC over everything so far. The first is signed too, so a stranger
//! gets no reply. The two nonces stop a recorded handshake from being replayed.
//!
//! The handshake is the same in every release, so that two releases can tell that they differ.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::error::{ErrorKind, Result, invalid};
use crate::job::NodeId;
use crate::job::contact::Secret;
use crate::util::chunks::fill;

/// Changes whenever nodes of two releases could not understand each other.
pub const WIRE_VERSION: u32 = 2;
/// The version of the handshake itself, which never changes.
const FORMAT: u16 = 1;
const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 32;
/// Enough for the UCX address of a machine with many devices.
const MAX_SIGNED_BYTES: usize = 16 << 10;
const NOT_ROLLCALL: &str = "it does not speak rollcall's protocol";

/// What each end says about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The sender's [`WIRE_VERSION`]. Version 1 sends 0.
    pub wire_version: u32,
    pub from: NodeId,
    /// Whom it means to talk to; another node may have the same address.
    pub to: NodeId,
    /// Random for each process, so that two cannot be the same node.
    pub instance: u64,
    /// With `instance`, a nonce.
    pub serial: u64,
    /// Higher than that of any earlier connection of this link.
    pub epoch: u32,
    /// Where to answer, if the path is UCX.
    pub ucx_address: Option<Bytes>,
}

impl Greeting {
    /// Fails if the sender's messages would mean something else to us.
    pub fn check_wire_version(&self) -> Result<()> {
        if self.wire_version == WIRE_VERSION {
            return Ok(());
        }
        Err(ErrorKind::Unsupported.because(format!(
            "it runs another release of rollcall (wire version {}, not {WIRE_VERSION}); \
             install the same release on every machine",
            self.wire_version.max(1)
        )))
    }
}

/// One step of a handshake.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Greeting(Greeting),
    /// It has no content but its signature.
    Proof,
}

/// One end's view of a handshake.
#[derive(Debug)]
pub struct Handshake {
    transcript: Hmac<Sha256>,
    /// As much of the other end's next step as has arrived.
    partial: Vec<u8>,
}

impl Handshake {
    pub fn new(secret: &Secret) -> Self {
        let transcript = Hmac::new_from_slice(&secret.0).expect("HMAC takes keys of any length");
        Self {
            transcript,
            partial: Vec::new(),
        }
    }

    /// Signs and encodes our next step.
    pub fn sign(&mut self, step: Step) -> Bytes {
        let content = match step {
            Step::Greeting(greeting) => Some((FORMAT, greeting)),
            Step::Proof => None,
        };
        let body = postcard::to_stdvec(&content).expect("greetings can be encoded");
        let mut bytes = [&(body.len() as u16).to_le_bytes(), body.as_slice()].concat();
        self.transcript.update(&bytes);
        bytes.extend(self.transcript.clone().finalize().into_bytes());
        bytes.into()
    }

    /// Takes the other end's next step off `bytes`, once it is whole and rightly signed.
    pub fn verify(&mut self, bytes: &mut &[u8]) -> Result<Option<Step>> {
        if !fill(&mut self.partial, LENGTH_BYTES, bytes) {
            return Ok(None);
        }
        let body_length = u16::from_le_bytes([self.partial[0], self.partial[1]]);
        let signed_length = LENGTH_BYTES + usize::from(body_length);
        if signed_length > MAX_SIGNED_BYTES {
            return Err(invalid(NOT_ROLLCALL));
        }
        if !fill(&mut self.partial, signed_length + TAG_BYTES, bytes) {
            return Ok(None);
        }
        let step = std::mem::take(&mut self.partial);
        let (signed, tag) = step.split_at(signed_length);
        self.transcript.update(signed);
        if self.transcript.clone().verify_slice(tag).is_err() {
            return Err(invalid("it belongs to another job"));
        }
        match postcard::from_bytes(&signed[LENGTH_BYTES..])? {
            Some((FORMAT, greeting)) => Ok(Some(Step::Greeting(greeting))),
            Some(_) => Err(invalid(NOT_ROLLCALL)),
            None => Ok(Some(Step::Proof)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greeting(serial: u64) -> Step {
        Step::Greeting(Greeting {
            wire_version: WIRE_VERSION,
            from: NodeId(0),
            to: NodeId(1),
            instance: 1,
            serial,
            epoch: 1,
            ucx_address: None,
        })
    }

    fn end(secret: u8) -> Handshake {
        Handshake::new(&Secret([secret; 32]))
    }

    #[test]
    fn a_recorded_handshake_cannot_be_replayed() {
        let (mut dialer, mut listener, mut later) = (end(1), end(1), end(1));
        let hello = dialer.sign(greeting(1));
        assert_eq!(listener.verify(&mut &hello[..]), Ok(Some(greeting(1))));
        let challenge = listener.sign(greeting(2));
        dialer.verify(&mut &challenge[..]).unwrap();
        let proof = dialer.sign(Step::Proof);
        assert_eq!(listener.verify(&mut &proof[..]), Ok(Some(Step::Proof)));

        later.verify(&mut &hello[..]).unwrap();
        later.sign(greeting(3));
        assert!(later.verify(&mut &proof[..]).is_err());
    }

    #[test]
    fn other_jobs_and_other_protocols_are_told_apart() {
        let error = |bytes: &[u8]| end(1).verify(&mut &*bytes).unwrap_err().message;
        assert!(error(&end(2).sign(greeting(1))).contains("another job"));
        assert!(error(b"GET / HTTP/1.0\r\n\r\n").contains("does not speak"));
    }

    #[test]
    fn a_greeting_keeps_the_form_that_every_release_reads() {
        let version = WIRE_VERSION as u8;
        let bytes = end(1).sign(greeting(7));
        assert_eq!(
            bytes[..bytes.len() - TAG_BYTES],
            [9, 0, 1, 1, version, 0, 1, 1, 7, 1, 0]
        );
    }
}
