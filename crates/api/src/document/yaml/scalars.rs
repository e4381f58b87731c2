//! The text of a scalar in each of YAML's styles: plain, quoted, and the blocks `|` and `>`.
//!
//! `indent` is the least indentation of a line that still belongs to the enclosing entry.

use super::cursor::{Cursor, is_blank, is_space};
use crate::document::DocumentError;

/// Leaves the cursor behind the scalar's last character.
pub fn plain(cursor: &mut Cursor, indent: usize, in_flow: bool) -> Result<String, DocumentError> {
    let mut text = match cursor.peek() {
        Some(c) if ",[]{}&*!|>%@`".contains(c) || cursor.is_at("-") => {
            return Err(
                cursor.error(format_args!("a value cannot start with {c:?} here; quote it if it is text"))
            );
        }
        _ => word(cursor, in_flow).to_owned(),
    };
    loop {
        let mut ahead = *cursor;
        let gap = gap(&mut ahead);
        let is_outdented = !in_flow && ahead.line > cursor.line && ahead.indentation() < indent;
        if is_outdented || ahead.peek() == Some('#') || ahead.is_at_document_end() {
            return Ok(text);
        }
        match word(&mut ahead, in_flow) {
            "" => return Ok(text),
            word => text.extend([gap.as_str(), word]),
        }
        *cursor = ahead;
    }
}

fn word<'text>(cursor: &mut Cursor<'text>, in_flow: bool) -> &'text str {
    let rest = cursor.rest();
    let ends_word = |&(offset, c): &(usize, char)| match c {
        ':' => rest[offset + 1..].chars().next().is_none_or(is_space),
        ',' | '[' | ']' | '{' | '}' => in_flow,
        _ => is_space(c),
    };
    cursor.take(rest.char_indices().find(ends_word).map_or(rest.len(), |(offset, _)| offset))
}

/// What the white space between two words stands for.
fn gap(cursor: &mut Cursor) -> String {
    let blanks = cursor.take_while(is_blank);
    match cursor.take_break() {
        None => blanks.to_owned(),
        Some(first) => folded(first, empty_lines(cursor)),
    }
}

/// A lone line feed is a space. Before empty lines it is nothing.
fn folded(first: char, empty_lines: String) -> String {
    match first {
        '\n' if empty_lines.is_empty() => " ".to_owned(),
        '\n' => empty_lines,
        _ => format!("{first}{empty_lines}"),
    }
}

/// Returns their line breaks, and skips the blanks that open the next line.
fn empty_lines(cursor: &mut Cursor) -> String {
    let next = || {
        cursor.take_while(is_blank);
        cursor.take_break()
    };
    std::iter::from_fn(next).collect()
}

pub fn quoted(cursor: &mut Cursor, quote: char) -> Result<String, DocumentError> {
    let (opening, mut text) = (*cursor, String::new());
    cursor.eat(quote);
    while !cursor.is_at_document_end() {
        text.push_str(cursor.take_while(|c| !is_blank(c) && c != quote && (c, quote) != ('\\', '"')));
        if cursor.eat(quote) {
            if quote == '"' || !cursor.eat(quote) {
                return Ok(text);
            }
            text.push(quote);
        } else if !cursor.eat('\\') {
            text.push_str(&gap(cursor));
        } else if cursor.take_break().is_some() {
            text.push_str(&empty_lines(cursor));
        } else {
            let here = *cursor;
            text.push(escape(cursor).ok_or_else(|| here.error(r"unknown escape; write \\ for a backslash"))?);
        }
    }
    Err(opening.error("the quote is never closed"))
}

fn escape(cursor: &mut Cursor) -> Option<char> {
    Some(match cursor.take_if(|_| true)? {
        '0' => '\0',
        'a' => '\x07',
        'b' => '\x08',
        't' => '\t',
        'n' => '\n',
        'v' => '\x0b',
        'f' => '\x0c',
        'r' => '\r',
        'e' => '\x1b',
        'N' => '\u{85}',
        '_' => '\u{a0}',
        'L' => '\u{2028}',
        'P' => '\u{2029}',
        same @ (' ' | '\t' | '"' | '\'' | '/' | '\\') => same,
        'x' => char::from_u32(hexadecimal(cursor, 2)?)?,
        'U' => char::from_u32(hexadecimal(cursor, 8)?)?,
        'u' => {
            let first = hexadecimal(cursor, 4)?;
            char::from_u32(first).or_else(|| {
                // JSON spells a character past U+FFFF as two escapes.
                let second = (cursor.eat('\\') && cursor.eat('u')).then(|| hexadecimal(cursor, 4))??;
                char::decode_utf16([first as u16, second as u16]).next()?.ok()
            })?
        }
        _ => return None,
    })
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> Option<u32> {
    (0..digits).try_fold(0, |number, _| Some(number << 4 | cursor.take_if(|_| true)?.to_digit(16)?))
}

/// Leaves the cursor on the first line that is not part of the block.
pub fn block(cursor: &mut Cursor, indent: usize) -> Result<String, DocumentError> {
    let folds = cursor.take(1) == ">";
    let take_chomping = |cursor: &mut Cursor| cursor.take_if(|c| c == '+' || c == '-');
    let chomping = take_chomping(cursor);
    let stated = cursor.take_if(|c| matches!(c, '1'..='9')).and_then(|digit| digit.to_digit(10));
    let chomping = chomping.or_else(|| take_chomping(cursor));
    if !cursor.skip_in_line() {
        return Err(cursor.error("the text of a block starts on the next line"));
    }
    cursor.take_break();
    let margin = match stated {
        Some(spaces) => indent.saturating_sub(1) + spaces as usize,
        None => first_margin(*cursor).max(indent).max(1),
    };

    let (mut text, mut line_break, mut was_indented) = (String::new(), None, false);
    let mut empty_lines = skip_margin(cursor, margin);
    while cursor.column() == margin && !cursor.rest().is_empty() {
        let line = cursor.take_while(|_| true);
        let is_indented = line.starts_with(is_blank);
        match line_break {
            Some(first) if folds && !was_indented && !is_indented => {
                text.push_str(&folded(first, empty_lines))
            }
            _ => text.extend(line_break.into_iter().chain(empty_lines.chars())),
        }
        text.push_str(line);
        (line_break, was_indented) = (cursor.take_break(), is_indented);
        empty_lines = skip_margin(cursor, margin);
    }
    text.extend(line_break.filter(|_| chomping != Some('-')));
    text.extend((chomping == Some('+')).then_some(empty_lines));
    Ok(text)
}

/// The deepest indentation up to the first line with text.
fn first_margin(mut cursor: Cursor) -> usize {
    let mut margin = 0;
    loop {
        margin = margin.max(cursor.take_while(|c| c == ' ').len());
        if cursor.take_break().is_none() {
            return margin;
        }
    }
}

/// Returns the breaks of the empty lines on the way.
fn skip_margin(cursor: &mut Cursor, margin: usize) -> String {
    let next = || {
        while cursor.column() < margin && cursor.eat(' ') {}
        cursor.take_break()
    };
    std::iter::from_fn(next).collect()
}
