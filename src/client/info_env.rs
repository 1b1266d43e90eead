//! What Open MPI shows in `MPI_INFO_ENV`. Version 4 reads it from variables, and 5 from job data.

use std::ffi::OsString;
use std::path::Path;

use super::environment::Variables;
use super::session::NodeInfo;
use crate::job::Rank;
use crate::job::layout::Layout;

/// A longer text is left out. No MPI info value can hold it, every rank would pay for it, and the
/// kernel refuses to start a program with a variable of 128 KiB.
const LONGEST: usize = 4096;

const COMMAND: &str = "OMPI_COMMAND";
const ARGUMENTS: &str = "OMPI_ARGV";
const DIRECTORY: &str = "OMPI_MCA_initial_wdir";
const PROGRAM_COUNT: &str = "OMPI_NUM_APP_CTX";
const PROGRAM_SIZES: &str = "OMPI_APP_CTX_NUM_PROCS";
const FIRST_RANKS: &str = "OMPI_FIRST_RANKS";

/// Every name that [`variables`] may set.
pub const VARIABLES: [&str; 6] = [
    COMMAND,
    ARGUMENTS,
    DIRECTORY,
    PROGRAM_COUNT,
    PROGRAM_SIZES,
    FIRST_RANKS,
];

/// A rank's variables, as Open MPI 4's mpirun would set them.
pub fn variables(here: &NodeInfo, rank: Rank) -> Variables {
    let layout = &here.namespace.layout;
    let mut variables = vec![(PROGRAM_COUNT, layout.programs().count().to_string())];
    if let Some(programs) = ProgramLists::of(layout) {
        variables.push((PROGRAM_SIZES, programs.sizes));
        variables.push((FIRST_RANKS, programs.first_ranks));
    }
    let (program, _) = layout.program_of(rank.0);
    let Some(command_line) = here.command_lines.get(&program) else {
        return variables;
    };
    if let Some((executable, arguments)) = command_line.words.split_first() {
        if let Some(name) = Path::new(executable).file_name() {
            variables.push((COMMAND, name.to_string_lossy().into_owned()));
        }
        if let Some(arguments) = joined(arguments) {
            variables.push((ARGUMENTS, arguments));
        }
    }
    if !command_line.directory.is_empty() {
        variables.push((
            DIRECTORY,
            command_line.directory.to_string_lossy().into_owned(),
        ));
    }
    variables
}

/// Words of a command line with spaces between them, unless there are none or they are too long.
pub fn joined(words: &[OsString]) -> Option<String> {
    join(words.iter().map(|word| word.to_string_lossy()))
}

/// A number for each program of a layout, with spaces between them.
pub struct ProgramLists {
    /// Each program's number of ranks.
    pub sizes: String,
    /// Each program's first rank.
    pub first_ranks: String,
}

impl ProgramLists {
    /// `None` if the layout has too many programs.
    pub fn of(layout: &Layout) -> Option<Self> {
        Some(Self {
            sizes: join(layout.programs().map(|ranks| ranks.len().to_string()))?,
            first_ranks: join(layout.programs().map(|ranks| ranks.start.to_string()))?,
        })
    }
}

fn join(words: impl Iterator<Item = impl AsRef<str>>) -> Option<String> {
    let mut text = String::new();
    for word in words {
        if text.len() + word.as_ref().len() > LONGEST {
            return None;
        }
        text.push_str(word.as_ref());
        text.push(' ');
    }
    // There is no last space to remove if there were no words.
    text.pop()?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_too_long_for_a_variable_is_left_out() {
        assert_eq!(joined(&["a".into(), "b c".into()]), Some("a b c".into()));
        assert_eq!(joined(&[]), None);
        assert_eq!(joined(&vec!["argument".into(); 20_000]), None);
    }
}
