//! What the handler of a command is given, and what it returns.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::codec::{ProcessName, Reader, Writer};
use super::commands::fence::PendingConnect;
use super::commands::get::PendingGet;
use super::commands::group::PendingGroup;
use super::hello::Client;
use super::keys;
use super::value::{Info, find};
use crate::client::call::Call;
use crate::client::session::{Effect, NodeInfo};
use crate::error::{Error, ErrorKind};
use crate::job::Process;
use crate::job::world::Namespace;
use crate::util::text::one_line;

/// One request of a client.
pub struct Request<'a> {
    /// What follows the command.
    pub reader: Reader,
    pub client: Client,
    pub here: &'a NodeInfo,
    pub effects: &'a mut Vec<Effect>,
}

impl<'a> Request<'a> {
    /// The namespace with this name. An empty name means the client's own.
    pub fn namespace(&self, name: &str) -> Handled<&'a Arc<Namespace>> {
        if name.is_empty() {
            return Ok(&self.here.namespace);
        }
        match self.here.world.named(name) {
            Some(namespace) => Ok(namespace),
            None => Err(Failure::UnknownNamespace(name.into())),
        }
    }

    /// The client, as the wire names it.
    pub fn caller(&self) -> ProcessName {
        (self.here.namespace.name.clone(), self.client.rank)
    }

    /// Reads a list of directives. Fails if the caller requires one that is not among `served`.
    pub fn directives(&mut self, served: &[&str]) -> Handled<Vec<Info>> {
        let directives = self.reader.infos()?;
        for info in &directives {
            self.check_directive(info, served)?;
        }
        Ok(directives)
    }

    /// Fails if a directive is required and not among `served`. The standard lets us ignore the others.
    pub fn check_directive(&mut self, info: &Info, served: &[&str]) -> Handled<()> {
        if !info.is_required() || served.iter().any(|key| info.key == key) {
            return Ok(());
        }
        let key = String::from_utf8_lossy(&info.key);
        Err(self.unserved("directive", &format!("the PMIx directive {key}")))
    }

    /// Fails the request for want of a feature, and names the feature to the user.
    pub fn unserved(&mut self, topic: &'static str, feature: &str) -> Failure {
        let feature = one_line(feature);
        let text = format!("asked for {feature}, which is not supported; the call failed");
        self.effects.push(Effect::Warn { topic, text });
        unsupported(format!("{feature} is not supported"))
    }
}

/// What becomes of a request.
pub enum Outcome {
    /// The node must answer this call before we can reply.
    Call(Call, Pending),
    /// This is the body of the reply.
    Reply(Writer),
    /// The client expects no reply.
    NoReply,
}

impl Outcome {
    /// A call whose reply is only a status.
    pub fn call(call: Call) -> Self {
        Self::Call(call, Pending::Status)
    }
}

/// What has to be remembered of a request in order to reply, once the node has answered.
#[derive(Debug)]
pub enum Pending {
    /// The reply is only a status.
    Status,
    Hello,
    /// The request, whose body this is, is handled again once its namespace is known.
    Retry(Bytes),
    Get(PendingGet),
    Refresh(Process),
    Lookup,
    Spawn,
    Connect(PendingConnect),
    /// A plain fence that stands for a disconnect.
    Disconnect,
    GroupConstruct(PendingGroup),
}

/// Why a request cannot go ahead.
pub enum Failure {
    /// The client gets the error's status.
    Error(Error),
    /// It names a namespace that this node does not know, and the hub may.
    UnknownNamespace(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// The result of a handler, or of one of its steps.
pub type Handled<T = Outcome> = Result<T, Failure>;

/// Fails a request without a message to the user, where libraries probe and do without.
pub fn unsupported(message: impl Into<String>) -> Failure {
    ErrorKind::Unsupported.because(message).into()
}

/// `PMIX_TIMEOUT`, which is in seconds. Zero means no limit.
pub fn timeout(directives: &[Info]) -> Option<Duration> {
    let seconds = find(directives, keys::TIMEOUT)?.as_number()?;
    if seconds <= 0 {
        return None;
    }
    Some(Duration::from_secs(seconds.min(i32::MAX.into()) as u64))
}
