//! The file of `srun --multi-prog`, which says which ranks run which program. Slurm does not pass
//! that to its plugins.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// Consecutive ranks that run the command of one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankGroup {
    /// How many.
    pub ranks: u32,
    /// The index of their command in [`MultiProg::commands`].
    pub command: usize,
}

/// What a file says of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MultiProg {
    /// The executable and arguments of each line. `%t` and `%o` differ by rank, and are left as they are.
    pub commands: Vec<Vec<OsString>>,
    /// In rank order.
    pub groups: Vec<RankGroup>,
}

/// Reads the file for a step of `size` ranks. `None` unless it gives each rank a program.
pub fn parse(file: &[u8], size: u32) -> Option<MultiProg> {
    let mut command_of = vec![None; size as usize];
    let mut commands = Vec::new();
    let mut rest = file;
    while !rest.is_empty() {
        let mut words = take_line(&mut rest).into_iter();
        let Some(ranks) = words.next() else {
            continue;
        };
        for range in ranks.to_str()?.split(',').filter(|range| !range.is_empty()) {
            let (first, last) = parse_range(range)?;
            // The first line that names a rank wins.
            for command in command_of
                .iter_mut()
                .take(last.saturating_add(1))
                .skip(first)
            {
                command.get_or_insert(commands.len());
            }
        }
        commands.push(words.collect());
    }
    let mut groups = Vec::new();
    for run in command_of.chunk_by(|a, b| a == b) {
        groups.push(RankGroup {
            ranks: run.len() as u32,
            command: run[0]?,
        });
    }
    Some(MultiProg { commands, groups })
}

fn parse_range(text: &str) -> Option<(usize, usize)> {
    if text == "*" {
        return Some((0, usize::MAX));
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some((first.parse().ok()?, last.parse().ok()?))
}

/// Takes one line off `rest`, and splits it into words. Slurm knows single quotes, and a backslash
/// that escapes a character or continues the line. A comment has no words.
fn take_line(rest: &mut &[u8]) -> Vec<OsString> {
    let mut words = Vec::new();
    let mut word: Option<Vec<u8>> = None;
    let mut quoted = false;
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'\n' => break,
            b'#' if words.is_empty() && word.is_none() => {
                let length = rest.iter().take_while(|byte| **byte != b'\n').count();
                *rest = &rest[length..];
            }
            b'\\' if rest.starts_with(b"\n") => *rest = &rest[1..],
            b'\'' => quoted = !quoted,
            _ if quoted => word.get_or_insert_default().push(byte),
            b'\\' => word.get_or_insert_default().extend(rest.split_off_first()),
            _ if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    words.extend(word);
    words.into_iter().map(OsString::from_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(file: &str, size: u32) -> Option<Vec<u32>> {
        let groups = parse(file.as_bytes(), size)?.groups;
        Some(groups.iter().map(|group| group.ranks).collect())
    }

    #[test]
    fn each_run_of_ranks_is_a_program() {
        let file = "# it's two\r\n0-1 a\r\n\r\n\t2,3,4\tb \\\n0 more\n";
        assert_eq!(sizes(file, 5), Some(vec![2, 3]));
        assert_eq!(sizes("1 manager\n* worker %t\n", 4), Some(vec![1, 1, 2]));
        assert_eq!(sizes("0 a\n", 2), None);
        assert_eq!(sizes("\x7fELF", 1), None);
    }

    #[test]
    fn words_are_split_as_slurm_splits_them() {
        let file = parse(b"1 b\n0 a 'two words' x\\ y \\\n #z", 2).unwrap();
        let command = &file.commands[file.groups[0].command];
        assert_eq!(command, &["a", "two words", "x y", "#z"]);
    }
}
