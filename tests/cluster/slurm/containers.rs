//! What enroot 4.1 and pyxis 0.24 do to a task, reproduced with bubblewrap and a shell.

use std::fs;

use crate::launch::{AS_NOBODY, command, run, shared, srun};
use crate::support::{Cluster, Stack};

cases! {
    [in_enroots_read_only_root] for
    enroot_openmpi = Stack::OPENMPI,
    #[cfg(feature = "conda-clients")] enroot_openmpi5 = Stack::OPENMPI5,
    #[cfg(feature = "conda-clients")] enroot_mpich5 = Stack::MPICH5,
}

cases! {
    [with_the_variables_of_the_first_task] for
    openmpi = Stack::OPENMPI,
    mpich = Stack::MPICH,
    #[cfg(feature = "conda-clients")] mpich5 = Stack::MPICH5,
}

/// enroot's hook `50-slurm-pmi.sh` acts for a plugin whose name starts with `pmix`. It mounts the two
/// directories of Slurm's own plugin, and fails without the one in the spool.
const ENROOT: &str = r#"
    case $SLURM_MPI_TYPE in pmix*) ;; *) exit 90 ;; esac
    spool=$(dirname "$SLURM_CONF")/spool/$SLURMD_NODENAME/pmix.$SLURM_JOB_ID.$SLURM_STEP_ID
    files=/run/scratch/spmix_appdir_${SLURM_JOB_UID}_$SLURM_JOB_ID.$SLURM_STEP_ID
    exec bwrap --unshare-user --ro-bind / / --dev-bind /dev /dev --tmpfs /tmp --tmpfs /run \
        --bind "$spool" "$spool" --bind-try "$files" "$files" --remount-ro /run "$@"
"#;

/// pyxis starts one container on a node, from whichever task comes first: here the one whose local id
/// is 1. Every task then gets that task's `SLURM_*`, `PMIX_*` and `PMI_*` variables, but for five.
const PYXIS: &str = r#"
    first=environment.$SLURM_JOB_ID.$SLURMD_NODENAME
    if [ "$SLURM_LOCALID" = 1 ]; then
        export -p | grep -E '^export (SLURM|PMIX|PMI)_' |
            grep -vE '^export (SLURM_PROCID|SLURM_LOCALID|SLURM_TASK_PID|PMIX_RANK|PMI_FD)=' >"$first.new"
        mv "$first.new" "$first"
    fi
    until [ -e "$first" ]; do sleep 0.05; done
    . "./$first"
    exec "$@"
"#;

fn in_enroots_read_only_root(stack: Stack) {
    let cluster = Cluster::slurm(2, &["--slurm-conf", "TmpFS=/run/scratch"]);
    for node in ["n1", "n2"] {
        cluster.on(node, "mkdir -m 1777 /run/scratch");
    }
    fs::write(cluster.file("enroot"), ENROOT).unwrap();
    let program = command(stack, "mpi_hello 4");
    cluster
        .run(&format!("{AS_NOBODY} {} sh enroot {program}", srun(2, 2)))
        .passes()
        .says_nothing();
}

fn with_the_variables_of_the_first_task(stack: Stack) {
    let script = format!("pyxis.{}", stack.0);
    fs::write(shared().file(&script), PYXIS).unwrap();
    let program = command(stack, "mpi_hello 6");
    run(&format!(
        "env -u UCX_TLS {} sh {script} {program}",
        srun(2, 3)
    ))
    .passes()
    .says_nothing();
}
