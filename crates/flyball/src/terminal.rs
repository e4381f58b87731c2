//! Everything that the command line prints. Text from a cluster or a file is escaped, so that it cannot control
//! the terminal.

use std::{
    env,
    fmt::{Display, Write as _},
    io::{self, ErrorKind, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;
use tabwriter::TabWriter;

/// The `-o` flag of a command whose answer is a report.
#[derive(clap::Args)]
pub struct Output {
    /// How to print the answer
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Output {
    /// Prints the report as JSON, or else what `text` makes of it, which must be escaped.
    pub fn show(&self, report: &impl Serialize, text: impl FnOnce(Palette) -> String) -> Result<()> {
        match self.format {
            Format::Text => print(&text(Palette::for_stdout())),
            Format::Json => print(&escape_json(&(serde_json::to_string_pretty(report)? + "\n"))),
        }
    }
}

/// Whether text is coloured. The default is that it is not.
#[derive(Clone, Copy, Default)]
pub struct Palette {
    has_colour: bool,
}

/// What a piece of text means to its reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Warning,
    Bad,
    Strong,
    Faint,
}

impl Palette {
    fn for_stdout() -> Self {
        let is_declined = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { has_colour: io::stdout().is_terminal() && !is_declined }
    }

    /// Escapes the text, line breaks included, and then colours it.
    pub fn paint(self, tone: Tone, text: impl Display) -> String {
        let text = escape(&text.to_string());
        let code = match tone {
            _ if !self.has_colour => return text,
            Tone::Plain => return text,
            Tone::Strong => 1,
            Tone::Faint => 2,
            Tone::Bad => 31,
            Tone::Good => 32,
            Tone::Warning => 33,
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

/// Ends a command that asks whether something is healthy: 0 for yes, 1 for no, 2 for no answer.
pub fn health_exit_code(is_healthy: Result<bool>) -> ExitCode {
    match is_healthy {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            report(&error);
            ExitCode::from(2)
        }
    }
}

/// Prints one line.
pub fn say(line: impl Display) -> Result<()> {
    print(&format!("{}\n", escape(&line.to_string())))
}

/// Prints text that is escaped already. A reader that has gone away does not stop the command.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Prints one line to standard error, where a failure has nowhere to be reported.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape(&line.to_string()));
}

pub fn warn(warning: impl Display) {
    remark(format_args!("warning: {warning}"));
}

/// Indents the later lines of an error, so that none can pass for a message of its own.
pub fn report(error: &anyhow::Error) {
    for (index, line) in format!("{error:#}").lines().enumerate() {
        remark(format_args!("{}{line}", if index == 0 { "error: " } else { "  " }));
    }
}

/// Lays rows out in columns, as kubectl does.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Result<String> {
    let mut columns = TabWriter::new(Vec::new()).padding(3);
    for row in rows {
        writeln!(columns, "{}", row.iter().map(|cell| escape(cell)).join("\t"))?;
    }
    let text = String::from_utf8(columns.into_inner()?)?;
    Ok(text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}

/// Escapes every character that could control a terminal, line breaks included.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe_in_terminal(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// Escapes what `serde_json` leaves raw inside strings. The result is JSON of the same value.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe_in_terminal(c) && c != '\n' {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Control characters, Unicode's line breaks, and the marks that reorder the text around them.
fn is_unsafe_in_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_palette_can_colour() {
        assert_eq!(Palette::default().paint(Tone::Bad, "\x1b[32mok\n"), "\\u{1b}[32mok\\n");
        assert_eq!(Palette { has_colour: true }.paint(Tone::Bad, "\x1b[0m"), "\x1b[31m\\u{1b}[0m\x1b[0m");
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let text = "\x1b\x7f\u{9b}\u{200f}\u{2028}\né";
        let json = escape_json(&serde_json::to_string(text).unwrap());
        assert_eq!(json, r#""\u001b\u007f\u009b\u200f\u2028\né""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    #[test]
    fn cells_cannot_leave_their_place() {
        let rows = [["A", "B"], ["\x1b[2J\té", "x\n\u{9b}\u{202e}"]].map(|row| row.map(String::from).into());
        assert_eq!(table(rows).unwrap(), "A              B\n\\u{1b}[2J\\té   x\\n\\u{9b}\\u{202e}\n");
    }
}
