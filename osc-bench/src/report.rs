//! Prints records as a table, CSV or JSON lines.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Columns for people
    Table,
    /// A header, then a line for each result
    Csv,
    /// An object on each line
    Json,
}

/// One line of output: fields for programs, and cells that show the main ones to people.
#[derive(Default)]
pub struct Record {
    fields: Vec<(&'static str, Value)>,
    /// Headings and their cells, both padded.
    cells: Vec<(String, String)>,
}

impl Record {
    /// Adds a field that the table leaves out.
    pub fn field(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.fields.push((key, value.into()));
        self
    }

    /// Adds a right-aligned cell to the table alone.
    pub fn cell(mut self, heading: &str, width: usize, text: impl Display) -> Self {
        self.cells.push((format!("{heading:>width$}"), format!("{:>width$}", text.to_string())));
        self
    }

    /// Adds a field of text, in a column at least `width` wide.
    pub fn text(mut self, key: &'static str, width: usize, text: impl Display) -> Self {
        let (text, width) = (text.to_string(), width.max(key.len()));
        self.cells.push((format!("{key:width$}"), format!("{text:width$}")));
        self.field(key, text)
    }

    /// Adds a whole number.
    pub fn count(self, key: &'static str, count: usize) -> Self {
        self.field(key, count).cell(key, key.len(), count)
    }

    /// Adds a measurement, if there is one.
    pub fn number(self, key: &'static str, heading: &str, value: impl Into<Option<f64>>) -> Self {
        let value = value.into();
        let text = value.map_or_else(|| "-".to_owned(), |value| digits(value, 3));
        self.field(key, value.map(rounded)).cell(heading, heading.len().max(8), text)
    }

    fn header(&self, format: Format) -> Option<String> {
        match format {
            Format::Table => Some(join(self.cells.iter().map(|(heading, _)| heading), "  ")),
            Format::Csv => Some(join(self.fields.iter().map(|(key, _)| key), ",")),
            Format::Json => None,
        }
    }

    fn line(&self, format: Format) -> String {
        let fields = self.fields.iter();
        match format {
            Format::Table => join(self.cells.iter().map(|(_, cell)| cell), "  "),
            Format::Csv => join(fields.map(|(_, value)| csv(value)), ","),
            Format::Json => {
                format!(
                    "{{{}}}",
                    join(fields.map(|(key, value)| format!("\"{key}\":{value}")), ",")
                )
            }
        }
    }
}

/// The job's standard output, which only one rank writes.
pub struct Report {
    format: Format,
    speaks: bool,
    started: bool,
}

impl Report {
    pub fn new(format: Format, speaks: bool) -> Self {
        Self { format, speaks, started: false }
    }

    pub fn is_table(&self) -> bool {
        self.format == Format::Table
    }

    /// Prints `record`, under a header if it is the first.
    pub fn print(&mut self, record: &Record) -> Result<()> {
        if !std::mem::replace(&mut self.started, true)
            && let Some(header) = record.header(self.format)
        {
            self.say(&header)?;
        }
        self.say(&record.line(self.format))
    }

    /// Prints a line as it is.
    pub fn say(&self, line: &str) -> Result<()> {
        if self.speaks {
            writeln!(io::stdout(), "{line}").context("cannot print the results")?;
        }
        Ok(())
    }
}

/// `value` without the digits that no measurement supports.
pub fn rounded(value: f64) -> f64 {
    digits(value, 5).parse().unwrap_or(value)
}

/// `value` with all its whole digits, and decimals up to `significant` digits in all.
fn digits(value: f64, significant: i32) -> String {
    let whole = if value.is_normal() { value.abs().log10().floor() as i32 + 1 } else { 1 };
    format!("{value:.*}", (significant - whole).max(0) as usize)
}

fn csv(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.contains([',', '"', '\n']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn join(parts: impl Iterator<Item = impl Display>, separator: &str) -> String {
    parts.map(|part| part.to_string()).collect::<Vec<_>>().join(separator).trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_escapes_text_and_marks_what_is_missing() {
        let record = Record::default()
            .text("name", 6, "a,\"b")
            .number("none", "n", None)
            .number("ns", "ns/op", 1.234_567);
        assert_eq!(record.line(Format::Json), r#"{"name":"a,\"b","none":null,"ns":1.2346}"#);
        assert_eq!(record.line(Format::Csv), r#""a,""b",,1.2346"#);
        assert_eq!(record.line(Format::Table), r#"a,"b           -      1.23"#);
    }

    #[test]
    fn rounding_keeps_whole_digits_and_small_values() {
        let shown = [0.0, 0.001_234, 12.34, 123_456.7].map(|value| digits(value, 3));
        assert_eq!(shown, ["0.00", "0.00123", "12.3", "123457"]);
    }
}
