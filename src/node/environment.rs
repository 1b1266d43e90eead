//! The variables through which a rank finds its node, whichever library it was built with.

use sha2::{Digest, Sha256};

use super::Node;
use crate::job::Rank;
use crate::pmix::SERVER_VERSION;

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
    const PREFIXES: [&str; 6] = [
        "PMIX_",
        "PMI_",
        "OMPI_COMM_WORLD_",
        "MPI_LOCAL",
        "OMPI_MCA_orte_ess_",
        "OMPI_MCA_ess",
    ];
    const NAMES: [&str; 9] = [
        "ROLLCALL_CONTACT",
        "ROLLCALL_RANK",
        "PMIX_MCA_gds",
        "PMIX_MCA_psec",
        "OMPI_MCA_pmix",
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

impl Node {
    /// What to set for the rank at `index` among this node's, given the PMIx port and its PMI descriptor.
    pub fn variables(&self, rank: Rank, index: usize, port: u16, descriptor: i32) -> Variables {
        let namespace = &self.here.namespace;
        let uri = format!("rollcall.{};tcp4://127.0.0.1:{port}", self.here.node.0);
        let (size, local_size) = (
            namespace.layout.size().to_string(),
            self.ranks.count().to_string(),
        );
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
            ("PMIX_HOSTNAME", self.name()),
            ("PMIX_VERSION", SERVER_VERSION.into()),
            ("PMI_FD", descriptor.to_string()),
            ("PMI_RANK", rank.to_string()),
            ("PMI_SIZE", size.clone()),
            ("PMI_JOBID", namespace.name.clone()),
            (
                "PMI_SPAWNED",
                u8::from(namespace.parent.is_some()).to_string(),
            ),
            // Wrapper scripts read these. Given OMPI_UNIVERSE_SIZE too, a nested mpirun would refuse to start.
            ("OMPI_COMM_WORLD_RANK", rank.to_string()),
            ("OMPI_COMM_WORLD_SIZE", size),
            ("OMPI_COMM_WORLD_LOCAL_RANK", index.to_string()),
            ("OMPI_COMM_WORLD_NODE_RANK", index.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size.clone()),
            ("MPI_LOCALRANKID", index.to_string()),
            ("MPI_LOCALNRANKS", local_size),
        ];
        variables.extend(
            self.here
                .machine
                .directory
                .clone()
                .map(|directory| ("PMIX_SERVER_TMPDIR", directory)),
        );
        variables
    }

    /// What to set unless the user has.
    pub fn default_variables(&self) -> Variables {
        let namespace = &self.here.namespace;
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
            // libpmix 3 and 6 refuse replies above 16 and 32 MiB. In MiB.
            ("PMIX_MCA_ptl_base_max_msg_size", "2047".into()),
            // The topology that we hand out is the whole machine's, so hwloc has to apply the cpuset.
            ("HWLOC_THISSYSTEM_ALLOWED_RESOURCES", "1".into()),
            // hwloc's own parser reads it faster than libxml2, which as a plugin also takes 4 ms to load.
            ("HWLOC_LIBXML_IMPORT", "0".into()),
            ("HWLOC_PLUGINS_BLACKLIST", "hwloc_xml_libxml".into()),
        ];
        if namespace.layout.size() as usize > self.settings.layout_ranks {
            // Reordering ranks is optional in MPI, and needs every rank's node id in advance.
            variables.push(("OMPI_MCA_topo", "^treematch".into()));
        }
        variables
    }
}
