//! The ways to start a job.

use std::sync::LazyLock;

use crate::support::{Cluster, Outcome, Stack};

pub const SRUN: &str = "srun --mpi=pmix_rollcall";
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
pub const ALLOW_UCX: [&str; 2] = ["--mpi-conf", "RollcallAllowUCX=yes"];
pub const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

/// Four nodes at a site that allows UCX.
pub fn new_cluster() -> Cluster {
    Cluster::slurm(4, &ALLOW_UCX)
}

/// The cluster for tests that leave it as it is.
pub fn shared() -> &'static Cluster {
    static SHARED: LazyLock<Cluster> = LazyLock::new(new_cluster);
    &SHARED
}

#[track_caller]
pub fn run(line: &str) -> Outcome {
    shared().run(line)
}

/// A step on the first nodes, with ranks in blocks.
pub fn srun(nodes: u32, per_node: u32) -> String {
    format!("{SRUN} -N{nodes} -w 'n[1-{nodes}]' --ntasks-per-node={per_node}")
}

/// Starts ranks with `rollcall run`, on nodes that are simulated on the head.
pub fn simulated(nodes: u32, per_node: u32) -> String {
    format!(
        "rollcall run -n {} --simulate-nodes {nodes} --oversubscribe",
        nodes * per_node
    )
}

/// `rollcall run` on the cluster's hosts, such as `n1:2,n2:2`.
pub fn across(cluster: &Cluster, hosts: &str) -> String {
    format!(
        "rollcall run --launch-agent '{}' -H {hosts}",
        cluster.launch_agent()
    )
}

pub fn launchers(nodes: u32, per_node: u32) -> [String; 2] {
    [srun(nodes, per_node), simulated(nodes, per_node)]
}

/// A program's path, followed by the rest of the line.
pub fn command(stack: Stack, line: &str) -> String {
    let (name, arguments) = line.split_once(' ').unwrap_or((line, ""));
    format!("{} {arguments}", stack.program(name))
}

/// The smallest job that exchanges data.
pub fn wireup() -> String {
    command(Stack::PMIX, "pmix_wireup collect 256 5")
}

/// A test program passes under both launchers, and neither has anything to say.
#[track_caller]
pub fn passes(nodes: u32, per_node: u32, stack: Stack, line: &str) {
    let command = command(stack, line);
    for launcher in launchers(nodes, per_node) {
        run(&format!("{launcher} {command}"))
            .passes()
            .says_nothing();
    }
}

/// Goes before a command, so that one rank runs a line of shell first.
pub fn first_in_rank(rank: u32, line: &str) -> String {
    format!(r#"sh -c 'if [ "$PMIX_RANK" = {rank} ]; then {line}; fi; exec "$@"' sh"#)
}
