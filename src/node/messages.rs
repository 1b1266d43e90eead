//! What a node does with news from its links: the hub's messages, other nodes', and failures.

use std::sync::Arc;

use bytes::Bytes;

use super::{Message, Node, Phase};
use crate::client::call::{Answer, Notification};
use crate::error::{ErrorKind, Result, invalid};
use crate::job::participants::Participants;
use crate::job::world::Namespace;
use crate::job::{NodeId, Process, Rank};
use crate::link::Event;
use crate::message::{ToHub, ToNode, ToPeer, Welcome, decode, encode};
use crate::settings::Path;
use crate::util::chunks::total_length;
use crate::util::text::one_line;
use crate::util::time::Time;
use crate::{limits, pmix};

/// A layout is small, but the PMIx job data that is made from it takes about this for each rank.
const JOB_DATA_PER_RANK: usize = 64;

impl Node {
    /// Sends a copy of a program's message if there is space for it, and returns whether there was.
    pub fn send_message(&mut self, from: Rank, to: Rank, tag: u32, data: &[u8]) -> Result<bool> {
        let namespace = &self.here.namespace;
        let Some(node) = namespace.node_of(to) else {
            let size = namespace.layout.size();
            return Err(invalid(format!("there is no rank {to} among {size}")));
        };
        limits::check("bytes in a message", data.len(), limits::VALUE)?;
        let has_space = self.messaging.check_space(node);
        if self.links.has_forgotten(node) {
            let who = self.here.world.describe(namespace.process(to));
            return Err(ErrorKind::Gone.because(format!("{who} has left")));
        }
        if !has_space {
            return Ok(false);
        }
        let mut copy = self.links.pool.take(data.len())?;
        copy.extend_from_slice(data);
        let message = Message {
            from: from.0,
            tag,
            data: self.links.pool.lend(copy),
        };
        self.messaging.send(node, message)?;
        Ok(true)
    }

    /// Takes the oldest message that a program sent us.
    pub fn poll_message(&mut self) -> Option<Message> {
        self.messaging.poll_message()
    }

    pub(super) fn handle_link_event(&mut self, event: Event, now: Time) -> Result<()> {
        match event {
            Event::Message(NodeId::HUB, bytes) => {
                let (message, payload) = decode(&bytes)?;
                self.handle_hub_message(message, payload, now)?;
            }
            Event::Message(from, bytes) => {
                let (message, payload) = decode(&bytes)?;
                self.handle_peer_message(from, message, payload, now)?;
            }
            Event::NeedEndpoints(node) => self.send_to_hub(&ToHub::Locate(node), now),
            Event::Invite(node) => self.send_to_hub(&ToHub::Invite(node), now),
            Event::Relay(node, frame) => {
                let message = encode(&ToHub::Relay(node), frame);
                self.links.send(NodeId::HUB, message, now);
            }
            Event::Fallback(peer, path, reason) => self.handle_fallback(peer, path, &reason, now),
            Event::Lost(_, reason) => self.handle_hub_closed(&reason),
            // `hub_deadline` reads the outage for as long as it lasts.
            Event::Unreachable(..) => {}
            Event::Broken(NodeId::HUB, error) if !self.uplink.is_welcomed() => {
                let host = self.here.host_name();
                self.lose_hub(format!("{host} cannot work with the launcher: {error}"));
            }
            Event::Broken(peer, error) => {
                let host = self.here.world.host(peer);
                let message = format!("the link to {host} broke: {error}");
                return Err(error.kind.because(message));
            }
        }
        Ok(())
    }

    pub(super) fn handle_hub_closed(&mut self, reason: &str) {
        let host = self.here.host_name();
        self.lose_hub(if self.uplink.is_welcomed() {
            format!("{host} lost its launcher ({reason})")
        } else {
            format!(
                "the launcher is gone or refused {host} ({reason}); check the firewall, and that \
                 all nodes run the same version of rollcall"
            )
        });
    }

    pub(super) fn learn_namespace(&mut self, namespace: &Arc<Namespace>) -> Result<()> {
        if self.here.world.get(namespace.id).is_none() {
            let encoded = total_length(&encode(namespace, Vec::new()));
            let job_data = namespace.layout.size() as usize * JOB_DATA_PER_RANK;
            self.store.table_mut().charge(encoded + job_data)?;
        }
        self.here.world.insert(namespace.clone())
    }

    fn handle_peer_message(
        &mut self,
        from: NodeId,
        message: ToPeer,
        payload: Bytes,
        now: Time,
    ) -> Result<()> {
        match message {
            ToPeer::Fence(name, message) => {
                let table = self.store.table_mut();
                self.fences
                    .handle_message(from, name, message, payload, table, now)
            }
            ToPeer::Fetch(fetch) => self.store.handle_fetch(from, fetch, now),
            ToPeer::Fetched(id) => self.store.handle_fetched(id, payload, &self.here.world),
            ToPeer::Messaging(packet) => self.messaging.handle_packet(from, packet, payload),
        }
    }

    fn handle_hub_message(&mut self, message: ToNode, payload: Bytes, now: Time) -> Result<()> {
        match message {
            ToNode::Welcome(welcome) => {
                let (namespace, _) = decode(&payload)?;
                self.handle_welcome(welcome, namespace, now)?;
            }
            ToNode::Departed(NodeId::HUB) | ToNode::Relay(NodeId::HUB) => {
                return Err(invalid("the launcher took itself for a node"));
            }
            ToNode::Located(node, endpoints) => self.links.set_endpoints(node, endpoints, now),
            ToNode::Departed(node) => {
                self.links.forget(node);
                self.store.handle_departure(node);
                self.messaging.forget(node);
            }
            ToNode::Relay(node) => self.links.handle_relayed(node, &payload, now),
            ToNode::Seek(asker, fetch) => self.store.handle_fetch(asker, fetch, now)?,
            ToNode::Fetched(id) => self.store.handle_fetched(id, payload, &self.here.world)?,
            ToNode::Answer(request, reply) => {
                if let Ok(Answer::Namespace(namespace)) = &reply {
                    self.learn_namespace(namespace)?;
                }
                self.replies.push_back((request, reply));
            }
            ToNode::Notify(notification) => self.notify(&notification),
            ToNode::Died(namespace, process) => self.handle_death(&namespace, process),
            ToNode::Survey => {
                let namespace = &self.here.namespace;
                let joined = self.ranks.joined().map(|rank| namespace.process(rank));
                self.send_to_hub(&ToHub::Joined(Participants::of(joined)), now);
            }
            ToNode::Rescue(name, participants) => {
                self.fences
                    .handle_rescue(name, &participants, &self.here.world)?;
            }
            ToNode::Resolve(name) => self.fences.handle_resolve(name, self.store.table_mut())?,
            ToNode::End(status, message) => {
                self.end(status, ErrorKind::Ended.because(one_line(&message)), true);
            }
        }
        Ok(())
    }

    fn handle_welcome(
        &mut self,
        welcome: Welcome,
        namespace: Arc<Namespace>,
        now: Time,
    ) -> Result<()> {
        if self.uplink.is_welcomed() {
            return Err(invalid("the launcher welcomed this node twice"));
        }
        if self.ranks.count() == 0 {
            self.serve_namespace(namespace)?;
        } else if namespace != self.here.namespace {
            return Err(invalid("the launcher's layout differs from this node's"));
        }
        self.uplink.set_welcomed();
        self.settings.on_failure = welcome.on_failure;
        if let Some(hub_time) = welcome.observing {
            self.recorder.start(hub_time, now);
        }
        if self.phase == Phase::Registering {
            self.phase = Phase::Idle;
            self.joins.handle_welcome(welcome.readiness, now);
            if self.joins.is_holding() {
                self.begin_use(now);
            }
        }
        Ok(())
    }

    fn handle_fallback(&mut self, peer: NodeId, path: Path, reason: &str, now: Time) {
        let (from, to) = (self.here.host_name(), self.here.world.host(peer));
        let text = if path == Path::Ucx {
            format!(
                "UCX does not work from {from} to {to} ({reason}), so TCP is used; check \
                 ROLLCALL_UCX_TLS and ROLLCALL_UCX_NET_DEVICES, or set ROLLCALL_TRANSPORT=tcp"
            )
        } else {
            format!(
                "TCP does not work from {from} to {to} ({reason}), so the launcher relays; check \
                 the firewall, ROLLCALL_INTERFACES and ROLLCALL_PORTS"
            )
        };
        self.send_to_hub(&ToHub::Fallback(peer, path, text), now);
    }

    fn handle_death(&mut self, namespace: &str, process: Process) {
        self.here.dead.insert(process);
        // A program that sends messages is alone on its node.
        if let Some(node) = self.here.world.node_of(process) {
            self.messaging.forget(node);
        }
        self.notify(&pmix::death_notification(namespace, process.rank));
    }

    fn notify(&mut self, notification: &Notification) {
        let (namespace, rank) = &notification.source;
        let is_ours = *namespace == self.here.namespace.name;
        let source = is_ours.then(|| self.here.namespace.process(*rank));
        let may_keep = pmix::may_be_cached(notification);
        for client in self.notifications.publish(notification, source, may_keep) {
            self.clients.notify(client, notification, &self.here);
        }
    }
}
