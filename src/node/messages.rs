//! What a node does with news from its links: other nodes' messages, the hub's, and failures.

use std::sync::Arc;

use bytes::Bytes;

use super::{Node, Phase};
use crate::client::call::Answer;
use crate::error::{ErrorKind, Result, invalid};
use crate::job::NodeId;
use crate::job::world::Namespace;
use crate::link::Event;
use crate::message::{Timeline, ToHub, ToNode, ToPeer, decode, encode};
use crate::settings::{OnFailure, Path};
use crate::util::text::one_line;
use crate::util::time::Time;

impl Node {
    pub(super) fn link_event(&mut self, event: Event, now: Time) -> Result<()> {
        match event {
            Event::Message(NodeId::HUB, bytes) => {
                return decode(&bytes).and_then(|(message, payload)| self.hear_hub(message, payload, now));
            }
            Event::Message(from, bytes) => {
                return decode(&bytes).and_then(|(message, payload)| self.hear_peer(from, message, payload, now));
            }
            Event::NeedEndpoints(node) => self.tell_hub(&ToHub::Locate(node), now),
            Event::Invite(node) => self.tell_hub(&ToHub::Invite(node), now),
            Event::Relay(node, frame) => self.links.send(NodeId::HUB, encode(&ToHub::Relay(node), frame), now),
            Event::Fallback(peer, path, reason) => {
                let ends = format!("from {} to {}", self.name(), self.here.world.host(peer));
                let text = match path {
                    Path::Ucx => format!(
                        "UCX does not work {ends} ({reason}), so TCP is used; check ROLLCALL_UCX_TLS and \
                         ROLLCALL_UCX_NET_DEVICES, or set ROLLCALL_TRANSPORT=tcp"
                    ),
                    _ => format!(
                        "TCP does not work {ends} ({reason}), so the launcher relays; check the firewall, \
                         ROLLCALL_INTERFACES and ROLLCALL_PORTS"
                    ),
                };
                self.tell_hub(&ToHub::Fallback(peer, path, text), now);
            }
            Event::Lost(_, reason) if self.phase == Phase::Registering => self.lose_hub(format!(
                "the launcher's hub is gone, or refused node {}: a wrong contact, or an index that is taken or too \
                 large ({reason})",
                self.here.node.0
            )),
            Event::Lost(_, reason) => self.lose_hub(format!("{} lost its launcher ({reason})", self.name())),
            Event::Unreachable(hub, outage) if outage.is_refused => { self.links.forget(hub); return self.link_event(Event::Lost(hub, outage.attempts), now); }
Event::Unreachable(hub, crate::link::Outage { attempts: reason, .. }) => { self.links.forget(hub); self.lose_hub(format!(
                "{} could not reach its launcher for {} s ({reason}); check the firewall, ROLLCALL_INTERFACES and \
                 ROLLCALL_PORTS, or raise ROLLCALL_TIMEOUT",
                self.name(),
                self.settings.timeout.as_secs_f64() )) }
            Event::Broken(peer, error) => {
                return Err(error.kind.because(format!("the link to {} broke: {error}", self.here.world.host(peer))));
            }
        }
        Ok(())
    }

    fn hear_peer(
        &mut self,
        from: NodeId,
        message: ToPeer,
        payload: Bytes,
        now: Time,
    ) -> Result<()> {
        match message {
            ToPeer::Fence(name, step) => {
                self.fences
                    .receive(from, name, step, payload, &mut self.store.table, now)
            }
            ToPeer::Fetch(fetch) => self.store.serve(from, fetch, now),
            ToPeer::Fetched(id) => self.store.fetched(id, payload, &self.here.world),
            ToPeer::Message { rank, tag } => self.mail.arrive(
                from,
                super::Message {
                    from: rank.0,
                    tag,
                    data: payload,
                },
                self.settings.memory_limit,
            ),
            ToPeer::Credit(weight) => {
                self.mail.credit(from, weight);
                Ok(())
            }
        }
    }

    fn hear_hub(&mut self, message: ToNode, payload: Bytes, now: Time) -> Result<()> {
        match message {
            ToNode::Welcome {
                on_failure,
                observing,
            } => self.welcome(decode(&payload)?.0, on_failure, observing, now)?,
            ToNode::Located(node, endpoints) => self.links.set_endpoints(node, endpoints, now),
            ToNode::Departed(node) if node != NodeId::HUB => {
                self.links.forget(node);
                self.store.departed(node);
                self.mail.credit(node, usize::MAX);
            }
            ToNode::Relay(node) if node != NodeId::HUB => {
                self.links.handle_relayed(node, &payload, now)
            }
            ToNode::Departed(_) | ToNode::Relay(_) => return Err(invalid("the hub is no node")),
            ToNode::Seek(asker, fetch) => self.store.serve(asker, fetch, now)?,
            ToNode::Fetched(id) => self.store.fetched(id, payload, &self.here.world)?,
            ToNode::Answer(request, reply) => {
                if let Ok(Answer::Namespace(namespace)) = &reply {
                    self.learn(namespace)?;
                }
                self.answers.push_back((request, reply));
            }
            ToNode::Notify(notification) => self.notify(notification),
            ToNode::Survey => self.tell_hub(&ToHub::Joined(self.joined()), now),
            ToNode::Rescue(name, participants) => {
                self.fences.rescue(name, &participants, &self.here.world)?
            }
            ToNode::Resolve(name) => self.fences.resolve(name, &mut self.store.table)?,
            ToNode::End(status, message) => {
                self.end(status, ErrorKind::Ended.because(one_line(&message)), true)
            }
        }
        Ok(())
    }

    /// A layout is small, but the job data that is made from it is not.
    fn learn(&mut self, namespace: &Arc<Namespace>) -> Result<()> {
        const JOB_DATA_PER_RANK: usize = 64;
        if self.here.world.get(namespace.id).is_none() {
            let encoded = crate::util::chunks::total_length(&encode(namespace, Vec::new()));
            self.store
                .table
                .charge(encoded + namespace.layout.size() as usize * JOB_DATA_PER_RANK)?;
        }
        self.here.world.insert(namespace.clone())
    }

    fn welcome(
        &mut self,
        namespace: Arc<Namespace>,
        on_failure: OnFailure,
        observing: Option<Time>,
        now: Time,
    ) -> Result<()> {
        if self.phase != Phase::Registering {
            return Err(invalid("the hub welcomed this node twice"));
        }
        self.learn(&namespace)?;
        self.ranks.expect(namespace.ranks_on(self.here.node))?;
        self.here.namespace = namespace;
        self.settings.on_failure = on_failure;
        self.timeline =
            observing.map(|hub_time| (hub_time.saturating_sub(now), Timeline::default()));
        self.phase = Phase::Idle;
        Ok(())
    }
}
