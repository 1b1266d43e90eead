//! Reads a command line as Open MPI's and Hydra's users type it, by respelling it for clap.
//!
//! Any flag takes one dash or two. Flags end at the program, and a program's arguments end at a lone colon.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail, ensure};
use clap::{Arg, Args, Command, CommandFactory, FromArgMatches};
use rollcall::support::switch;

use super::options::{JobOptions, ProgramOptions};

/// The job's flags, which may stand before any program, and each program with its own.
pub fn parse(words: &[OsString]) -> Result<(JobOptions, Vec<ProgramOptions>)> {
    let mut flags = Flags {
        job: flags_of::<JobOptions>(),
        program: flags_of::<ProgramOptions>(),
    };
    let mut job_words = Vec::new();
    let mut programs = Vec::new();
    let mut rest = words;
    loop {
        let mut program_words = Vec::new();
        while let Some(word) = take_flag(&mut rest) {
            let (name, _) = split_flag(word);
            if let Some(flag) = find(&flags.job, &name) {
                job_words.extend(flags.respell(flag, word, &mut rest)?);
            } else if let Some(flag) = find(&flags.program, &name) {
                program_words.extend(flags.respell(flag, word, &mut rest)?);
            } else if name == "h" {
                return Err(ask_clap("-h"));
            } else if name == "help" {
                return Err(ask_clap("--help"));
            } else if name == "V" || name == "version" {
                return Err(ask_clap("--version"));
            } else {
                bail!("unknown flag {word:?}; see rollcall run --help");
            }
        }
        if rest.first().is_some_and(|word| word == "--") {
            rest = &rest[1..];
        }
        let end = rest.iter().position(|word| word == ":");
        let command = &rest[..end.unwrap_or(rest.len())];
        ensure!(
            !command.is_empty(),
            "no program was given; see rollcall run --help"
        );
        program_words.push("--".into());
        program_words.extend_from_slice(command);
        programs.push(read(&mut flags.program, program_words)?);
        match end {
            Some(colon) => rest = &rest[colon + 1..],
            None => return Ok((read(&mut flags.job, job_words)?, programs)),
        }
    }
}

/// clap's descriptions of both kinds of flag.
struct Flags {
    job: Command,
    program: Command,
}

impl Flags {
    /// Spells a flag and its values as clap wants them. It takes the values from the `rest` of the words.
    fn respell(&self, flag: &Arg, typed: &OsStr, rest: &mut &[OsString]) -> Result<Vec<OsString>> {
        let long = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
        let required = required_values(flag);
        let (_, attached) = split_flag(typed);
        if attached.is_none() && required == 0 && !self.starts_with_switch_value(flag, rest) {
            return Ok(vec![long]);
        }
        let mut next = || match rest.split_off_first() {
            Some(word) => Ok(word.as_os_str()),
            None => bail!("{typed:?} needs a value"),
        };
        let first = match attached {
            Some(value) => value,
            None => next()?,
        };
        if required < 2 {
            return Ok(vec![[&long, first].join(OsStr::new("="))]);
        }
        // Hydra takes both `-genv NAME VALUE` and `-genv NAME=VALUE`.
        let (name, value) = match split_assignment(first) {
            (name, Some(value)) => (name, value),
            (name, None) => (name, next()?),
        };
        Ok(vec![long, name.into(), value.into()])
    }

    /// Whether the first of these words is a yes or no for `flag`. With no program after it, `true` is the program.
    fn starts_with_switch_value(&self, flag: &Arg, words: &[OsString]) -> bool {
        let Some((word, mut rest)) = words.split_first() else {
            return false;
        };
        let is_yes_or_no = word.to_str().is_some_and(|word| switch(word).is_ok());
        if !flag.get_action().takes_values() || !is_yes_or_no {
            return false;
        }
        while let Some(word) = take_flag(&mut rest) {
            let (name, _) = split_flag(word);
            // Skip each later flag and the values that it requires, to see whether a program follows. A word
            // after a later switch is left: it is the program, or a yes or no with the program behind it.
            if let Some(flag) = find(&self.job, &name).or(find(&self.program, &name))
                && required_values(flag) > 0
                && self.respell(flag, word, &mut rest).is_err()
            {
                return false;
            }
        }
        rest.first().is_some_and(|word| word != ":")
    }
}

fn take_flag<'a>(words: &mut &'a [OsString]) -> Option<&'a OsStr> {
    let (word, rest) = words.split_first()?;
    if !word.as_bytes().starts_with(b"-") || word == "--" {
        return None;
    }
    *words = rest;
    Some(word)
}

fn required_values(flag: &Arg) -> usize {
    match flag.get_num_args() {
        Some(range) => range.min_values(),
        None => flag.get_action().takes_values().into(),
    }
}

fn flags_of<T: Args>() -> Command {
    T::augment_args(
        Command::new("rollcall run")
            .no_binary_name(true)
            .args_override_self(true),
    )
}

fn read<T: FromArgMatches>(flags: &mut Command, words: Vec<OsString>) -> Result<T> {
    Ok(T::from_arg_matches(
        &flags.try_get_matches_from_mut(words)?,
    )?)
}

/// clap hands over the help and the version as errors.
fn ask_clap(flag: &str) -> anyhow::Error {
    crate::Command::command()
        .try_get_matches_from(["rollcall", "run", flag])
        .expect_err("clap answers it")
        .into()
}

/// Splits `NAME=VALUE`.
pub fn split_assignment(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word
        .as_bytes()
        .splitn(2, |byte| *byte == b'=')
        .map(OsStr::from_bytes);
    (halves.next().unwrap_or_default(), halves.next())
}

/// The name in `--np`, `-np=4` or `-n4`, and the value that came with it.
fn split_flag(word: &OsStr) -> (String, Option<&OsStr>) {
    let (name, value) = match word.as_bytes() {
        [b'-', _, b'0'..=b'9', ..] => (
            OsStr::from_bytes(&word.as_bytes()[..2]),
            Some(OsStr::from_bytes(&word.as_bytes()[2..])),
        ),
        _ => split_assignment(word),
    };
    (name.to_string_lossy().trim_start_matches('-').into(), value)
}

fn find<'a>(flags: &'a Command, name: &str) -> Option<&'a Arg> {
    flags.get_arguments().find(|flag| {
        let mut long = flag
            .get_long()
            .into_iter()
            .chain(flag.get_all_aliases().unwrap_or_default());
        let mut short = flag
            .get_short()
            .into_iter()
            .chain(flag.get_all_short_aliases().unwrap_or_default());
        long.any(|long| long == name) || short.any(|short| name.parse() == Ok(short))
    })
}
