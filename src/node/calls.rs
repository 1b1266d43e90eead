//! Who answers each call: the store, the fences, the hub, or the node itself.

use super::Node;
use super::clients::is_unchecked;
use crate::client::call::{Answer, Call, RequestId};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::NodeId;
use crate::limits;
use crate::message::{ToHub, encode};
use crate::util::chunks::total_length;
use crate::util::time::Time;

/// The longest path that the kernel takes.
const LONGEST_PATH: usize = 4096;

impl Node {
    /// Makes a call on behalf of a client. The answer comes after [`Self::advance`].
    pub fn call(&mut self, request: RequestId, call: Call, now: Time) {
        let is_unchecked = is_unchecked(&call);
        match self.route(request, call, now) {
            Ok(None) => {}
            Ok(Some(answer)) => self.answers.push_back((request, Ok(answer))),
            Err(error) => {
                if is_unchecked && error.kind == ErrorKind::Exhausted {
                    self.fail(&error, now);
                }
                self.answers.push_back((request, Err(error)));
            }
        }
    }

    /// `None` if the answer comes later.
    fn route(&mut self, request: RequestId, call: Call, now: Time) -> Result<Option<Answer>> {
        let caller = self
            .caller(request)
            .ok_or_else(|| invalid("the client has not joined"));
        match call {
            // On a PMI descriptor, the next program may begin although the last did not finalize.
            Call::Join(_) if caller.is_ok() => {}
            Call::Join(rank) => {
                self.join(rank, request, now)?;
                self.clients.strangers.remove(&request.client);
                self.clients
                    .all
                    .entry(request.client)
                    .and_modify(|client| client.rank = Some(rank));
                return Ok(None);
            }
            Call::Finalize => {
                self.part(caller?.rank, true, now)?;
                self.notifications.forget(request.client);
                self.clients
                    .all
                    .entry(request.client)
                    .and_modify(|client| client.rank = None);
            }
            Call::Commit(entries) => self.store.commit(caller?, entries, now)?,
            Call::Fence(fence) => {
                return self
                    .fences
                    .enter(
                        caller?,
                        request,
                        fence,
                        &self.here.world,
                        &mut self.store.table,
                        now,
                    )
                    .map(|()| None);
            }
            Call::Get(get) => {
                return self
                    .store
                    .get(caller?, request, get, &self.here.world, now)
                    .map(|()| None);
            }
            Call::Ask(question) => {
                return self
                    .pass_on(&ToHub::Ask(request, caller?.rank, question), now)
                    .map(|()| None);
            }
            Call::Notify(notification) => self.pass_on(&ToHub::Notify(notification), now)?,
            Call::Print(print) => self.pass_on(&ToHub::Print(print), now)?,
            Call::Subscribe(codes) => {
                self.notifications
                    .subscribe(request.client, caller?, codes)?;
                // The client has no handler for the events that it missed until it has our reply.
                self.deliver(request, Ok(Answer::Done), now);
                self.catch_up(request.client);
                return Ok(None);
            }
            Call::Unsubscribe(codes) => self.notifications.unsubscribe(request.client, &codes),
            Call::Cleanup(paths) => {
                limits::check(
                    "paths to clean up",
                    self.cleanups.len() + paths.len(),
                    limits::PENDING,
                )?;
                let ignored = |cleanup: &crate::client::call::Cleanup| {
                    cleanup
                        .directory
                        .iter()
                        .flat_map(|sweep| &sweep.ignore)
                        .map(|path| 1 + path.as_os_str().len())
                        .sum::<usize>()
                };
                let longest = paths
                    .iter()
                    .map(|cleanup| cleanup.path.as_os_str().len() + ignored(cleanup))
                    .max();
                limits::check(
                    "bytes in the paths of a clean-up",
                    longest.unwrap_or(0),
                    LONGEST_PATH,
                )?;
                self.cleanups.extend(paths);
            }
            Call::Abort { status, message } if self.ended.is_none() => {
                self.pass_on(
                    &ToHub::Abort(caller?.rank, status, crate::util::text::one_line(&message)),
                    now,
                )?;
                limits::check("aborts", self.clients.aborting.len(), limits::PENDING)?;
                self.clients.aborting.push(request);
                return Ok(None);
            }
            Call::Abort { .. } => {}
        }
        Ok(Some(Answer::Done))
    }

    /// Sends the hub something whose size a rank chose.
    fn pass_on(&mut self, message: &ToHub, now: Time) -> Result<()> {
        let message = encode(message, Vec::new());
        limits::check(
            "bytes in a request to the launcher",
            total_length(&message),
            limits::HEAD - 1024,
        )?;
        self.links.send(NodeId::HUB, message, now);
        Ok(())
    }
}
