//! What srun sends to the nodes of a step. It travels in variables, which no rank inherits.
//!
//! Root reads it and the user can forge all of it, so it decides nothing that the user could not do
//! anyway.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};
use crate::job::CommandLine;
use crate::job::world::Namespace;

/// The names of the ticket's variables are this and a number, from 0.
pub const VARIABLE_PREFIX: &str = "ROLLCALL_SLURM_TICKET_";
/// Slurm and Linux allow 128 KiB in a variable, and an irregular layout can take more.
const BYTES_PER_VARIABLE: usize = 48 << 10;
/// The first byte. It changes whenever the fields do.
const FORMAT: u8 = 1;
/// MPI shows 1 KiB of a program's arguments at most.
const BYTES_PER_COMMAND_LINE: usize = 4 << 10;
const BYTES_OF_COMMAND_LINES: usize = 64 << 10;

/// All that a node needs to start its tasks, whether or not it can reach srun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    /// Holds the job's secret. `None` if srun could not start the hub, and has said why.
    pub contact: Option<String>,
    /// The ranks of all components of the step.
    pub namespace: Namespace,
    /// This component's lowest node in the layout, since an earlier component may use the same host.
    pub first_node: u32,
    /// The job that the user knows: the first of a heterogeneous job.
    pub job: u32,
    /// The settings in srun's own environment, which `--export` may have withheld from the step.
    pub variables: BTreeMap<String, String>,
    /// `SrunPortRange`, which Slurm 23.02 to 24.05.0 does not pass to slurmstepd.
    pub srun_ports: Option<RangeInclusive<u16>>,
    /// Those of the layout's first programs, from [`limit_command_lines`].
    pub command_lines: Vec<CommandLine>,
}

impl Ticket {
    /// Its bytes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_extend(self, vec![FORMAT])
            .map_err(|error| invalid(format!("cannot describe the step to its nodes: {error}")))
    }

    /// Reads and checks its bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Some((&FORMAT, fields)) = bytes.split_first() else {
            return Err(damaged());
        };
        let mut ticket: Self = postcard::from_bytes(fields).map_err(|_| damaged())?;
        ticket.namespace.check()?;
        ticket.command_lines = limit_command_lines(ticket.command_lines);
        Ok(ticket)
    }

    /// The variables that carry it.
    pub fn to_variables(&self) -> Result<Vec<(String, String)>> {
        let bytes = self.encode()?;
        let pieces = bytes.chunks(BYTES_PER_VARIABLE).enumerate();
        Ok(pieces
            .map(|(number, piece)| (variable_name(number), hex::encode(piece)))
            .collect())
    }

    /// Reads it from the variables that `lookup` finds.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut bytes = Vec::new();
        for number in 0.. {
            let Some(piece) = lookup(&variable_name(number)) else {
                break;
            };
            bytes.extend(hex::decode(&piece).map_err(|_| damaged())?);
            if piece.len() < 2 * BYTES_PER_VARIABLE {
                break;
            }
        }
        Self::decode(&bytes)
    }

    /// The index in the layout of the node with this name. Slurm's own node ids count differently in a
    /// heterogeneous step.
    pub fn index_of(&self, name: &str) -> Result<u32> {
        let mut positions = self.namespace.layout.hosts().positions(name);
        positions
            .find(|index| *index >= self.first_node)
            .ok_or_else(|| invalid("this node is not among those that srun listed"))
    }
}

fn variable_name(number: usize) -> String {
    format!("{VARIABLE_PREFIX}{number}")
}

/// The decoder's own message might quote the secret.
fn damaged() -> crate::Error {
    invalid("srun's ticket is missing or damaged; is the same rollcall installed everywhere?")
}

/// Drops the last arguments of long command lines, and the last programs of a long list. They only
/// fill `MPI_INFO_ENV`, and every node is sent them.
pub fn limit_command_lines(lines: impl IntoIterator<Item = CommandLine>) -> Vec<CommandLine> {
    let mut kept = Vec::new();
    let mut total = 0;
    for CommandLine { words, directory } in lines {
        let mut size = directory.len() + 1;
        let mut fitting = Vec::new();
        for word in words {
            if size + word.len() >= BYTES_PER_COMMAND_LINE {
                break;
            }
            size += word.len() + 1;
            fitting.push(word);
        }
        total += size;
        if total > BYTES_OF_COMMAND_LINES {
            break;
        }
        kept.push(CommandLine {
            words: fitting,
            directory,
        });
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{HostList, Launch, Layout};

    fn ticket(hosts: &str, placement: &[u32]) -> Ticket {
        let launch = Launch {
            name: "job".into(),
            layout: Layout::new(HostList::parse(hosts).unwrap(), placement).unwrap(),
            universe: 0,
        };
        Ticket {
            contact: Some("contact".into()),
            namespace: launch.into_namespace(),
            first_node: 0,
            job: 7,
            variables: [("ROLLCALL_TIMEOUT".into(), "5".into())].into(),
            srun_ports: Some(60001..=60100),
            command_lines: Vec::new(),
        }
    }

    #[test]
    fn an_irregular_layout_spans_several_variables() {
        let mut random = fastrand::Rng::with_seed(1);
        let placement: Vec<_> = (0..40_000).map(|_| random.u32(0..500)).collect();
        let ticket = ticket("n[1-500]", &placement);
        let mut variables = BTreeMap::from_iter(ticket.to_variables().unwrap());
        assert!(variables.len() > 2);
        assert!(variables.values().all(|value| value.len() < 127 << 10));
        let read = Ticket::from_variables(|name| variables.get(name).cloned());
        assert_eq!(read.unwrap(), ticket);
        variables.remove(&variable_name(1));
        assert!(Ticket::from_variables(|name| variables.get(name).cloned()).is_err());
    }

    #[test]
    fn components_that_share_a_host_have_a_node_each() {
        let mut ticket = ticket("n[1-2],n2", &[0, 1, 2]);
        assert_eq!(ticket.index_of("n2").unwrap(), 1);
        ticket.first_node = 2;
        assert_eq!(ticket.index_of("n2").unwrap(), 2);
        assert!(ticket.index_of("n1").is_err());
    }

    #[test]
    fn command_lines_are_bounded() {
        let line = CommandLine {
            words: vec![
                "program".into(),
                "x".repeat(3000).into(),
                "y".repeat(3000).into(),
            ],
            directory: "/".into(),
        };
        let kept = limit_command_lines(vec![line.clone(); 100]);
        assert_eq!(kept.len(), 21);
        assert_eq!(kept[0].words, line.words[..2]);
    }
}
