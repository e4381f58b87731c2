//! A position in YAML text, and the white space and comments between its tokens.

use crate::document::{DocumentError, ErrorKind};

#[derive(Clone, Copy)]
pub struct Cursor<'text> {
    text: &'text str,
    offset: usize,
    line_start: usize,
    /// How many spaces open the line, and how many spaces and tabs. Each level of nesting asks, so they are
    /// counted once.
    leading_spaces: usize,
    leading_blanks: usize,
    /// Counting from 1.
    pub line: usize,
}

pub fn is_blank(c: char) -> bool {
    matches!(c, ' ' | '\t')
}

/// YAML 1.1 has three line breaks beyond ASCII, and kubectl indents after them when it writes.
pub fn is_break(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

pub fn is_space(c: char) -> bool {
    is_blank(c) || is_break(c)
}

impl<'text> Cursor<'text> {
    pub fn new(text: &'text str) -> Self {
        Self::at_line_start(text, 0, 1)
    }

    fn at_line_start(text: &'text str, offset: usize, line: usize) -> Self {
        let rest = text[offset..].bytes();
        let leading_spaces = rest.clone().take_while(|&byte| byte == b' ').count();
        let leading_blanks = rest.take_while(|&byte| is_blank(byte.into())).count();
        Self { text, offset, line_start: offset, leading_spaces, leading_blanks, line }
    }

    pub fn rest(&self) -> &'text str {
        &self.text[self.offset..]
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    /// In bytes, from 0. Where indentation counts, only ASCII precedes the cursor.
    pub fn column(&self) -> usize {
        self.offset - self.line_start
    }

    /// How many spaces open the line.
    pub fn indentation(&self) -> usize {
        self.leading_spaces.min(self.column())
    }

    pub fn starts_line(&self) -> bool {
        self.column() <= self.leading_blanks
    }

    /// Whether `indicator` comes next, with white space or nothing after it.
    pub fn is_at(&self, indicator: &str) -> bool {
        self.rest().strip_prefix(indicator).is_some_and(|rest| rest.chars().next().is_none_or(is_space))
    }

    pub fn is_at_document_end(&self) -> bool {
        let is_at_marker = || self.is_at("---") || self.is_at("...") || self.rest().starts_with("---#");
        self.rest().is_empty() || self.column() == 0 && is_at_marker()
    }

    /// The text that is taken must hold no line break.
    pub fn take(&mut self, bytes: usize) -> &'text str {
        let taken = &self.rest()[..bytes];
        self.offset += bytes;
        taken
    }

    /// Stops at the end of the line in any case.
    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'text str {
        let rest = self.rest();
        self.take(rest.find(|c| is_break(c) || !wanted(c)).unwrap_or(rest.len()))
    }

    pub fn take_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        let next = self.peek().filter(|&c| !is_break(c) && wanted(c))?;
        self.take(next.len_utf8());
        Some(next)
    }

    pub fn eat(&mut self, wanted: char) -> bool {
        self.take_if(|c| c == wanted).is_some()
    }

    /// Returns the character that the line break stands for in a scalar.
    pub fn take_break(&mut self) -> Option<char> {
        let next = self.peek().filter(|&c| is_break(c))?;
        let length = if self.rest().starts_with("\r\n") { 2 } else { next.len_utf8() };
        *self = Self::at_line_start(self.text, self.offset + length, self.line + 1);
        Some(if matches!(next, '\r' | '\u{85}') { '\n' } else { next })
    }

    /// Skips blanks and a comment, and returns whether the line has ended.
    pub fn skip_in_line(&mut self) -> bool {
        self.take_while(is_blank);
        if self.peek() == Some('#') {
            self.take_while(|_| true);
        }
        self.peek().is_none_or(is_break)
    }

    pub fn skip_to_token(&mut self) {
        while self.skip_in_line() && self.take_break().is_some() {}
    }

    /// Refuses the first control character, which would show as nothing in an editor.
    pub fn check_printable(mut self) -> Result<(), DocumentError> {
        loop {
            self.take_while(|c| c == '\t' || !c.is_control());
            match (self.take_break(), self.peek()) {
                (Some(_), _) => {}
                (None, None) => return Ok(()),
                (None, Some(c)) => {
                    return Err(self.error(format_args!("the character {c:?} must be escaped")));
                }
            }
        }
    }

    pub fn error(&self, why: impl std::fmt::Display) -> DocumentError {
        let column = self.text[self.line_start..self.offset].chars().count() + 1;
        ErrorKind::malformed(format_args!("{why} (column {column})")).at(self.line)
    }
}
