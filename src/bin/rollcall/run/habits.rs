//! Reads a command line as Open MPI's and Hydra's users type it, by respelling it for clap.
//!
//! Any flag takes one dash or two. Flags end at the program, and a program's arguments end at a lone colon.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Args, Command, CommandFactory, FromArgMatches};

use super::options::{JobOptions, ProgramOptions};

/// The job's flags, which may stand before any program, and each program with its own.
pub fn parse(words: &[OsString]) -> Result<(JobOptions, Vec<ProgramOptions>)> {
    let (mut job_flags, mut program_flags) =
        (flags_of::<JobOptions>(), flags_of::<ProgramOptions>());
    let (mut job_words, mut programs) = (Vec::new(), Vec::new());
    let mut words = words.iter().map(OsString::as_os_str).peekable();
    loop {
        let mut program_words = Vec::new();
        while let Some(word) = words
            .next_if(|word| word.as_bytes().starts_with(b"-"))
            .filter(|word| *word != "--")
        {
            let (name, value) = split_flag(word);
            match (find(&job_flags, &name), find(&program_flags, &name)) {
                (Some(flag), _) => job_words.extend(respell(flag, word, value, &mut words)?),
                (_, Some(flag)) => program_words.extend(respell(flag, word, value, &mut words)?),
                _ if ["h", "help"].contains(&&*name) => return Err(ask_clap("--help")),
                _ if ["V", "version"].contains(&&*name) => return Err(ask_clap("--version")),
                _ => bail!("unknown flag {word:?}; see rollcall run --help"),
            }
        }
        let command: Vec<_> = std::iter::from_fn(|| words.next_if(|word| *word != ":"))
            .map(OsString::from)
            .collect();
        ensure!(
            !command.is_empty(),
            "no program was given; see rollcall run --help"
        );
        programs.push(read(
            &mut program_flags,
            [program_words, vec!["--".into()], command].concat(),
        )?);
        if words.next().is_none() {
            return Ok((read(&mut job_flags, job_words)?, programs));
        }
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
    let mut parts = word
        .as_bytes()
        .splitn(2, |byte| *byte == b'=')
        .map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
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

fn respell<'a>(
    flag: &Arg,
    typed: &OsStr,
    attached: Option<&'a OsStr>,
    rest: &mut impl Iterator<Item = &'a OsStr>,
) -> Result<Vec<OsString>> {
    let long = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
    let wanted = flag
        .get_num_args()
        .map_or(flag.get_action().takes_values().into(), |range| {
            range.min_values()
        });
    let mut next = || {
        rest.next()
            .with_context(|| format!("{typed:?} needs a value"))
    };
    let first = match attached {
        Some(value) => value,
        None if wanted == 0 => return Ok(vec![long]),
        None => next()?,
    };
    Ok(match (wanted, split_assignment(first)) {
        // Hydra takes both `-genv NAME VALUE` and `-genv NAME=VALUE`.
        (2, (name, Some(value))) => vec![long, name.into(), value.into()],
        (2, (name, None)) => vec![long, name.into(), next()?.into()],
        _ => vec![[&long, first].join(OsStr::new("="))],
    })
}
