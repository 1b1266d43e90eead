//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`. The hub holds the names.

use bytes::Bytes;

use crate::client::call::{Call, Name, Question, Wait};
use crate::error::Result;
use crate::pmix::codec::{Integer, Reader, Writer};
use crate::pmix::constants::{data_type, persistence};
use crate::pmix::hello::Client;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Pending, Request, timeout};
use crate::pmix::value::{Value, find};

/// `PMIx_Publish`: the caller's user id, then the names and the directives in one list.
pub fn handle_publish(request: &mut Request<'_>) -> Handled {
    let _user = request.reader.item()?.integer(Integer::U32)?;
    let infos = request.reader.infos()?;
    let lifetime = find(&infos, keys::PERSISTENCE).and_then(Value::as_number);
    let once = lifetime == Some(persistence::FIRST_READ);

    let mut entries = Vec::new();
    for info in infos {
        if !info.key.starts_with(keys::ATTRIBUTE_PREFIX.as_bytes()) {
            entries.push(info.into_key_value());
        } else if !(once && info.key == keys::PERSISTENCE) {
            request.check_directive(&info, &[keys::TIMEOUT])?;
        }
    }
    let exchange = once && entries.iter().any(|entry| is_handshake(&entry.key));
    Ok(Outcome::call(Call::Ask(Question::Publish {
        entries,
        once,
        exchange,
    })))
}

/// In Open MPI's `MPI_Comm_connect` and `MPI_Comm_accept`, each side publishes the port's name with
/// one of these endings, and looks up the other (`ompi_dpm_connect_accept` in `ompi/dpm/dpm.c`).
fn is_handshake(name: &[u8]) -> bool {
    name.ends_with(b":connect") || name.ends_with(b":accept")
}

/// `PMIx_Lookup`: the caller's user id, the names, then directives.
pub fn handle_lookup(request: &mut Request<'_>) -> Handled {
    let names = read_names(&mut request.reader)?;
    let directives = request.directives(&[keys::WAIT, keys::TIMEOUT])?;
    // The standard's `PMIX_WAIT` is a count, where 0 means all names. Open MPI passes a boolean.
    let no = Value::number(data_type::BOOL, false);
    let wait = if find(&directives, keys::WAIT).is_some_and(|wait| *wait != no) {
        timeout(&directives).map_or(Wait::Forever, Wait::For)
    } else {
        Wait::No
    };
    let call = Call::Ask(Question::Lookup(names, wait));
    Ok(Outcome::Call(call, Pending::Lookup))
}

/// The reply to a lookup: each name that was found, after its publisher.
pub fn encode_names(client: Client, names: &[Name]) -> Writer {
    let mut reply = client.success();
    reply.list(names, |writer, name| {
        let (namespace, rank) = &name.publisher;
        writer.process(namespace, *rank);
        writer.string(&name.entry.key);
        writer.value(&Value(name.entry.value.clone()));
    });
    reply
}

/// `PMIx_Unpublish`: the same items as a lookup.
pub fn handle_unpublish(request: &mut Request<'_>) -> Handled {
    let names = read_names(&mut request.reader)?;
    request.directives(&[keys::TIMEOUT])?;
    Ok(Outcome::call(Call::Ask(Question::Unpublish(names))))
}

fn read_names(reader: &mut Reader) -> Result<Vec<Bytes>> {
    let _user = reader.item()?.integer(Integer::U32)?;
    reader
        .item()?
        .counted(Integer::SIZE, |reader| reader.item()?.string())
}
