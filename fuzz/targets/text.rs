//! Strings and files that people write, or that a job can choose.

use rollcall::{Config, HostList, SETTINGS, Topology};
use tempfile::NamedTempFile;

use rollcall::internals::Contact;
use rollcall::launch::mpi_conf::{Site, SlurmConf, configure_step};
use rollcall::launch::placement::Mapping;
use rollcall::launch::{hosts, slurm};

/// Longer host lists would only slow the fuzzer down.
const MOST_HOSTS: u32 = 1000;

pub fn contact(input: &[u8]) {
    if let Ok(contact) = Contact::parse(&String::from_utf8_lossy(input)) {
        assert_eq!(Contact::parse(&contact.encode()), Ok(contact));
    }
}

pub fn hosts(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = hosts::parse_list(&text);
    if let Ok(hosts) = HostList::parse(&text)
        && hosts.len() < MOST_HOSTS
    {
        let names: Vec<_> = hosts.iter().collect();
        assert_eq!(HostList::parse(&names.join(",")), Ok(hosts));
    }
}

/// mpirun's `--map-by`, and Slurm's `4(x2)`.
pub fn placement(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = text.parse::<Mapping>();
    if let Some(counts) = slurm::counts_per_node(&text, 3) {
        assert_eq!(counts.len(), 3);
    }
}

pub fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for setting in SETTINGS {
        let _ = Config::new().set(setting.name, &text);
    }
}

pub fn topology(input: &[u8]) {
    if let Some(topology) = Topology::parse(String::from_utf8_lossy(input).into()) {
        topology.locality(&[0]);
    }
}

pub fn host_file(input: &[u8]) {
    let _ = hosts::read_file(file_with(input).path());
}

/// `mpi.conf` and `slurm.conf`.
pub fn conf_file(input: &[u8]) {
    // An Include could name any file of this machine, and a backslash could split that word.
    let text = String::from_utf8_lossy(input).to_ascii_lowercase();
    if text.contains("include") || text.contains('\\') {
        return;
    }
    let file = file_with(input);
    let slurm = SlurmConf::read(file.path(), "node", "host");
    if let Ok(site) = Site::read(file.path()) {
        let _ = configure_step(&mut Config::new(), &slurm, &site, |_| None);
    }
}

fn file_with(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}
