//! Which ranks of a step run which program. Slurm does not pass that to its plugins, so we read
//! srun's own command line.

use std::ffi::{OsString, c_int};
use std::path::Path;

use rollcall::CommandLine;
use rollcall::launch::slurm::command::{self, SrunCommand};
use rollcall::launch::slurm::multi_prog;
use rollcall::launch::slurm::ticket::limit_command_lines;

use crate::api::{Component, Slurm, SlurmProgram};

unsafe extern "C" {
    /// Where `getopt` stopped. srun has used it on each component's words in turn, so this is the index
    /// of the first word after the last component's options, counted from `srun` or the last `:`.
    static optind: c_int;
}

/// The programs of a step, in rank order.
pub struct Programs {
    /// The number of ranks of each.
    pub sizes: Vec<u32>,
    /// Of as many as are known, and fit in a ticket.
    pub command_lines: Vec<CommandLine>,
    /// What srun was asked for in the first component.
    pub first_command: SrunCommand,
}

impl Programs {
    /// Each component is a program, and so is each run of ranks in the file of `--multi-prog`.
    pub fn find(slurm: &Slurm, components: &[Component]) -> Self {
        let mut commands = Vec::new();
        if slurm.program == SlurmProgram::Srun {
            commands = own_commands();
        }
        let first_command = commands.first().cloned().unwrap_or_default();
        if let [component] = components
            && first_command.multi_prog
            && let Some(programs) = Self::from_file(&first_command, component.layout.size())
        {
            return programs;
        }
        // `--het-group=0,1` makes several components of one command.
        if commands.len() == 1 {
            commands = vec![first_command.clone(); components.len()];
        } else if commands.len() != components.len() {
            commands.clear();
        }
        let command_lines = commands.into_iter().map(|command| CommandLine {
            words: command.words,
            directory: command.directory.into(),
        });
        Self {
            sizes: components
                .iter()
                .map(|component| component.ranks.len() as u32)
                .collect(),
            command_lines: limit_command_lines(command_lines),
            first_command,
        }
    }

    fn from_file(command: &SrunCommand, size: u32) -> Option<Self> {
        let (path, common_arguments) = command.words.split_first()?;
        // srun has read it already, so a pipe would be empty or block.
        if !Path::new(path).is_file() {
            return None;
        }
        let file = multi_prog::parse(&std::fs::read(path).ok()?, size)?;
        let command_lines = file.groups.iter().map(|group| CommandLine {
            words: [&file.commands[group.command], common_arguments].concat(),
            directory: command.directory.clone().into(),
        });
        Some(Self {
            sizes: file.groups.iter().map(|group| group.ranks).collect(),
            command_lines: limit_command_lines(command_lines),
            first_command: command.clone(),
        })
    }
}

fn own_commands() -> Vec<SrunCommand> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    // SAFETY: srun has finished with its options before it launches anything.
    let last_options = usize::try_from(unsafe { optind } - 1).unwrap_or(0);
    let directory = std::env::current_dir().unwrap_or_default();
    command::parse(&arguments, last_options, &directory, |name| {
        std::env::var_os(name)
    })
}
