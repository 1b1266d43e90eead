//! Host lists in Slurm's notation, such as `n[01-16,20],login`.
//!
//! Order, repeats and zero padding are kept. A list of numbered hosts takes constant space, which
//! keeps what the hub sends each node small.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};
use crate::limits;
use crate::util::text::one_line;

const LONGEST_NAME: usize = 255;

/// An ordered list of host names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostList {
    groups: Vec<Group>,
}

/// Names that differ only in one ascending number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Group {
    prefix: String,
    /// The first number and the width that it is padded to.
    number: Option<(u32, u8)>,
    suffix: String,
    /// The list's length up to and including this group.
    end: u32,
}

impl Group {
    fn name(&self, offset: u32) -> String {
        let Self { prefix, suffix, .. } = self;
        let Some((first, width)) = self.number else {
            return prefix.clone();
        };
        let (number, width) = (u64::from(first) + u64::from(offset), usize::from(width));
        format!("{prefix}{number:0width$}{suffix}")
    }

    /// Where a name stands, if this group begins at `start`.
    fn positions(&self, name: &str, start: u32) -> Option<Range<u32>> {
        let Some((first, _)) = self.number else {
            return (self.prefix == name).then_some(start..self.end);
        };
        let digits = name.strip_prefix(&self.prefix)?;
        let number: u64 = digits.strip_suffix(&self.suffix)?.parse().ok()?;
        let offset = u32::try_from(number.checked_sub(first.into())?).ok()?;
        let position = start.checked_add(offset)?;
        let is_there = position < self.end && self.name(offset) == name;
        is_there.then(|| position..position + 1)
    }

    fn of(name: &str, end: u32) -> Self {
        // The number that varies is in the first label: n7.rack2.example.
        let label = name.split('.').next().unwrap_or_default();
        let stop = label.trim_end_matches(|c: char| !c.is_ascii_digit()).len();
        let start = label[..stop]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len();
        let (prefix, number, suffix) = match name[start..stop].parse() {
            Ok(first) => (
                &name[..start],
                Some((first, (stop - start) as u8)),
                &name[stop..],
            ),
            Err(_) => (name, None, ""),
        };
        Self {
            prefix: prefix.into(),
            number,
            suffix: suffix.into(),
            end,
        }
    }
}

/// The items of a list, without white space round them. What is in `[ranges]` separates nothing.
pub fn split_outside_brackets(
    text: &str,
    separates: fn(char) -> bool,
) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separator = move |character| {
        inside = (inside || character == '[') && character != ']';
        !inside && separates(character)
    };
    text.split(separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

impl HostList {
    /// Reads names separated by commas or white space, each with any number of `[ranges]`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut list = Self::default();
        let is_separator = |character: char| character == ',' || character.is_whitespace();
        for pattern in split_outside_brackets(text, is_separator) {
            if let Err(error) = list.expand("", pattern) {
                let message = format!("host list {:?}: {error}", one_line(pattern));
                return Err(error.kind.because(message));
            }
        }
        Ok(list)
    }

    fn expand(&mut self, done: &str, pattern: &str) -> Result<()> {
        limits::check("bytes in a host name", done.len(), LONGEST_NAME)?;
        let Some((prefix, rest)) = pattern.split_once('[') else {
            return self.push(&format!("{done}{pattern}"));
        };
        let (ranges, rest) = rest
            .split_once(']')
            .ok_or_else(|| invalid("a [ is not closed"))?;
        for range in ranges.split(',').map(str::trim) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len().min(LONGEST_NAME + 1);
            let numbers = match (first.parse::<u64>(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last => first..=last,
                _ => {
                    return Err(invalid(format!(
                        "{range:?} is not an ascending range of numbers"
                    )));
                }
            };
            let span = usize::try_from(numbers.end() - numbers.start()).unwrap_or(usize::MAX);
            limits::check("hosts", span, limits::NODES as usize)?;
            for number in numbers {
                self.expand(&format!("{done}{prefix}{number:0width$}"), rest)?;
            }
        }
        Ok(())
    }

    /// Appends one name.
    pub fn push(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        let length = self.len();
        limits::check("hosts", length as usize + 1, limits::NODES as usize)?;
        let start = self.start_of(self.groups.len().saturating_sub(1));
        match self.groups.last_mut() {
            Some(last) if last.name(length - start) == name => last.end += 1,
            _ => self.groups.push(Group::of(name, length + 1)),
        }
        Ok(())
    }

    fn start_of(&self, group: usize) -> u32 {
        group
            .checked_sub(1)
            .map_or(0, |previous| self.groups[previous].end)
    }

    /// The number of names.
    pub fn len(&self) -> u32 {
        self.groups.last().map_or(0, |group| group.end)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The name at `index`.
    pub fn get(&self, index: u32) -> Option<String> {
        let group = self.groups.partition_point(|group| group.end <= index);
        Some(self.groups.get(group)?.name(index - self.start_of(group)))
    }

    /// Every name, in order.
    pub fn iter(&self) -> impl Iterator<Item = String> + '_ {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// Where a name stands, in time that follows the list's encoded size.
    pub fn positions<'a>(&'a self, name: &'a str) -> impl Iterator<Item = u32> + 'a {
        self.groups.iter().enumerate().flat_map(|(index, group)| {
            let start = self.start_of(index);
            group.positions(name, start).unwrap_or_default()
        })
    }

    /// Checks a list that arrived from another process.
    pub(super) fn check(&self) -> Result<()> {
        limits::check("hosts", self.len() as usize, limits::NODES as usize)?;
        if !self.groups.is_sorted_by(|a, b| a.end < b.end) {
            return Err(invalid("the host list is out of order"));
        }
        for group in &self.groups {
            check_name(&group.name(0))?;
        }
        Ok(())
    }
}

fn check_name(name: &str) -> Result<()> {
    limits::check("bytes in a host name", name.len(), LONGEST_NAME)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:%@+".contains(c);
    // A leading dash would be read as an option by ssh and srun.
    if name.is_empty() || name.starts_with('-') || !name.chars().all(allowed) {
        return Err(invalid(format!("{name:?} is not a host name")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> String {
        HostList::parse(text)
            .unwrap()
            .iter()
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn order_padding_and_repeats_are_kept() {
        assert_eq!(
            names("n[08-11,3],a a,r[1-2]c[9-10].x"),
            "n08 n09 n10 n11 n3 a a r1c9.x r1c10.x r2c9.x r2c10.x"
        );
    }

    #[test]
    fn numbered_hosts_take_constant_space() {
        assert_eq!(HostList::parse("n[1-10000].rack7").unwrap().groups.len(), 1);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("n[1-", "not closed"),
            ("n[5-1]", "ascending"),
            ("n[1-99999999999]", "over the limit"),
            ("-oProxyCommand", "not a host name"),
            ("a;b", "not a host name"),
        ] {
            assert!(
                HostList::parse(text).unwrap_err().message.contains(cause),
                "{text}"
            );
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_names_come_back_unchanged(names in proptest::collection::vec("[ab]{1,2}[019]{0,11}(\\.r[01])?", 0..40)) {
            let list = HostList::parse(&names.join(",")).unwrap();
            list.check().unwrap();
            assert_eq!(list.iter().collect::<Vec<_>>(), names);
            for name in &names {
                assert!(list.positions(name).eq((0..list.len()).filter(|index| names[*index as usize] == *name)));
            }
        }
    }
}
