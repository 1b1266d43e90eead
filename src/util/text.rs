//! Text that comes from people, and text that goes to them.

/// The lines of a file as people save it, numbered from 1: without a byte order mark, comments,
/// surrounding white space or blank lines.
pub fn meaningful_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    lines
        .map(|(line, number)| (number, line.split('#').next().unwrap_or_default().trim()))
        .filter(|(_, line)| !line.is_empty())
}

/// Makes others' text safe to put in one line of a log or a terminal.
pub fn one_line(text: &str) -> String {
    const LONGEST: usize = 2000;
    let mut line = String::new();
    for character in text.trim().chars().take(LONGEST) {
        match character {
            '\n' | '\t' => line.push(' '),
            _ if character.is_control() => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    line
}

/// Ascending numbers as `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut ranges = Vec::new();
    let mut numbers = numbers.into_iter().peekable();
    while let Some(first) = numbers.next() {
        let mut last = first;
        while let Some(next) = numbers.next_if(|next| next.checked_sub(1) == Some(last)) {
            last = next;
        }
        if last == first {
            ranges.push(first.to_string());
        } else {
            ranges.push(format!("{first}-{last}"));
        }
    }
    ranges.join(",")
}

/// Items separated by commas.
pub fn commas<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_keep_their_numbers_however_the_file_was_saved() {
        let lines: Vec<_> = meaningful_lines("\u{feff}a=1\r\n\r\n\t# note\r\n b # c\r\n").collect();
        assert_eq!(lines, [(1, "a=1"), (4, "b")]);
    }

    #[test]
    fn control_characters_cannot_forge_a_line() {
        assert_eq!(one_line("a\nb\x1b[2J\r c\n"), "a b\\u{1b}[2J\\r c");
    }

    #[test]
    fn consecutive_numbers_become_ranges() {
        assert_eq!(ranges([0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
    }
}
