//! The client libraries, and the programs of `tests/programs/` built against them.

use std::process::Command;

use super::stage::{prepare, stage};

/// Keeps the MPI libraries' own data paths simple, for few cores and no fabric.
pub const MPI_ENVIRONMENT: [(&str, &str); 7] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "^ofi,openib,uct"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
    ("UCX_TLS", "tcp,self"),
];

/// A client library, by its name in `tests/programs/Makefile`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stack(pub &'static str);

/// Debian's.
impl Stack {
    pub const OPENMPI: Self = Self("openmpi");
    pub const MPICH: Self = Self("mpich");
    pub const PMIX: Self = Self("pmix");
    /// Slurm's libpmi2, and PMI-1 with no library.
    pub const PMI: Self = Self("pmi");
}

/// conda-forge's, for tests behind the feature `conda-clients`.
impl Stack {
    pub const OPENMPI5: Self = Self("openmpi5");
    pub const OPENMPI4_PMIX3: Self = Self("openmpi4-pmix3");
    pub const MPICH5: Self = Self("mpich5");
    pub const PMIX5: Self = Self("pmix5");
    pub const PMIX6: Self = Self("pmix6");
}

impl Stack {
    /// Builds a program, if it is not up to date, and returns its absolute path.
    pub fn program(self, name: &str) -> String {
        let folder = stage().join("programs").display().to_string();
        let program = format!("{folder}/{}/{name}", self.0);
        let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
        prepare(Command::new("make").env_remove("MAKEFLAGS").args([
            "-C",
            sources,
            &format!("OUT={folder}"),
            &program,
        ]));
        program
    }
}
