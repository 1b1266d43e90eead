//! The string that tells a node where its hub is. It holds the job's secret.

use std::fmt;
use std::net::SocketAddr;

use crate::error::{Result, invalid};
use crate::job::NodeId;
use crate::util::text::commas;

const PREFIX: &str = "rollcall1/";

/// Proof of belonging to a job. It never prints.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 32]);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}

/// All that a node of one namespace needs in order to join.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact {
    /// The job's secret.
    pub secret: Secret,
    /// The number of the namespace's node 0.
    pub first_node: NodeId,
    /// Where the hub may be reached, likeliest first.
    pub addresses: Vec<SocketAddr>,
}

impl Contact {
    /// The most addresses that a node or hub advertises.
    pub const MOST_ADDRESSES: usize = 16;

    /// `rollcall1/SECRET/FIRST NODE/ADDRESS,...`, which survives PMI and a shell.
    pub fn encode(&self) -> String {
        format!(
            "{PREFIX}{}/{}/{}",
            hex::encode(self.secret.0),
            self.first_node.0,
            commas(&self.addresses)
        )
    }

    /// The reverse of [`Self::encode`]. The error never quotes the text, which may hold a secret.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read_fields(text.trim())
            .ok_or_else(|| invalid("the contact string is not one that a rollcall hub made"))
    }

    fn read_fields(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix(PREFIX)?.splitn(3, '/');
        let mut secret = [0; 32];
        hex::decode_to_slice(fields.next()?, &mut secret).ok()?;
        let first_node = NodeId(fields.next()?.parse().ok()?);
        let mut addresses = Vec::new();
        for address in fields.next()?.splitn(Self::MOST_ADDRESSES, ',') {
            addresses.push(address.parse().ok()?);
        }
        Some(Self {
            secret: Secret(secret),
            first_node,
            addresses,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contact_survives_text_and_hides_its_secret() {
        let addresses = vec!["[::1]:5".parse().unwrap(), "127.0.0.1:6".parse().unwrap()];
        let contact = Contact {
            secret: Secret([0xab; 32]),
            first_node: NodeId(7),
            addresses,
        };
        assert_eq!(
            Contact::parse(&format!("{}\r\n", contact.encode())),
            Ok(contact.clone())
        );
        assert!(!format!("{contact:?}").contains("171"));
        assert!(
            !Contact::parse(&format!("{},", contact.encode()))
                .unwrap_err()
                .message
                .contains("abab")
        );
    }
}
