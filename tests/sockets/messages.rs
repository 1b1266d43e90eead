//! Streams of messages between peers.

use rollcall::Peer;

use crate::{PATIENCE, config, hub, peers};

#[test]
fn the_end_of_a_burst_arrives_although_its_sender_makes_no_more_calls() {
    for thread in ["yes", "no"] {
        let (served, sending) = (config(&[]), config(&[("thread", thread)]));
        let hub = hub(&served, 2, 2);
        let [sender, receiver] = [(&sending, 0), (&served, 1)]
            .map(|(config, rank)| Peer::join(config, hub.contact(), rank).unwrap());
        // Without a thread, a link only opens while its owner waits.
        receiver.send(0, 0, b"go", PATIENCE).unwrap();
        sender.receive(PATIENCE).unwrap();
        for count in [9, 10, 300] {
            for tag in 0..count {
                sender.send(1, tag, &tag.to_le_bytes(), PATIENCE).unwrap();
            }
            for tag in 0..count {
                let message = receiver.receive(PATIENCE).unwrap();
                assert_eq!(
                    (message.tag, &message.data[..]),
                    (tag, &tag.to_le_bytes()[..])
                );
            }
        }
    }
}

#[test]
fn a_message_that_is_kept_is_not_overwritten_by_later_ones() {
    let (config, content) = (config(&[]), |tag: u32| {
        vec![tag as u8; 300_000 - 100 * tag as usize]
    });
    peers(&config, &hub(&config, 2, 2), 2, |peer| {
        let mut kept = Vec::new();
        for tag in 0..30 {
            peer.send(1 - peer.rank(), tag, &content(tag), PATIENCE)
                .unwrap();
            let message = peer.receive(PATIENCE).unwrap();
            assert!(message.data == content(tag), "message {tag} is wrong");
            kept.extend((tag % 3 == 0).then_some(message));
        }
        assert!(
            kept.iter()
                .all(|message| message.data == content(message.tag))
        );
    });
}
