//! `PMIx_Log`, through which Open MPI 5 shows its help and abort messages.

use bytes::Bytes;

use crate::client::call::{Call, Print};
use crate::client::session::{Effect, UNANSWERED};
use crate::pmix::codec::Integer;
use crate::pmix::keys;
use crate::pmix::request::{Handled, Outcome, Request, unsupported};
use crate::pmix::value::{Info, find_string, is_set};

/// `PMIx_Log`: a time, the texts, each under the key of its channel, then directives.
pub fn handle_log(request: &mut Request<'_>) -> Handled {
    let _time = request.reader.item()?.integer(Integer::U64)?;
    let texts = request.reader.infos()?;
    let directives = request.reader.infos()?;
    let topic = topic(&directives);

    let mut prints = Vec::new();
    for info in &texts {
        let to_stdout = info.key == keys::LOG_STDOUT;
        if (to_stdout || info.key == keys::LOG_STDERR)
            && let Some(text) = info.value.as_bytes()
        {
            prints.push(Print {
                to_stdout,
                text,
                topic: topic.clone(),
            });
        } else {
            request.check_directive(info, &[])?;
        }
    }
    if is_set(&directives, keys::LOG_ONCE) {
        prints.truncate(1);
    }
    let Some(last) = prints.pop() else {
        return Err(unsupported("only stdout and stderr can be logged to"));
    };
    for print in prints {
        request
            .effects
            .push(Effect::Call(UNANSWERED, Call::Print(print)));
    }
    Ok(Outcome::call(Call::Print(last)))
}

/// What names a message that many ranks may log, and that should be shown once.
fn topic(directives: &[Info]) -> Option<Bytes> {
    if !is_set(directives, keys::LOG_AGG) {
        return None;
    }
    let key = find_string(directives, keys::LOG_KEY)?;
    let value = find_string(directives, keys::LOG_VAL)?;
    Some([key, value].join(&0).into())
}
