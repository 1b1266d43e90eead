//! srun's own command line, which Slurm does not pass to its plugins.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// srun's short options that need a value.
const SHORT_WITH_VALUE: &[u8] = b"ABCDFGJLMNSTWbcdeimnopqrtwx";
/// Those whose value is optional, and so must be in the same word.
const SHORT_WITH_OPTIONAL_VALUE: &[u8] = b"IKk";
/// Its long options that never take the next word as their value, in 22.05 to 26.05.
const LONG_SWITCHES: &str = "async bcast compress consolidate-segments contiguous debugger-test \
    disable-status exact exclusive external-launcher hold immediate interactive kill-on-bad-exit label \
    multi-prog nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe parsable \
    preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports send-libs spread-job \
    spread-segments stepmgr test-only unbuffered use-min-nodes verbose wait-for-children whole x11";

/// What srun was asked to run in a step, or in one component of a heterogeneous step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SrunCommand {
    /// The executable and its arguments. Under `--multi-prog` the file comes first.
    pub words: Vec<OsString>,
    /// The tasks' working directory.
    pub directory: PathBuf,
    /// The value of `--export`.
    pub export: Option<OsString>,
    /// Whether `--multi-prog` was given.
    pub multi_prog: bool,
}

/// Reads srun's arguments, and the variables that stand for options. Returns a command for each of the
/// pieces that `:` separates.
///
/// `last_options` is the number of words that srun took for options in the last piece. In the others
/// we find the end of the options ourselves, and can be misled by a switch of a SPANK plugin.
pub fn parse(
    arguments: &[OsString],
    last_options: usize,
    directory: &Path,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Vec<SrunCommand> {
    let chdir = variable("SLURM_WORKING_DIR").or(variable("SLURM_REMOTE_CWD"));
    let defaults = SrunCommand {
        words: Vec::new(),
        directory: chdir.map_or(directory.into(), |chdir| directory.join(chdir)),
        export: variable("SRUN_EXPORT_ENV").or(variable("SLURM_EXPORT_ENV")),
        multi_prog: variable("SLURM_SRUN_MULTI").is_some(),
    };
    let mut commands: Vec<SrunCommand> = Vec::new();
    for piece in arguments.rsplit(|word| word == ":") {
        let options = match commands.last() {
            None => last_options.min(piece.len()),
            Some(_) => count_options(piece),
        };
        let mut command = defaults.clone();
        command.apply_options(&piece[..options], directory);
        command.words = piece[options..].to_vec();
        // A component that names no program runs that of a later one.
        if command.words.is_empty()
            && let Some(later) = commands.last()
        {
            command.words = later.words.clone();
        }
        commands.push(command);
    }
    commands.reverse();
    commands
}

impl SrunCommand {
    fn apply_options(&mut self, options: &[OsString], directory: &Path) {
        for (index, word) in options.iter().enumerate() {
            let Some(option) = OptionWord::parse(word) else {
                continue;
            };
            let next = options.get(index + 1).map(OsString::as_os_str);
            let value = option.value.or(next).unwrap_or_default();
            if option.name == b"D" || option.abbreviates("chdir", "ch") {
                self.directory = directory.join(value);
            } else if option.abbreviates("export", "exp") {
                self.export = Some(value.into());
            } else if option.abbreviates("multi-prog", "mu") {
                self.multi_prog = true;
            }
        }
    }
}

/// The number of words before the program.
fn count_options(words: &[OsString]) -> usize {
    let mut count = 0;
    while let Some(word) = words.get(count) {
        if word == "--" {
            return count + 1;
        }
        let Some(option) = OptionWord::parse(word) else {
            break;
        };
        count += if option.takes_next_word { 2 } else { 1 };
    }
    count.min(words.len())
}

/// A word that starts with `-`.
struct OptionWord<'a> {
    /// Without dashes. Of several short options, the one that may have a value.
    name: &'a [u8],
    /// The value in the same word.
    value: Option<&'a OsStr>,
    takes_next_word: bool,
}

impl<'a> OptionWord<'a> {
    fn parse(word: &'a OsStr) -> Option<Self> {
        let word = word.as_bytes().strip_prefix(b"-")?;
        Some(match word.strip_prefix(b"-") {
            Some(long) => Self::long(long),
            None => Self::short(word),
        })
    }

    fn long(word: &'a [u8]) -> Self {
        let mut halves = word.splitn(2, |byte| *byte == b'=');
        let name = halves.next().unwrap_or_default();
        let value = halves.next().map(OsStr::from_bytes);
        // `--wait` is an option of its own, and not short for `--wait-for-children`.
        let mut switches = LONG_SWITCHES.split_whitespace();
        let is_switch =
            name != b"wait" && switches.any(|switch| switch.as_bytes().starts_with(name));
        Self {
            name,
            value,
            takes_next_word: value.is_none() && !is_switch,
        }
    }

    fn short(letters: &'a [u8]) -> Self {
        for (at, letter) in letters.iter().enumerate() {
            let needs_value = SHORT_WITH_VALUE.contains(letter);
            if needs_value || SHORT_WITH_OPTIONAL_VALUE.contains(letter) {
                let rest = &letters[at + 1..];
                return Self {
                    name: &letters[at..=at],
                    value: (!rest.is_empty()).then(|| OsStr::from_bytes(rest)),
                    takes_next_word: needs_value && rest.is_empty(),
                };
            }
        }
        Self {
            name: b"",
            value: None,
            takes_next_word: false,
        }
    }

    /// A long option may be cut short, down to the `shortest` that no other begins with.
    fn abbreviates(&self, full: &str, shortest: &str) -> bool {
        self.name.starts_with(shortest.as_bytes()) && full.as_bytes().starts_with(self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str, last_options: usize, variables: &[(&str, &str)]) -> Vec<SrunCommand> {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        parse(&arguments, last_options, "/home".as_ref(), |name| {
            let found = variables.iter().find(|(key, _)| *key == name);
            found.map(|(_, value)| value.into())
        })
    }

    #[test]
    fn options_are_read_in_every_spelling() {
        for chdir in [
            "-D run",
            "-Drun",
            "-lD run",
            "--chdir=run",
            "--chd /home/run",
        ] {
            let options = chdir.split(' ').count() + 2;
            let line = format!("{chdir} --export NONE ./a --export=ALL -D x");
            let command = parsed(&line, options, &[("SLURM_EXPORT_ENV", "A")]).remove(0);
            assert_eq!(command.directory, Path::new("/home/run"), "{chdir}");
            assert_eq!(command.export.unwrap(), "NONE");
            assert_eq!(command.words, ["./a", "--export=ALL", "-D", "x"]);
        }
    }

    #[test]
    fn variables_stand_for_options() {
        let variables = [
            ("SLURM_EXPORT_ENV", "NONE"),
            ("SRUN_EXPORT_ENV", "A=1"),
            ("SLURM_REMOTE_CWD", "/run"),
        ];
        let command = parsed("--mu file", 1, &variables).remove(0);
        assert_eq!(command.directory, Path::new("/run"));
        assert_eq!(command.export.unwrap(), "A=1");
        assert!(command.multi_prog);
    }

    #[test]
    fn each_component_has_its_command() {
        let line = "-n 2 -K --exact --mem 1G -w n1 a -x : -n1 : --spank-switch b y";
        let commands = parsed(line, 1, &[]);
        let words: Vec<_> = commands.iter().map(|command| &command.words[..]).collect();
        assert_eq!(words, [["a", "-x"], ["b", "y"], ["b", "y"]]);
    }
}
