//! A target for each parser. Each gives its input to the real code behind that parser, and passes if
//! nothing panics or hangs.
//!
//! The first word of a target's name is its group, whose targets are fuzzed in one process. `inputs/`
//! has starting points, each named after its target. `cargo test` replays them, so an input that finds
//! a fault belongs there too.

mod clients;
mod job;
mod launch;
mod links;
mod text;

pub type Target = fn(&[u8]);

pub const ALL: &[(&str, Target)] = &[
    ("pmix-hello", clients::pmix_hello),
    ("pmix-v3", clients::pmix_v3),
    ("pmix-v4", clients::pmix_v4),
    ("pmi-descriptor", clients::pmi_descriptor),
    ("pmi-port", clients::pmi_port),
    ("link-handshake", links::handshake),
    ("link-frames", links::frames),
    ("link-to-hub", links::to_hub),
    ("link-to-node", links::to_node),
    ("link-to-peer", links::to_peer),
    ("launch-ticket", launch::ticket),
    ("launch-multi-prog", launch::multi_prog),
    ("launch-srun", launch::srun_command_line),
    ("launch-from-agent", launch::from_agent),
    ("launch-to-agent", launch::to_agent),
    ("text-contact", text::contact),
    ("text-hosts", text::hosts),
    ("text-placement", text::placement),
    ("text-settings", text::settings),
    ("text-topology", text::topology),
    ("file-hosts", text::host_file),
    ("file-conf", text::conf_file),
];

/// The input as several messages, each after a byte with its length.
fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = usize::from(*input.split_off_first()?).min(input.len());
        input.split_off(..length)
    })
}

/// Changes valid bytes: each pair of the input is a position and the byte to put there. This takes the
/// fuzzer deep into a format at once, with no kept input that could fall behind the format.
fn damage(valid: &[u8], input: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for [position, byte] in input.as_chunks().0 {
        bytes[usize::from(*position) % valid.len()] = *byte;
    }
    bytes
}
