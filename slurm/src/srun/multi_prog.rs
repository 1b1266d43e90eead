//! Which ranks run which program under `srun --multi-prog`. Slurm does not tell its plugins.

use std::ffi::{OsString, c_int};
use std::path::Path;

unsafe extern "C" {
    /// Where `getopt` stopped. srun has used it, so this is the index of the first word after the options.
    static optind: c_int;
}

/// The number of ranks of each program, if srun was given a file of programs.
pub fn sizes(ranks: u32) -> Option<Vec<u32>> {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    // SAFETY: srun has finished with its options before it launches anything.
    let (options, command) =
        arguments.split_at_checked(usize::try_from(unsafe { optind }).ok()?)?;
    // Long options may be cut short.
    let is_flag = |word: &str| word.starts_with("--mu") && "--multi-prog".starts_with(word);
    let asked = options.iter().filter_map(|word| word.to_str()).any(is_flag);
    let path = Path::new(
        command
            .first()
            .filter(|_| asked || std::env::var_os("SLURM_SRUN_MULTI").is_some())?,
    );
    parse(
        &String::from_utf8_lossy(&path.is_file().then(|| std::fs::read(path).ok())??),
        ranks,
    )
}

/// A program is a run of consecutive ranks from one line. srun has already checked the file.
fn parse(text: &str, ranks: u32) -> Option<Vec<u32>> {
    let mut line_of = vec![None; ranks as usize];
    let mut continued = false;
    for (number, line) in text.lines().enumerate() {
        let is_continuation = std::mem::replace(&mut continued, line.ends_with('\\'));
        let first_word = line
            .split_whitespace()
            .next()
            .filter(|word| !is_continuation && !word.starts_with('#'));
        for range in first_word
            .into_iter()
            .flat_map(|word| word.split(','))
            .filter(|range| !range.is_empty())
        {
            let (first, last): (usize, usize) =
                match range.split_once('-').unwrap_or((range, range)) {
                    ("*", _) => (0, usize::MAX),
                    (first, last) => (first.parse().ok()?, last.parse().ok()?),
                };
            for line in line_of.iter_mut().take(last.saturating_add(1)).skip(first) {
                line.get_or_insert(number);
            }
        }
    }
    line_of
        .chunk_by(|a, b| a == b)
        .map(|run| run[0].map(|_| run.len() as u32))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn each_run_of_ranks_is_a_program() {
        assert_eq!(
            parse("# two\r\n0-1 a\r\n\r\n\t2,3,4\tb \\\n0 more\n", 5),
            Some(vec![2, 3])
        );
        assert_eq!(parse("1 manager\n* worker %t\n", 4), Some(vec![1, 1, 2]));
        assert_eq!(parse("0 a\n", 2), None);
        assert_eq!(parse("\x7fELF", 1), None);
    }
}
