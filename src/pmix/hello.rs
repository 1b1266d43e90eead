//! A client's first message, which says who it is and which libpmix it has.

use bytes::Bytes;

use super::codec::{Encoding, Integer, Reader, Writer};
use super::constants::{buffer_type, peer_type, status};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::Rank;
use crate::util::chunks::Chunks;
use crate::util::text::one_line;

/// A libpmix release: major, minor and patch.
pub type Version = [u32; 3];

const OLDEST_SERVED: Version = [3, 0, 0];

/// What a client has said about itself.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub rank: Rank,
    pub version: Version,
    pub encoding: Encoding,
}

impl Client {
    /// An empty body in its encoding.
    pub fn writer(&self) -> Writer {
        Writer::new(self.encoding)
    }

    /// The start of the reply to a request that succeeded.
    pub fn success(&self) -> Writer {
        let mut reply = self.writer();
        reply.item().status(status::SUCCESS);
        reply
    }
}

/// Reads the hello of a rank of `namespace`.
pub fn decode(body: Bytes, namespace: &str) -> Result<Client> {
    // A hello has C strings and big-endian integers, whichever encoding follows it.
    let mut reader = Reader::new(body, Encoding::V3);
    let _security_module = c_string(&mut reader)?;
    // The credential is only the client's word. The kernel has already told us whose socket it is.
    let credential_length = reader.integer(Integer::U32)?;
    reader.raw(credential_length as usize)?;
    if reader.byte()? != peer_type::SIMPLE_CLIENT {
        return Err(invalid("it is a PMIx tool or launcher, not a rank"));
    }
    if c_string(&mut reader)? != namespace {
        return Err(invalid("it is a rank of another job"));
    }
    let rank = reader.rank()?;

    let release = c_string(&mut reader)?;
    let version = parse_version(&release);
    let unsupported = |why: &str| {
        ErrorKind::Unsupported.because(one_line(&format!("its libpmix {release} {why}")))
    };
    // The hello of libpmix 2.0 ends here.
    if version < OLDEST_SERVED {
        return Err(unsupported(
            "is too old; use an MPI library with libpmix 3 or later, such as Open MPI 4",
        ));
    }
    let encoding = match c_string(&mut reader)?.as_str() {
        "v3" => Encoding::V3,
        "v41" => Encoding::V41,
        other => return Err(unsupported(&format!("wants the encoding {other}"))),
    };
    if reader.byte()? != buffer_type::NON_DESC {
        return Err(unsupported("wants type tags in its messages"));
    }
    Ok(Client {
        rank,
        version,
        encoding,
    })
}

/// The answer to a hello has no header: a status, then an index for the client, which we do not use.
pub fn acceptance() -> Chunks {
    let mut writer = Writer::new(Encoding::V3);
    writer.status(status::SUCCESS).integer(Integer::U32, 0);
    writer.finish()
}

fn c_string(reader: &mut Reader) -> Result<String> {
    let length = reader.rest.iter().take_while(|byte| **byte != 0).count();
    let with_nul = reader.raw(length + 1)?;
    Ok(String::from_utf8_lossy(&with_nul[..length]).into_owned())
}

/// Reads `5.0.8` or `4.2.2rc2`.
fn parse_version(release: &str) -> Version {
    let mut version = [0; 3];
    let numbers = release.split(|character: char| !character.is_ascii_digit());
    for (slot, number) in version.iter_mut().zip(numbers) {
        *slot = number.parse().unwrap_or(0);
    }
    version
}
