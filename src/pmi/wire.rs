//! The text of PMI-1 and PMI-2.
//!
//! PMI-1 is `cmd=put key=a value=b` and a newline; its spawn is `mcmd=spawn`, a field on each line,
//! and `endcmd`. PMI-2 is a length in six characters, then `cmd=kvs-put;key=a;value=b;`.

use bytes::Bytes;

use super::names::field;
use crate::error::{Result, invalid};
use crate::limits;
use crate::util::chunks::fill;

/// The most that PMI-2's length can say. A spawn with many arguments may come near it.
const LONGEST: usize = 999_999;
const LENGTH_DIGITS: usize = 6;
/// What a field costs in memory beyond its text.
const FIELD_OVERHEAD: usize = 64;
/// A PMI-1 spawn is the one message of several lines.
const SPAWN_START: &[u8] = b"mcmd=";
const SPAWN_END: &[u8] = b"\nendcmd\n";
/// PMI-1's fields that come last in their line, and so may hold spaces.
const LAST_FIELDS: [&str; 3] = [field::VALUE, field::PORT, field::PMI1_ABORT_MESSAGE];

/// Which of the two a message is written in. Its reply is written in the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// PMI-1.
    One,
    /// PMI-2.
    Two,
}

/// A command and its fields, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PmiMessage {
    /// How it is written.
    pub dialect: Dialect,
    /// The first is the command.
    pub fields: Vec<(String, Bytes)>,
}

impl PmiMessage {
    /// A command with no fields yet.
    pub fn new(dialect: Dialect, command: &str) -> Self {
        Self {
            dialect,
            fields: Vec::new(),
        }
        .with(field::COMMAND, command)
    }

    /// Adds a field.
    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.fields
            .push((key.into(), Bytes::copy_from_slice(value.as_ref())));
        self
    }

    /// The command.
    pub fn command(&self) -> &str {
        self.fields
            .first()
            .and_then(|(_, command)| str::from_utf8(command).ok())
            .unwrap_or_default()
    }

    /// The first field with this key.
    pub fn get(&self, key: &str) -> Option<&Bytes> {
        self.fields
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value)
    }

    /// The first field with this key, or an error if there is none.
    pub fn require(&self, key: &str) -> Result<Bytes> {
        self.get(key)
            .cloned()
            .ok_or_else(|| invalid(format!("{} lacks its {key}", self.command())))
    }

    /// The first field with this key, as text.
    pub fn text(&self, key: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.get(key)?).into_owned())
    }

    /// The first field with this key, as a number.
    pub fn number(&self, key: &str) -> Option<i64> {
        str::from_utf8(self.get(key)?).ok()?.trim().parse().ok()
    }

    /// The memory that it holds, roughly.
    pub fn held_bytes(&self) -> usize {
        let sizes = self
            .fields
            .iter()
            .map(|(key, value)| key.len() + value.len() + FIELD_OVERHEAD);
        sizes.sum()
    }

    /// Its bytes on the wire.
    pub fn encode(&self) -> Bytes {
        let mut text = Vec::new();
        for (key, value) in &self.fields {
            text.extend(key.as_bytes());
            text.push(b'=');
            for byte in value {
                match (self.dialect, byte) {
                    (Dialect::One, b'\n') => text.push(b' '),
                    (Dialect::Two, b';') => text.extend(b";;"),
                    _ => text.push(*byte),
                }
            }
            match self.dialect {
                Dialect::One => text.push(b' '),
                Dialect::Two => text.push(b';'),
            }
        }
        match self.dialect {
            Dialect::One => {
                text.pop();
                text.push(b'\n');
                text.into()
            }
            Dialect::Two => {
                let length = format!("{:<LENGTH_DIGITS$}", text.len());
                [length.as_bytes(), &text].concat().into()
            }
        }
    }
}

/// Cuts a stream into messages.
#[derive(Debug, Default)]
pub struct Decoder {
    partial: Vec<u8>,
}

impl Decoder {
    /// Takes the next whole message off the front of `bytes`.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Result<Option<PmiMessage>> {
        while let Some(first) = self.partial.first().or(bytes.first()).copied() {
            if first == b' ' || first.is_ascii_digit() {
                return self.next_pmi2(bytes);
            }
            if !self.take_line(bytes)? {
                break;
            }
            if first == b'\n' {
                self.partial.clear();
            } else if !self.partial.starts_with(SPAWN_START) || self.partial.ends_with(SPAWN_END) {
                return Ok(Some(parse_pmi1(std::mem::take(&mut self.partial).into())));
            }
        }
        Ok(None)
    }

    /// The bytes of the message that is not yet whole.
    pub fn held_bytes(&self) -> usize {
        self.partial.len()
    }

    /// Takes `bytes` up to the end of a line. Returns whether they reach that far.
    fn take_line(&mut self, bytes: &mut &[u8]) -> Result<bool> {
        let newline = bytes.iter().position(|byte| *byte == b'\n');
        let (taken, rest) = bytes.split_at(newline.map_or(bytes.len(), |index| index + 1));
        let length = self.partial.len() + taken.len();
        limits::check("bytes in a PMI request", length, LONGEST)?;
        self.partial.extend_from_slice(taken);
        *bytes = rest;
        Ok(newline.is_some())
    }

    fn next_pmi2(&mut self, bytes: &mut &[u8]) -> Result<Option<PmiMessage>> {
        if !fill(&mut self.partial, LENGTH_DIGITS, bytes) {
            return Ok(None);
        }
        let digits = String::from_utf8_lossy(&self.partial[..LENGTH_DIGITS]);
        let Ok(length) = digits.trim().parse::<usize>() else {
            return Err(invalid("it does not speak PMI"));
        };
        if !fill(&mut self.partial, LENGTH_DIGITS + length, bytes) {
            return Ok(None);
        }
        let message = parse_pmi2(&self.partial[LENGTH_DIGITS..]);
        self.partial.clear();
        Ok(Some(message))
    }
}

fn parse_pmi1(mut text: Bytes) -> PmiMessage {
    let is_spawn = text.starts_with(SPAWN_START);
    let mut fields = Vec::new();
    while !text.is_empty() {
        let is_last = LAST_FIELDS.iter().any(|key| {
            let after_key = text.strip_prefix(key.as_bytes());
            after_key.is_some_and(|rest| rest.starts_with(b"="))
        });
        let may_hold_spaces = is_spawn || is_last;
        let is_end = |byte: &u8| *byte == b'\n' || (*byte == b' ' && !may_hold_spaces);
        let field = take_until(&mut text, is_end);
        if !field.is_empty() {
            fields.push(parse_field(field));
        }
    }
    PmiMessage {
        dialect: Dialect::One,
        fields,
    }
}

/// A semicolon ends a field, and two of them stand for one within it.
fn parse_pmi2(text: &[u8]) -> PmiMessage {
    let mut fields = Vec::new();
    let mut field = Vec::new();
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte == b';' && bytes.next_if_eq(&b';').is_none() {
            fields.push(parse_field(std::mem::take(&mut field).into()));
        } else {
            field.push(byte);
        }
    }
    PmiMessage {
        dialect: Dialect::Two,
        fields,
    }
}

fn parse_field(mut text: Bytes) -> (String, Bytes) {
    let key = take_until(&mut text, |byte| *byte == b'=');
    (String::from_utf8_lossy(&key).into_owned(), text)
}

/// Takes all before the first separator off the front of `text`, and drops the separator.
fn take_until(text: &mut Bytes, is_separator: impl Fn(&u8) -> bool) -> Bytes {
    match text.iter().position(is_separator) {
        Some(index) => text.split_to(index + 1).slice(..index),
        None => std::mem::take(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_dialects_are_read_however_the_stream_is_cut() {
        let one = PmiMessage::new(Dialect::One, "put")
            .with("key", "a")
            .with("value", "b c=d");
        let two = PmiMessage::new(Dialect::Two, "kvs-put")
            .with("key", "a")
            .with("value", "x;y=z");
        let wire = [
            &one.encode()[..],
            &two.encode(),
            b"mcmd=spawn\narg1=a b\nendcmd\n",
        ]
        .concat();
        for size in 1..wire.len() {
            let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
            for mut chunk in wire.chunks(size) {
                messages.extend(std::iter::from_fn(|| decoder.next(&mut chunk).unwrap()));
            }
            assert_eq!(messages[..2], [one.clone(), two.clone()]);
            assert_eq!(
                (
                    messages[2].command(),
                    messages[2].get("arg1").unwrap().as_ref()
                ),
                ("spawn", b"a b".as_slice())
            );
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(
            Decoder::default()
                .next(&mut vec![b'c'; LONGEST + 1].as_slice())
                .is_err()
        );
    }
}
