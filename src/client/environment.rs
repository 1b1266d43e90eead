//! The variables through which a rank finds its node, whichever library it was built with.

use sha2::{Digest, Sha256};

use super::session::NodeInfo;
use crate::job::Rank;
use crate::settings::Settings;

/// The PMIx version that we claim. Clients only use it to leave out what an old server lacks.
const SERVER_VERSION: &str = "5.0.8";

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
    const NAMES: [&str; 10] = [
        "ROLLCALL_CONTACT",
        "ROLLCALL_RANK",
        "PMIX_MCA_gds",
        "PMIX_MCA_psec",
        "OMPI_MCA_pmix",
        "OMPI_MCA_ess",
        "OMPI_MCA_orte_hnp_uri",
        "OMPI_MCA_orte_local_daemon_uri",
        "OMPI_MCA_orte_launch",
        "OMPI_APP_CTX_NUM_PROCS",
    ];
    let has = |prefix: &&str| name.starts_with(prefix.as_bytes());
    NAMES.iter().any(|stale| name == stale.as_bytes())
        || (PREFIXES.iter().any(has) && !KEPT.iter().any(has))
}

/// Names and values.
type Variables = Vec<(&'static str, String)>;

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
        ("PMIX_SERVER_URI3", uri),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        (
            "PMIX_BFROP_BUFFER_TYPE",
            "PMIX_BFROP_BUFFER_NON_DESC".into(),
        ),
        ("PMIX_HOSTNAME", here.host_name()),
        ("PMIX_VERSION", SERVER_VERSION.into()),
        ("PMI_RANK", rank.to_string()),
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
            variables.push(("PMI_SIZE", size.clone()));
            variables.push(("OMPI_COMM_WORLD_SIZE", size));
        }
        // Programs that use no MPI, such as Hugging Face Accelerate, take either size to mean one distributed job.
        PmiAccess::Port(port) => {
            variables.push(("PMI_PORT", format!("127.0.0.1:{port}")));
            variables.push(("PMI_ID", rank.to_string()));
        }
    }
    variables.extend(
        here.machine
            .directory
            .clone()
            .map(|directory| ("PMIX_SERVER_TMPDIR", directory)),
    );
    variables
}

/// What to set unless the user has.
pub fn default_variables(here: &NodeInfo, settings: &Settings) -> Variables {
    let namespace = &here.namespace;
    // A spawned namespace is named after the first, an @ and its number.
    let digest = Sha256::digest(namespace.name.split('@').next().unwrap_or_default());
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
