//! What srun tells the nodes of a step. It travels in one variable, which no rank inherits.
//!
//! The user can forge all of it, so it decides nothing that the user could not do anyway.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};

use rollcall::error::invalid;
use rollcall::{HostList, Result};
use serde::{Deserialize, Serialize};

use crate::host::Environment;

const VARIABLE: &CStr = c"ROLLCALL_SLURM_TICKET";

/// A node's way into the job.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    /// Holds the job's secret. `None` if srun could not start the hub, and has said why.
    pub contact: Option<String>,
    /// The hosts of all components, in Slurm's short form.
    pub hosts: String,
    /// This component's lowest node, since an earlier one may use the same host.
    pub first_node: u32,
    /// The settings in srun's own environment, which `--export` may have withheld from the step.
    pub variables: BTreeMap<String, String>,
}

impl Ticket {
    /// Adds it to a step's environment.
    pub fn put(&self, environment: &mut Environment) -> Result<()> {
        let text = serde_json::to_vec(self)
            .ok()
            .and_then(|text| CString::new(text).ok());
        environment.set(VARIABLE, &text.unwrap_or_default())
    }

    /// Takes it out again.
    pub fn take(environment: &mut Environment) -> Result<Self> {
        let text = environment.get(VARIABLE.to_bytes());
        environment.remove(|name| name == VARIABLE.to_bytes());
        // The parser's own message might quote the secret.
        let ticket = text.and_then(|text| serde_json::from_str(&text).ok());
        ticket.ok_or_else(|| {
            invalid(
                "srun's ticket is missing or damaged; is the same rollcall installed everywhere?",
            )
        })
    }

    /// The index of the node with this name. Slurm's own node ids count differently in a heterogeneous step.
    pub fn index_of(&self, name: &str) -> Result<u32> {
        let hosts = HostList::parse(&self.hosts)?;
        let index = (self.first_node..hosts.len())
            .find(|index| hosts.get(*index).is_some_and(|host| host == name));
        index.ok_or_else(|| invalid("this node is not among those that srun listed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn components_that_share_a_host_have_a_node_each() {
        let ticket = |first_node| Ticket {
            contact: None,
            hosts: "n[1-2],n2".into(),
            first_node,
            variables: [].into(),
        };
        assert_eq!(
            [0, 2].map(|first_node| ticket(first_node).index_of("n2").unwrap()),
            [1, 2]
        );
        assert!(ticket(2).index_of("n1").is_err());
    }
}
