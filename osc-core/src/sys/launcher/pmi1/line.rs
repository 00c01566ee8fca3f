//! PMI-1's wire format: a line of `key=value` fields, separated by spaces, with `cmd` first.
//!
//! Nothing here does I/O.

use std::fmt::{self, Display};
use std::str::{self, FromStr};

/// The longest line that is accepted. Launchers allow 1,024 bytes for a value.
const MAX_LINE: usize = 4096;

/// Why some bytes are not a line.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("a line is longer than {MAX_LINE} bytes")]
    TooLong,
    #[error("a line is not UTF-8")]
    NotText,
    #[error("the line {0:?} does not start with cmd=")]
    NoCommand(String),
}

/// A request or a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Line {
    command: String,
    fields: Vec<(String, String)>,
}

impl Line {
    pub(crate) fn new(command: &str) -> Self {
        Self { command: command.to_owned(), fields: Vec::new() }
    }

    /// Adds a field. The format has no escapes, so neither part may hold white space.
    pub(crate) fn with(mut self, key: &str, value: impl Display) -> Self {
        self.fields.push((key.to_owned(), value.to_string()));
        self
    }

    pub(crate) fn command(&self) -> &str {
        &self.command
    }

    /// The value of the first field called `key`, if there is one and it is a `T`.
    pub(crate) fn field<T: FromStr>(&self, key: &str) -> Option<T> {
        self.fields.iter().find(|(name, _)| name == key)?.1.parse().ok()
    }

    fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let text = str::from_utf8(bytes).map_err(|_| Malformed::NotText)?;
        let mut words = text.split_ascii_whitespace();
        let command = words.next().and_then(|word| word.strip_prefix("cmd="));
        let line = Self::new(command.ok_or_else(|| Malformed::NoCommand(text.to_owned()))?);
        // A word that is no field is the rest of a message that a launcher did not escape.
        let fields = words.filter_map(|word| word.split_once('='));
        Ok(fields.fold(line, |line, (key, value)| line.with(key, value)))
    }
}

impl Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cmd={}", self.command)?;
        self.fields.iter().try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

/// Cuts a stream of bytes into lines.
#[derive(Default)]
pub(crate) struct Decoder {
    pending: Vec<u8>,
}

impl Decoder {
    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    /// Takes the next line, if all of it has been fed.
    pub(crate) fn next_line(&mut self) -> Result<Option<Line>, Malformed> {
        match self.pending.iter().take(MAX_LINE + 1).position(|&byte| byte == b'\n') {
            Some(end) => Line::parse(self.pending.drain(..=end).as_slice()).map(Some),
            None if self.pending.len() > MAX_LINE => Err(Malformed::TooLong),
            None => Ok(None),
        }
    }
}

/// Panics unless `stream` decodes the same however it is cut, into lines that survive printing.
#[cfg(any(test, fuzzing))]
pub(crate) fn check(stream: &[u8]) {
    let whole = decode(stream, stream.len().max(1));
    for cut in [1, 7] {
        assert_eq!(decode(stream, cut), whole, "cut every {cut} bytes");
    }
    for line in whole.0 {
        assert_eq!(Line::parse(line.to_string().as_bytes()), Ok(line));
    }
}

/// The lines of `stream` up to the first bad one, when it arrives `cut` bytes at a time.
#[cfg(any(test, fuzzing))]
fn decode(stream: &[u8], cut: usize) -> (Vec<Line>, Option<Malformed>) {
    let (mut decoder, mut lines) = (Decoder::default(), Vec::new());
    for piece in stream.chunks(cut) {
        decoder.feed(piece);
        while let Some(next) = decoder.next_line().transpose() {
            match next {
                Ok(line) => lines.push(line),
                Err(why) => return (lines, Some(why)),
            }
        }
    }
    (lines, None)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn word(rng: &mut Rng) -> String {
        (0..rng.usize(..12)).map(|_| rng.alphanumeric()).collect()
    }

    #[test]
    fn printed_lines_decode_to_themselves_however_they_are_cut() {
        for seed in 0..500 {
            let rng = &mut Rng::with_seed(seed);
            let mut lines = vec![Line::new(&word(rng)); rng.usize(..5)];
            for line in &mut lines {
                for _ in 0..rng.usize(..6) {
                    *line = line.clone().with(&word(rng), format!("{}={}", word(rng), word(rng)));
                }
            }
            let stream: String = lines.iter().map(|line| format!("{line}\n")).collect();
            assert_eq!(decode(stream.as_bytes(), rng.usize(1..99)), (lines, None), "seed {seed}");
        }
    }

    #[test]
    fn noise_decodes_consistently() {
        let pieces: [&[u8]; 10] =
            [b"\ncmd=", b"cmd", b"=", b" ", b"\t", b"\n", b"\r", b"rc", b"\0", b"\xff"];
        for seed in 0..5000 {
            let mut rng = Rng::with_seed(seed);
            let noise = (0..rng.usize(..30)).flat_map(|_| pieces[rng.usize(..pieces.len())]);
            check(&b"cmd=".iter().chain(noise).copied().collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_launchers_unescaped_message_does_not_hide_the_fields() {
        let line = Line::parse(b"cmd=get_result  msg=no such key rc=-1 \n").unwrap();
        assert_eq!((line.command(), line.field("rc")), ("get_result", Some(-1)));
        assert_eq!(line.field::<usize>("rc"), None);
    }

    #[test]
    fn bad_lines_are_refused() {
        assert_eq!(decode(&[b'x'; MAX_LINE + 1], 100).1, Some(Malformed::TooLong));
        assert_eq!(decode(b"cmd=\xff\n", 100).1, Some(Malformed::NotText));
        assert_eq!(decode(b"rc=0\n", 100).1, Some(Malformed::NoCommand("rc=0\n".into())));
    }
}
