//! The variables through which a rank finds its node, whichever library it was built with.

use sha2::{Digest, Sha256};

use super::session::NodeInfo;
use super::{info_env, launch_name};
use crate::job::Rank;
use crate::settings::Settings;
use crate::util::text::ranges;

/// The PMIx version that we claim. Clients only use it to leave out what an old server lacks.
const SERVER_VERSION: &str = "5.0.8";

/// Open MPI's switch for fault tolerance, which implies `on_failure=continue`.
pub const FAULT_TOLERANCE_VARIABLE: &str = "OMPI_MCA_mpi_ft_enable";

/// How Open MPI 4's mpirun says that it has bound a rank, and to which CPUs.
const BOUND_AT_LAUNCH: &str = "OMPI_MCA_orte_bound_at_launch";
const APPLIED_BINDING: &str = "OMPI_MCA_orte_base_applied_binding";

/// Whether an inherited variable must be dropped before a rank's own are set: it describes an outer
/// launcher's job, or holds our secret. The user's `PMIX_MCA_*` settings stay, but for those that
/// choose what only the server can.
pub fn is_stale_variable(name: &[u8]) -> bool {
    const KEPT: [&str; 5] = [
        "PMIX_MCA_",
        "PMIX_INSTALL_PREFIX",
        "PMIX_PREFIX",
        "PMIX_DEBUG",
        "PMI_DEBUG",
    ];
    const PREFIXES: [&str; 5] = [
        "PMIX_",
        "PMI_",
        "OMPI_COMM_WORLD_",
        "MPI_LOCAL",
        "OMPI_MCA_orte_ess_",
    ];
    const NAMES: &[&str] = &[
        "ROLLCALL_CONTACT",
        "ROLLCALL_RANK",
        "PMIX_MCA_gds",
        "PMIX_MCA_psec",
        "OMPI_MCA_pmix",
        "OMPI_MCA_ess",
        "OMPI_MCA_orte_hnp_uri",
        "OMPI_MCA_orte_local_daemon_uri",
        "OMPI_MCA_orte_launch",
        BOUND_AT_LAUNCH,
        APPLIED_BINDING,
    ];
    let has = |prefix: &&str| name.starts_with(prefix.as_bytes());
    NAMES
        .iter()
        .chain(&info_env::VARIABLES)
        .any(|stale| name == stale.as_bytes())
        || (PREFIXES.iter().any(has) && !KEPT.iter().any(has))
}

/// Names and values.
pub type Variables = Vec<(&'static str, String)>;

/// How a rank's PMI-1 or PMI-2 library reaches its node.
#[derive(Clone, Copy, Debug)]
pub enum PmiAccess {
    /// It inherits this descriptor, and reads its rank and the job's size from variables.
    Descriptor(i32),
    /// It connects to this loopback port, and is told its rank and the job's size there.
    Port(u16),
}

/// What to set for the rank at `index` among this node's, given the PMIx port and its way to PMI.
pub fn variables(
    here: &NodeInfo,
    rank: Rank,
    (index, local_size): (usize, usize),
    port: u16,
    pmi: PmiAccess,
) -> Variables {
    let namespace = &here.namespace;
    let uri = format!("rollcall.{};tcp4://127.0.0.1:{port}", here.node.0);
    let (size, local_size) = (namespace.layout.size().to_string(), local_size.to_string());
    let mut variables = vec![
        ("PMIX_NAMESPACE", namespace.name.clone()),
        ("PMIX_RANK", rank.to_string()),
        ("PMIX_SERVER_URI41", uri.clone()),
        ("PMIX_SERVER_URI3", uri.clone()),
        // libpmix 2 is not served, but only if it calls can we tell the user so.
        ("PMIX_SERVER_URI2", uri),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        (
            "PMIX_BFROP_BUFFER_TYPE",
            "PMIX_BFROP_BUFFER_NON_DESC".into(),
        ),
        ("PMIX_HOSTNAME", here.host_name()),
        ("PMIX_VERSION", SERVER_VERSION.into()),
        ("PMI_JOBID", namespace.name.clone()),
        (
            "PMI_SPAWNED",
            u8::from(namespace.parent.is_some()).to_string(),
        ),
        // Wrapper scripts read these. Given OMPI_UNIVERSE_SIZE too, a nested mpirun would refuse to start.
        ("OMPI_COMM_WORLD_RANK", rank.to_string()),
        ("OMPI_COMM_WORLD_LOCAL_RANK", index.to_string()),
        ("OMPI_COMM_WORLD_NODE_RANK", index.to_string()),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size.clone()),
        ("MPI_LOCALRANKID", index.to_string()),
        ("MPI_LOCALNRANKS", local_size),
    ];
    match pmi {
        PmiAccess::Descriptor(descriptor) => {
            variables.push(("PMI_FD", descriptor.to_string()));
            variables.push(("PMI_RANK", rank.to_string()));
            variables.push(("PMI_SIZE", size.clone()));
            variables.push(("OMPI_COMM_WORLD_SIZE", size));
        }
        // Programs that use no MPI, such as Hugging Face Accelerate, take either size to mean one
        // distributed job. The port is the rank's own, so a container may get `PMI_ID` wrong.
        PmiAccess::Port(port) => {
            variables.push(("PMI_PORT", format!("127.0.0.1:{port}")));
            variables.push(("PMI_ID", rank.to_string()));
        }
    }
    if let Some(directory) = &here.machine.directory {
        variables.push(("PMIX_SERVER_TMPDIR", directory.clone()));
    }
    variables.extend(info_env::variables(here, rank));
    variables
}

/// What to set for a rank that the launcher binds to these CPUs. Open MPI 4 reports its binding
/// from these variables, and Open MPI 5 from job data.
pub fn binding_variables(cpus: &[u32]) -> Variables {
    vec![
        (BOUND_AT_LAUNCH, "1".into()),
        (APPLIED_BINDING, ranges(cpus.iter().copied())),
    ]
}

/// What to set unless the user has.
pub fn default_variables(here: &NodeInfo, settings: &Settings) -> Variables {
    let namespace = &here.namespace;
    let digest = Sha256::digest(launch_name(&namespace.name));
    let key = format!(
        "{}-{}",
        hex::encode(&digest[..8]),
        hex::encode(&digest[8..16])
    );
    let mut variables = vec![
        // MPICH 5 aborts when it finds both PMI and PMIx.
        ("MPIR_CVAR_PMI_VERSION", "1".into()),
        // Open MPI 4 otherwise runs as singletons under any launcher but Slurm and its own.
        ("OMPI_MCA_schizo", "^orte".into()),
        // Open MPI's PSM2 and OFI transports need a key that the whole job shares.
        ("OMPI_MCA_orte_precondition_transports", key),
        // Into a pipe or a file, C's stdio holds output back, and a crash loses it. 1 is by lines.
        ("OMPI_MCA_ess_base_stream_buffering", "1".into()),
        ("OMPI_MCA_ompi_stream_buffering", "1".into()),
        // libpmix 3 and 6 refuse replies above 16 and 32 MiB. In MiB.
        ("PMIX_MCA_ptl_base_max_msg_size", "2047".into()),
        // The topology that we hand out is the whole machine's, so hwloc has to apply the cpuset.
        ("HWLOC_THISSYSTEM_ALLOWED_RESOURCES", "1".into()),
        // hwloc's own parser reads it faster than libxml2, which as a plugin also takes 4 ms to load.
        ("HWLOC_LIBXML_IMPORT", "0".into()),
        ("HWLOC_PLUGINS_BLACKLIST", "hwloc_xml_libxml".into()),
    ];
    if namespace.layout.size() as usize > settings.layout_ranks {
        // Reordering ranks is optional in MPI, and needs every rank's node id in advance.
        variables.push(("OMPI_MCA_topo", "^treematch".into()));
    }
    variables
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::client::testing::{first_node_of, job};
    use crate::job::CommandLine;

    /// The variables of the last rank of `-n 1 first : -n 2 /bin/second x "y z"`.
    fn last_rank(pmi: PmiAccess) -> BTreeMap<&'static str, String> {
        let mut namespace = job(&[0, 0, 0]);
        namespace.layout = namespace.layout.with_programs(&[1, 2]).unwrap();
        let mut here = first_node_of(namespace);
        let command_line = CommandLine {
            words: vec!["/bin/second".into(), "x".into(), "y z".into()],
            directory: "/home".into(),
        };
        here.command_lines.insert(1, command_line);
        variables(&here, Rank(2), (2, 3), 1000, pmi)
            .into_iter()
            .collect()
    }

    #[test]
    fn a_rank_on_a_port_gets_nothing_that_looks_like_one_distributed_job() {
        let on_port = last_rank(PmiAccess::Port(2000));
        let on_descriptor = last_rank(PmiAccess::Descriptor(3));
        for name in ["PMI_FD", "PMI_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"] {
            assert!(
                !on_port.contains_key(name) && on_descriptor.contains_key(name),
                "{name}"
            );
        }
        assert_eq!(on_port["PMI_PORT"], "127.0.0.1:2000");
        assert_eq!(on_port["PMI_ID"], "2");
    }

    #[test]
    fn open_mpi_4_is_told_its_command_line_and_the_programs() {
        let variables = last_rank(PmiAccess::Descriptor(3));
        let values = info_env::VARIABLES.map(|name| variables[name].as_str());
        assert_eq!(values, ["second", "x y z", "/home", "2", "1 2", "0 1"]);
    }

    #[test]
    fn nothing_that_describes_a_rank_reaches_a_job_that_it_launches() {
        for pmi in [PmiAccess::Descriptor(3), PmiAccess::Port(2000)] {
            for (name, _) in last_rank(pmi).into_iter().chain(binding_variables(&[0])) {
                assert!(is_stale_variable(name.as_bytes()), "{name}");
            }
        }
    }
}
