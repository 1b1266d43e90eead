//! The checks that need only this machine.

use std::io::Write;
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rollcall::{Config, Path, Settings};

use super::finding::{Finding, Level};

const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub fn check(config: &Config) -> Vec<Finding> {
    let settings = config.settings();
    let all = rollcall::machine::interfaces().unwrap_or_default();
    let usable: Vec<_> = all
        .iter()
        .filter(|(name, address)| settings.interfaces.allows(name, *address))
        .cloned()
        .collect();
    let mut findings = vec![ucx(config), topology(), interfaces(&all, &usable)];
    if usable.iter().any(|(_, address)| !address.is_loopback()) {
        findings.push(host_name());
    }
    if let Some((_, address)) = usable.first() {
        findings.extend(ports(settings, *address));
    }
    findings.push(temporary_directory(settings));
    findings.push(locked_memory());
    findings.push(limit("open files", Resource::RLIMIT_NOFILE, "nofile"));
    findings.push(limit("processes", Resource::RLIMIT_NPROC, "nproc"));
    findings
}

fn ucx(config: &Config) -> Finding {
    match rollcall::machine::ucx(config) {
        Ok(found) => Level::Ok.about("ucx", found),
        Err(error) if config.settings().transport == Path::Ucx => {
            let remedy = "install and allow UCX, and check ROLLCALL_UCX_TLS and ROLLCALL_UCX_NET_DEVICES; \
                          until then rollcall uses TCP";
            Level::Failure.about("ucx", error.message).remedy(remedy)
        }
        Err(error) => Level::Ok.about("ucx", format!("not in use: {error}")),
    }
}

fn topology() -> Finding {
    let Some(topology) = rollcall::machine::topology() else {
        return Level::Warning
            .about(
                "hwloc",
                "not found or not working, so each rank scans the hardware itself and --bind-to cannot work",
            )
            .remedy("install hwloc 2 (libhwloc.so.15)");
    };
    let [sockets, cores, threads] =
        ["Package", "Core", "PU"].map(|kind| topology.objects(kind).len());
    Level::Ok.about(
        "hwloc",
        format!("sockets: {sockets}, cores: {cores}, hardware threads: {threads}"),
    )
}

fn interfaces(all: &[(String, IpAddr)], usable: &[(String, IpAddr)]) -> Finding {
    let mut list = Vec::new();
    for interface @ (name, address) in all {
        if usable.contains(interface) {
            list.push(format!("{name} {address}"));
        } else {
            list.push(format!("{name} {address} (not used)"));
        }
    }
    let list = list.join(", ");
    if usable.is_empty() {
        return Level::Failure
            .about("interfaces", format!("none can be used: {list}"))
            .remedy("bring an interface up, or name one of these in ROLLCALL_INTERFACES");
    }
    Level::Ok.about("interfaces", list)
}

fn host_name() -> Finding {
    const REMEDY: &str = "give the name this machine's network address in /etc/hosts; \
                          rollcall does not need that, but Slurm and MPI may";
    let name = rollcall::launch::hosts::local_name();
    let resolved = (name.as_str(), 0).to_socket_addrs();
    let problem = match resolved.ok().and_then(|mut addresses| addresses.next()) {
        None => "does not resolve".into(),
        Some(address) if address.ip().is_loopback() => {
            format!("resolves to the loopback address {}", address.ip())
        }
        Some(address) => {
            return Level::Ok.about("host name", format!("{name} is {}", address.ip()));
        }
    };
    Level::Warning.about("host name", problem).remedy(REMEDY)
}

fn ports(settings: &Settings, address: IpAddr) -> Option<Finding> {
    let range = settings.ports.clone()?;
    let text = format!("{}-{}", range.start(), range.end());
    if super::tcp::bind(address, Some(range)).is_some() {
        return Some(Level::Ok.about("ports", format!("{text} has a free port")));
    }
    let finding = Level::Failure.about("ports", format!("every port of {text} is taken"));
    Some(finding.remedy("widen ROLLCALL_PORTS or SrunPortRange"))
}

fn temporary_directory(settings: &Settings) -> Finding {
    let directory = settings.tmpdir.clone().unwrap_or_else(std::env::temp_dir);
    let name = directory.display().to_string();
    let (sender, receiver) = std::sync::mpsc::channel();
    // On a thread, since a network file system whose server is down never answers.
    let started = crate::threads::background(move || {
        let written = tempfile::tempfile_in(directory).and_then(|mut file| file.write_all(b"x"));
        let _ = sender.send(written);
    });
    let problem = match (started, receiver.recv_timeout(WRITE_TIMEOUT)) {
        (_, Ok(Ok(()))) => return Level::Ok.about("tmpdir", format!("{name} is writable")),
        (_, Ok(Err(error))) => error.kind().to_string(),
        (Ok(()), Err(_)) => format!("no answer within {} s", WRITE_TIMEOUT.as_secs()),
        (Err(error), Err(_)) => {
            return Level::Warning.about("tmpdir", format!("not checked: {error}"));
        }
    };
    Level::Failure
        .about("tmpdir", format!("cannot write in {name}: {problem}"))
        .remedy("free some space there, or set ROLLCALL_TMPDIR to a local directory")
}

fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _)| soft)
}

fn locked_memory() -> Finding {
    let has_adapter = std::fs::read_dir("/sys/class/infiniband")
        .is_ok_and(|mut adapters| adapters.next().is_some());
    let bytes = soft_limit(Resource::RLIMIT_MEMLOCK);
    if bytes == RLIM_INFINITY {
        return Level::Ok.about("memlock", "unlimited");
    }
    let kilobytes = bytes >> 10;
    if !has_adapter {
        let text = format!("{kilobytes} kB, which is enough without an RDMA adapter");
        return Level::Ok.about("memlock", text);
    }
    let text = format!("{kilobytes} kB, but RDMA needs it unlimited");
    let remedy = "set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity for slurmd";
    Level::Warning.about("memlock", text).remedy(remedy)
}

fn limit(subject: &str, resource: Resource, key: &str) -> Finding {
    /// The usual default. A full node of ranks does not fit in much less.
    const ENOUGH: u64 = 1024;
    match soft_limit(resource) {
        RLIM_INFINITY => Level::Ok.about(subject, "unlimited"),
        limit @ ENOUGH.. => Level::Ok.about(subject, limit.to_string()),
        limit => Level::Warning
            .about(subject, format!("the limit is only {limit}"))
            .remedy(format!(
                "raise {key} to at least {ENOUGH} in /etc/security/limits.conf, and for slurmd"
            )),
    }
}
