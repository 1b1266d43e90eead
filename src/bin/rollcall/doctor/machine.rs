//! The checks that need only this machine.

use std::io::Write;
use std::net::{IpAddr, ToSocketAddrs};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rollcall::Config;
use rollcall::{Path, Settings};

use super::{Finding, Level};

pub fn check(config: &Config) -> Vec<Finding> {
    let settings = config.settings();
    let all = rollcall::machine::interfaces().unwrap_or_default();
    let usable: Vec<_> = all
        .iter()
        .filter(|(name, address)| settings.interfaces.allows(name, *address))
        .cloned()
        .collect();
    let mut findings = vec![ucx(config), topology(), interfaces(&all, &usable)];
    findings.extend(
        usable
            .iter()
            .any(|(_, address)| !address.is_loopback())
            .then(name),
    );
    findings.extend(
        usable
            .first()
            .and_then(|(_, address)| ports(settings, *address)),
    );
    findings.extend([directory(settings), locked_memory()]);
    findings.push(limit("open files", Resource::RLIMIT_NOFILE, "nofile"));
    findings.push(limit("processes", Resource::RLIMIT_NPROC, "nproc"));
    findings
}

fn ucx(config: &Config) -> Finding {
    match rollcall::machine::ucx(config) {
        Ok(found) => Level::Ok.about("ucx", found),
        Err(error) if config.settings().transport == Path::Ucx => Level::Failure.about("ucx", error.message).remedy(
            "install and allow UCX, and check ROLLCALL_UCX_TLS and ROLLCALL_UCX_NET_DEVICES; until then links use TCP",
        ),
        Err(error) => Level::Ok.about("ucx", format!("not in use: {error}")),
    }
}

fn topology() -> Finding {
    let Some(topology) = rollcall::machine::topology() else {
        return Level::Warning
            .about(
                "hwloc",
                "not found, so each rank scans the hardware itself and --bind-to cannot work",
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
    let describe = |interface: &(String, IpAddr)| {
        format!(
            "{} {}{}",
            interface.0,
            interface.1,
            if usable.contains(interface) {
                ""
            } else {
                " (not used)"
            }
        )
    };
    let list = all.iter().map(describe).collect::<Vec<_>>().join(", ");
    match usable.is_empty() {
        false => Level::Ok.about("interfaces", list),
        true => Level::Failure
            .about("interfaces", format!("none can be used: {list}"))
            .remedy("bring an interface up, or name one of these in ROLLCALL_INTERFACES"),
    }
}

fn name() -> Finding {
    const REMEDY: &str = "give it the machine's network address in /etc/hosts; rollcall copes, but Slurm and MPI may not";
    let name = crate::host_name();
    match (&*name, 0)
        .to_socket_addrs()
        .ok()
        .and_then(|mut addresses| addresses.next())
        .map(|address| address.ip())
    {
        None => Level::Warning
            .about("host name", "does not resolve")
            .remedy(REMEDY),
        Some(address) if address.is_loopback() => Level::Warning
            .about(
                "host name",
                format!("resolves to the loopback address {address}"),
            )
            .remedy(REMEDY),
        Some(address) => Level::Ok.about("host name", format!("{name} is {address}")),
    }
}

fn ports(settings: &Settings, address: IpAddr) -> Option<Finding> {
    let range = settings.ports.clone()?;
    let text = format!("{}-{}", range.start(), range.end());
    Some(match super::tcp::bind(address, Some(range)).is_some() {
        true => Level::Ok.about("ports", format!("{text} has a free port")),
        false => Level::Failure
            .about("ports", format!("every port of {text} is taken"))
            .remedy("widen ROLLCALL_PORTS or SrunPortRange"),
    })
}

fn directory(settings: &Settings) -> Finding {
    let directory = settings.tmpdir.clone().unwrap_or_else(std::env::temp_dir);
    match tempfile::tempfile_in(&directory).and_then(|mut file| file.write_all(b"x")) {
        Ok(()) => Level::Ok.about("tmpdir", format!("{} is writable", directory.display())),
        Err(error) => Level::Failure
            .about(
                "tmpdir",
                format!("cannot write in {}: {}", directory.display(), error.kind()),
            )
            .remedy("free some space there, or set ROLLCALL_TMPDIR to a local directory"),
    }
}

fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _)| soft)
}

fn locked_memory() -> Finding {
    let has_adapter = std::fs::read_dir("/sys/class/infiniband")
        .is_ok_and(|mut adapters| adapters.next().is_some());
    match soft_limit(Resource::RLIMIT_MEMLOCK) {
        RLIM_INFINITY => Level::Ok.about("memlock", "unlimited"),
        bytes if has_adapter => Level::Warning
            .about("memlock", format!("{} kB, but RDMA needs it unlimited", bytes >> 10))
            .remedy("set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity for slurmd"),
        bytes => Level::Ok.about("memlock", format!("{} kB, and no RDMA adapter needs more", bytes >> 10)),
    }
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
