//! Both ends of a connection prove that they hold the job's secret, without sending it.
//!
//! The dialer sends a hello, the other end a challenge, the dialer a proof. Each is a length, a
//! body and an HMAC over everything so far. The hello is signed too, so a stranger hears nothing;
//! the two nonces stop a recorded handshake from being replayed.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::error::{Result, invalid};
use crate::job::NodeId;
use crate::job::contact::Secret;
use crate::util::chunks::fill;

/// Changes whenever nodes of two releases could not understand each other.
pub const WIRE_VERSION: u16 = 2;
const TAG: usize = 32;
/// Room for a UCX address of a machine with many devices.
const LONGEST: usize = 16 << 10;

/// What each end says about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// [`WIRE_VERSION`].
    pub version: u16,
    /// Optional abilities. None is defined yet, and unknown ones are ignored.
    pub features: u32,
    /// The speaker.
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

/// One end's view of a handshake.
#[derive(Debug)]
pub struct Handshake {
    transcript: Hmac<Sha256>,
    partial: Vec<u8>,
}

impl Handshake {
    /// Before anything was said.
    pub fn new(secret: &Secret) -> Self {
        let transcript = Hmac::new_from_slice(&secret.0).expect("HMAC takes keys of any length");
        Self {
            transcript,
            partial: Vec::new(),
        }
    }

    /// Signs our next step: a greeting, or nothing for the proof.
    pub fn say(&mut self, greeting: Option<&Greeting>) -> Bytes {
        let body = postcard::to_stdvec(&greeting).expect("greetings can be encoded");
        let mut step = [&(body.len() as u16).to_le_bytes(), body.as_slice()].concat();
        self.transcript.update(&step);
        step.extend(self.transcript.clone().finalize().into_bytes());
        step.into()
    }

    /// Takes the other end's next step off `bytes`, once it is whole and rightly signed.
    pub fn hear(&mut self, bytes: &mut &[u8]) -> Result<Option<Option<Greeting>>> {
        if !fill(&mut self.partial, 2, bytes) {
            return Ok(None);
        }
        let signed = 2 + usize::from(u16::from_le_bytes([self.partial[0], self.partial[1]]));
        if signed > LONGEST {
            return Err(invalid("it does not speak rollcall's protocol"));
        }
        if !fill(&mut self.partial, signed + TAG, bytes) {
            return Ok(None);
        }
        let step = std::mem::take(&mut self.partial);
        self.transcript.update(&step[..signed]);
        self.transcript
            .clone()
            .verify_slice(&step[signed..])
            .map_err(|_| invalid("it belongs to another job"))?;
        match postcard::from_bytes::<Option<u16>>(&step[2..signed])? {
            None | Some(WIRE_VERSION) => Ok(Some(postcard::from_bytes(&step[2..signed])?)),
            Some(version) => Err(invalid(format!(
                "it speaks wire version {version}, not {WIRE_VERSION}"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greeting(serial: u64) -> Greeting {
        let (from, to) = (NodeId(0), NodeId(1));
        Greeting {
            version: WIRE_VERSION,
            features: 0,
            from,
            to,
            instance: 1,
            serial,
            epoch: 1,
            ucx_address: None,
        }
    }

    fn end(secret: u8) -> Handshake {
        Handshake::new(&Secret([secret; 32]))
    }

    #[test]
    fn a_recorded_handshake_cannot_be_replayed() {
        let (mut dialer, mut listener, mut later) = (end(1), end(1), end(1));
        let hello = dialer.say(Some(&greeting(1)));
        assert_eq!(listener.hear(&mut &hello[..]), Ok(Some(Some(greeting(1)))));
        dialer
            .hear(&mut &listener.say(Some(&greeting(2)))[..])
            .unwrap();
        let proof = dialer.say(None);
        assert_eq!(listener.hear(&mut &proof[..]), Ok(Some(None)));

        later.hear(&mut &hello[..]).unwrap();
        later.say(Some(&greeting(3)));
        assert!(later.hear(&mut &proof[..]).is_err());
    }

    #[test]
    fn strangers_and_other_versions_are_told_apart() {
        let error = |bytes: &[u8]| end(1).hear(&mut &*bytes).unwrap_err().message;
        assert!(error(&end(2).say(Some(&greeting(1)))).contains("another job"));
        assert!(error(b"GET / HTTP/1.0\r\n\r\n").contains("does not speak"));
        assert!(
            error(&end(1).say(Some(&Greeting {
                version: 9,
                ..greeting(1)
            })))
            .contains("wire version 9")
        );
    }
}
