//! A gigabyte through connection resets, with a slow reader, in bounded memory.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rollcall::Peer;

use crate::{PATIENCE, assert_passed, child, config, hub, in_child, memory, printed};

const MEBIBYTE: usize = 1 << 20;

/// Resets every TCP connection of this process, as `ss -K` would, and counts them.
fn reset_connections() -> usize {
    let unspecified = libc::sockaddr {
        sa_family: libc::AF_UNSPEC as _,
        sa_data: [0; 14],
    };
    let is_connected = |descriptor: &i32| {
        nix::sys::socket::getpeername::<nix::sys::socket::SockaddrIn>(*descriptor).is_ok()
    };
    // SAFETY: the address is valid for its length, and a number that is no socket only gives an error.
    let reset =
        |descriptor: &i32| unsafe { libc::connect(*descriptor, &unspecified, size_of_val(&unspecified) as _) } == 0;
    (3..64).filter(is_connected).filter(reset).count()
}

/// Runs each rank in a process of its own, which must stay within 1.5 times `must_hold` plus 32 MB.
fn through_resets(size: u32, must_hold: usize, program: impl FnOnce(&Peer)) {
    let config = config(&[("collect_budget", "1G")]);
    if !in_child() {
        let hub = hub(&config, size, size);
        let start = |rank: u32| {
            let mut command = child();
            command
                .env("ROLLCALL_CONTACT", hub.contact())
                .env("ROLLCALL_RANK", rank.to_string());
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        let said = printed(&hub);
        ranks
            .into_iter()
            .for_each(|rank| assert_passed(&rank.wait_with_output().unwrap()));
        return assert!(!said.contains("lost"), "{said}");
    }
    let (peer, before) = (
        Peer::join_from_environment(&config).unwrap(),
        memory("VmRSS"),
    );
    peer.fence(false, PATIENCE).unwrap();
    let (done, resets) = (AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..400).take_while(|_| !done.load(Relaxed)) {
                resets.fetch_add(reset_connections(), Relaxed);
                std::thread::sleep(Duration::from_millis(150));
            }
        });
        program(&peer);
        peer.fence(false, PATIENCE).unwrap();
        done.store(true, Relaxed);
    });
    peer.leave().unwrap();
    let used = memory("VmHWM") - before;
    assert!(resets.into_inner() >= 2, "no fault was injected");
    assert!(
        used <= must_hold * 3 / 2 + 32_000_000,
        "{} MiB to hold {}",
        used / MEBIBYTE,
        must_hold / MEBIBYTE
    );
}

#[test]
fn a_slow_reader_gets_a_gigabyte_of_messages_once_and_in_order() {
    through_resets(2, 2 * MEBIBYTE, |peer| {
        for number in 0..1024 {
            let data = vec![number as u8; MEBIBYTE];
            if peer.rank() == 0 {
                peer.send(1, number, &data, PATIENCE).unwrap();
                continue;
            }
            std::thread::sleep(Duration::from_millis(if number % 100 == 0 {
                200
            } else {
                0
            }));
            let message = peer.receive(PATIENCE).unwrap();
            assert!(
                message.tag == number && message.data == data,
                "message {number}"
            );
        }
    });
}

#[test]
fn five_nodes_collect_a_gigabyte_in_all() {
    const KEYS: u8 = 41;
    through_resets(5, 5 * usize::from(KEYS) * MEBIBYTE, |peer| {
        let value = |rank, key| vec![rank as u8 * KEYS + key; MEBIBYTE];
        (1..=KEYS).for_each(|key| peer.put(&[key], &value(peer.rank(), key)).unwrap());
        std::thread::sleep(Duration::from_millis(if peer.rank() == 3 {
            500
        } else {
            0
        }));
        peer.fence(true, PATIENCE).unwrap();
        for (rank, key) in (0..5).flat_map(|rank| (1..=KEYS).map(move |key| (rank, key))) {
            assert!(
                peer.get(rank, &[key], Some(Duration::ZERO)).unwrap() == value(rank, key),
                "key {key} of rank {rank}"
            );
        }
    });
}
