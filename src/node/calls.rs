//! Who answers each call: the store, the fences, the hub, or the node itself.

use super::Node;
use super::clients::is_unchecked;
use crate::job::call::{Answer, Call, Ticket};
use crate::job::error::{ErrorKind, Result, invalid};
use crate::job::time::Time;
use crate::job::{NodeId, limits, rope_length};
use crate::message::{ToHub, encode};

/// The longest path that the kernel takes.
const LONGEST_PATH: usize = 4096;

impl Node {
    /// Makes a call on behalf of a client. The answer comes after [`Self::advance`].
    pub fn call(&mut self, ticket: Ticket, call: Call, now: Time) {
        let is_unchecked = is_unchecked(&call);
        match self.route(ticket, call, now) {
            Ok(None) => {}
            Ok(Some(answer)) => self.answers.push_back((ticket, Ok(answer))),
            Err(error) => {
                if is_unchecked && error.kind == ErrorKind::Exhausted {
                    self.fail(&error, now);
                }
                self.answers.push_back((ticket, Err(error)));
            }
        }
    }

    /// `None` if the answer comes later.
    fn route(&mut self, ticket: Ticket, call: Call, now: Time) -> Result<Option<Answer>> {
        let caller = self.caller(ticket).ok_or_else(|| invalid("the client has not joined"));
        match call {
            // On a PMI descriptor, the next program may begin although the last did not finalize.
            Call::Join(_) if caller.is_ok() => {}
            Call::Join(rank) => {
                self.join(rank, ticket, now)?;
                self.clients.strangers.remove(&ticket.client);
                self.clients.all.entry(ticket.client).and_modify(|client| client.rank = Some(rank));
                return Ok(None);
            }
            Call::Finalize => {
                self.part(caller?.rank, true, now)?;
                self.notices.forget(ticket.client);
                self.clients.all.entry(ticket.client).and_modify(|client| client.rank = None);
            }
            Call::Commit(entries) => self.store.commit(caller?, entries, now)?,
            Call::Fence(fence) => {
                return self
                    .fences
                    .enter(caller?, ticket, fence, &self.here.world, &mut self.store.shelf, now)
                    .map(|()| None);
            }
            Call::Get(get) => return self.store.get(caller?, ticket, get, &self.here.world, now).map(|()| None),
            Call::Ask(question) => {
                return self.pass_on(&ToHub::Ask(ticket, caller?.rank, question), now).map(|()| None);
            }
            Call::Notify(notice) => self.pass_on(&ToHub::Notify(notice), now)?,
            Call::Print(print) => self.pass_on(&ToHub::Print(print), now)?,
            Call::Subscribe(codes) => {
                self.notices.subscribe(ticket.client, caller?, codes)?;
                // The client has no handler for the events that it missed until it has our reply.
                self.deliver(ticket, Ok(Answer::Done), now);
                self.catch_up(ticket.client);
                return Ok(None);
            }
            Call::Unsubscribe(codes) => self.notices.unsubscribe(ticket.client, &codes),
            Call::Cleanup(paths) => {
                limits::check("paths to clean up", self.cleanups.len() + paths.len(), limits::PENDING)?;
                let ignored = |cleanup: &crate::job::call::Cleanup| {
                    cleanup
                        .directory
                        .iter()
                        .flat_map(|sweep| &sweep.ignore)
                        .map(|path| 1 + path.as_os_str().len())
                        .sum::<usize>()
                };
                let longest = paths.iter().map(|cleanup| cleanup.path.as_os_str().len() + ignored(cleanup)).max();
                limits::check("bytes in the paths of a clean-up", longest.unwrap_or(0), LONGEST_PATH)?;
                self.cleanups.extend(paths);
            }
            Call::Abort { status, message } if self.ended.is_none() => {
                self.pass_on(&ToHub::Abort(caller?.rank, status, crate::job::text::one_line(&message)), now)?;
                limits::check("aborts", self.clients.aborting.len(), limits::PENDING)?;
                self.clients.aborting.push(ticket);
                return Ok(None);
            }
            Call::Abort { .. } => {}
        }
        Ok(Some(Answer::Done))
    }

    /// Sends the hub something whose size a rank chose.
    fn pass_on(&mut self, message: &ToHub, now: Time) -> Result<()> {
        let message = encode(message, Vec::new());
        limits::check("bytes in a request to the launcher", rope_length(&message), limits::HEAD - 1024)?;
        self.links.send(NodeId::HUB, message, now);
        Ok(())
    }
}
