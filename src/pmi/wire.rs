//! The text of PMI-1 and PMI-2.
//!
//! PMI-1 is `cmd=put key=a value=b` and a newline; its spawn is `mcmd=spawn`, a field on each line,
//! and `endcmd`. PMI-2 is a length in six characters, then `cmd=kvs-put;key=a;value=b;`.

use bytes::Bytes;

use crate::error::{Result, invalid};
use crate::limits;

/// The most that PMI-2's length can say. A spawn with many arguments may come near it.
const LONGEST: usize = 999_999;
const LENGTH: usize = 6;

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
pub struct Message {
    /// How it is written.
    pub dialect: Dialect,
    /// The first is the command.
    pub fields: Vec<(String, Bytes)>,
}

impl Message {
    /// A command with no fields yet.
    pub fn new(dialect: Dialect, command: &str) -> Self {
        Self {
            dialect,
            fields: Vec::new(),
        }
        .with("cmd", command)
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

    /// The same, if it must be there.
    pub fn require(&self, key: &str) -> Result<Bytes> {
        self.get(key)
            .cloned()
            .ok_or_else(|| invalid(format!("{} lacks its {key}", self.command())))
    }

    /// The same, as a number.
    pub fn number(&self, key: &str) -> Option<i64> {
        str::from_utf8(self.get(key)?).ok()?.trim().parse().ok()
    }

    /// Its bytes on the wire.
    pub fn encode(&self) -> Bytes {
        let mut text = Vec::new();
        for (key, value) in &self.fields {
            text.extend(key.bytes().chain([b'=']));
            for byte in value {
                match (self.dialect, byte) {
                    (Dialect::Two, b';') => text.extend(b";;"),
                    (Dialect::One, b'\n') => text.push(b' '),
                    _ => text.push(*byte),
                }
            }
            text.push(if self.dialect == Dialect::One {
                b' '
            } else {
                b';'
            });
        }
        match self.dialect {
            Dialect::One => [&text[..text.len().saturating_sub(1)], b"\n"]
                .concat()
                .into(),
            Dialect::Two => [format!("{:<LENGTH$}", text.len()).as_bytes(), &text]
                .concat()
                .into(),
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
    pub fn next(&mut self, bytes: &mut &[u8]) -> Result<Option<Message>> {
        while let Some(first) = self.partial.first().or(bytes.first()).copied() {
            if first == b' ' || first.is_ascii_digit() {
                return self.next_with_length(bytes);
            }
            let line = bytes.iter().position(|byte| *byte == b'\n');
            let (taken, rest) = bytes.split_at(line.map_or(bytes.len(), |end| end + 1));
            limits::check(
                "bytes in a PMI request",
                self.partial.len() + taken.len(),
                LONGEST,
            )?;
            self.partial.extend_from_slice(taken);
            *bytes = rest;
            if line.is_none() {
                break;
            } else if first == b'\n' {
                self.partial.clear();
            } else if !self.partial.starts_with(b"mcmd=") || self.partial.ends_with(b"\nendcmd\n") {
                return Ok(Some(lines(&std::mem::take(&mut self.partial).into())));
            }
        }
        Ok(None)
    }

    fn next_with_length(&mut self, bytes: &mut &[u8]) -> Result<Option<Message>> {
        if !crate::util::chunks::fill(&mut self.partial, LENGTH, bytes) {
            return Ok(None);
        }
        let length = str::from_utf8(&self.partial[..LENGTH])
            .ok()
            .and_then(|length| length.trim().parse::<usize>().ok());
        if !crate::util::chunks::fill(
            &mut self.partial,
            LENGTH + length.ok_or_else(|| invalid("it does not speak PMI"))?,
            bytes,
        ) {
            return Ok(None);
        }
        let (mut fields, mut current) = (Vec::new(), Vec::new());
        let mut text = self.partial.drain(..).skip(LENGTH).peekable();
        while let Some(byte) = text.next() {
            match byte {
                b';' if text.next_if_eq(&b';').is_none() => {
                    fields.push(field(std::mem::take(&mut current).into()))
                }
                _ => current.push(byte),
            }
        }
        Ok(Some(Message {
            dialect: Dialect::Two,
            fields,
        }))
    }
}

fn lines(text: &Bytes) -> Message {
    let mut rest = text.slice(..text.len() - 1);
    let is_spawn = rest.starts_with(b"mcmd=");
    let mut fields = Vec::new();
    while !rest.is_empty() {
        // These come last, and may hold spaces.
        let is_last = ["value=", "port=", "message="]
            .iter()
            .any(|key| rest.starts_with(key.as_bytes()));
        let separator = if is_spawn || is_last { b'\n' } else { b' ' };
        let end = rest
            .iter()
            .position(|byte| *byte == separator)
            .unwrap_or(rest.len());
        fields.extend((end > 0).then(|| field(rest.slice(..end))));
        rest = rest.slice((end + 1).min(rest.len())..);
    }
    Message {
        dialect: Dialect::One,
        fields,
    }
}

fn field(text: Bytes) -> (String, Bytes) {
    let equals = text
        .iter()
        .position(|byte| *byte == b'=')
        .unwrap_or(text.len());
    (
        String::from_utf8_lossy(&text[..equals]).into_owned(),
        text.slice((equals + 1).min(text.len())..),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_dialects_are_read_however_the_stream_is_cut() {
        let one = Message::new(Dialect::One, "put")
            .with("key", "a")
            .with("value", "b c=d");
        let two = Message::new(Dialect::Two, "kvs-put")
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
