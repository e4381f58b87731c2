//! Everything that the command line prints. Text from a cluster or a file cannot steer the terminal.

use std::{
    fmt::{Display, Write as _},
    io::{self, ErrorKind, Write},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use tabwriter::TabWriter;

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

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// Escapes what `serde_json` leaves raw inside strings. The result is JSON of the same value.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if steers(c) && c != '\n' {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Control characters, and the marks that reorder the text around them.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_cannot_leave_their_place() {
        let rows = [["A", "B"], ["\x1b[2J\té", "x\n\u{9b}\u{202e}"]].map(|row| row.map(String::from).into());
        assert_eq!(table(rows).unwrap(), "A              B\n\\u{1b}[2J\\té   x\\n\\u{9b}\\u{202e}\n");
    }
}
