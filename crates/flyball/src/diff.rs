//! Prints the fields in which two states of an object differ.

#[cfg(test)]
mod tests;

use std::time::Duration;

use flyball_manifests::diff::Change;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use crate::terminal::{Palette, Tone};

/// Text is cut off at these sizes. JSON output is not.
const MAX_CHARS: usize = 200;
/// How much of the common prefix of two long values is shown before the first difference.
const CONTEXT_CHARS: usize = 20;
const MAX_LINES: usize = 40;
/// After this, two texts are compared coarsely.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

/// Whole lines, escaped, each of which starts with `indent`.
pub fn render(changes: &[Change], indent: &str, palette: Palette) -> String {
    let lines = changes.iter().flat_map(|change| lines(change, palette));
    lines.map(|line| format!("{indent}{line}\n")).collect()
}

fn lines(change: &Change, palette: Palette) -> Vec<String> {
    let path = &change.path;
    let line = match (&change.before, &change.after) {
        (Some(Value::String(before)), Some(Value::String(after)))
            if before.contains('\n') || after.contains('\n') =>
        {
            let heading = palette.paint(Tone::Warning, format_args!("~ {path}:"));
            return [heading].into_iter().chain(changed_lines(before, after, palette)).collect();
        }
        (Some(before), Some(after)) if before == after => {
            palette.paint(Tone::Warning, format_args!("~ {path}: {}", brief(after)))
        }
        (Some(before), Some(after)) => {
            let [before, after] = cut_to_difference([before, after].map(format_value));
            palette.paint(Tone::Warning, format_args!("~ {path}: {before} -> {after}"))
        }
        (Some(before), None) => palette.paint(Tone::Bad, format_args!("- {path}: {}", brief(before))),
        (None, Some(after)) => palette.paint(Tone::Good, format_args!("+ {path}: {}", brief(after))),
        (None, None) => return Vec::new(),
    };
    vec![line]
}

fn changed_lines(before: &str, after: &str, palette: Palette) -> Vec<String> {
    let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(before, after);
    let mut changed = diff.iter_all_changes().filter(|line| line.tag() != ChangeTag::Equal);
    let paint = |line: similar::Change<&str>| {
        let (tone, sign) = if line.tag() == ChangeTag::Insert { (Tone::Good, '+') } else { (Tone::Bad, '-') };
        palette.paint(tone, format_args!("    {sign} {}", cut(line.value().trim_end_matches('\n'))))
    };
    let mut lines: Vec<_> = changed.by_ref().take(MAX_LINES).map(paint).collect();
    let rest = changed.count();
    lines.extend((rest > 0).then(|| palette.paint(Tone::Faint, format_args!("    and {rest} more lines"))));
    lines
}

fn brief(value: &Value) -> String {
    cut(&format_value(value))
}

/// As JSON, less the quotes around a string that cannot be taken for anything else.
fn format_value(value: &Value) -> String {
    let is_plain = |text: &str| {
        !text.is_empty() && !text.contains(char::is_whitespace) && text.parse::<Value>().is_err()
    };
    match value {
        Value::String(text) if is_plain(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Drops the common prefix of two long texts, since truncating them might otherwise hide the difference.
fn cut_to_difference(texts: [String; 2]) -> [String; 2] {
    let alike = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    let is_whole = texts.iter().all(|text| text.chars().nth(MAX_CHARS).is_none());
    if is_whole || alike < MAX_CHARS / 2 {
        return texts.map(|text| cut(&text));
    }
    texts.map(|text| {
        let rest: String = text.chars().skip(alike - CONTEXT_CHARS).collect();
        format!("...{}", cut(&rest))
    })
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}... ({} more bytes)", &text[..end], text.len() - end),
        None => text.into(),
    }
}
