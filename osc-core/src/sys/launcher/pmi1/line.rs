//! PMI-1's wire format: a line of `key=value` fields, separated by spaces, with `cmd` first.
//!
//! Nothing here does I/O.

use std::fmt::Display;
use std::str::{self, FromStr};

/// A request or a reply, with one space between its fields and no newline.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) struct Line(String);

impl Line {
    pub(crate) fn new(command: &str) -> Self {
        Self(format!("cmd={command}"))
    }

    /// Adds a field. The format has no escapes, so neither part may hold white space.
    pub(crate) fn with(self, key: &str, value: impl Display) -> Self {
        Self(self.0 + &format!(" {key}={value}"))
    }

    pub(crate) fn command(&self) -> &str {
        self.0["cmd=".len()..].split(' ').next().unwrap_or_default()
    }

    /// The value of the first field called `key`, if there is one and it is a `T`.
    pub(crate) fn field<T: FromStr>(&self, key: &str) -> Option<T> {
        self.0.split(' ').find_map(|it| it.strip_prefix(key)?.strip_prefix('='))?.parse().ok()
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "a line is not UTF-8")?;
        let mut words = text.split_ascii_whitespace();
        let Some(line) = words.next().and_then(|word| word.strip_prefix("cmd=")).map(Self::new)
        else {
            return Err(format!("the line {text:?} does not start with cmd="));
        };
        // A word that is no field is the rest of a message that a launcher did not escape.
        let fields = words.filter_map(|word| word.split_once('='));
        Ok(fields.fold(line, |line, (key, value)| line.with(key, value)))
    }
}

/// Panics unless each line of `stream` is refused, or survives printing.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(stream: &[u8]) {
    for line in stream.split(|&byte| byte == b'\n').flat_map(Line::parse) {
        assert_eq!(Line::parse(line.to_string().as_bytes()), Ok(line));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_refused_or_survives_printing() {
        let pieces: [&[u8]; 10] =
            [b"\ncmd=", b"cmd", b"=", b" ", b"\t", b"\n", b"\r", b"rc", b"\0", b"\xff"];
        let mut rng = fastrand::Rng::with_seed(1);
        check(
            &(0..100_000).map(|_| pieces[rng.usize(..pieces.len())]).collect::<Vec<_>>().concat(),
        );
    }

    #[test]
    fn a_launchers_unescaped_message_does_not_hide_the_fields() {
        let line = Line::parse(b"cmd=get_result  msg=no such key rc=-1 \n").unwrap();
        assert_eq!((line.command(), line.field("rc")), ("get_result", Some(-1)));
        assert_eq!(line.field::<usize>("rc"), None);
    }
}
