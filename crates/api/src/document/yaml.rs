//! Reads YAML in kubectl's dialect, by recursive descent.
//!
//! That dialect is a lenient YAML 1.1, which the maintained crates do not read: they refuse `[-f, -]`, `"a"#b` and
//! tabs inside brackets, and take `[error:]` for a map. What only YAML 1.2 allows is read too, unless kubectl
//! gives it another meaning.

mod cursor;
mod scalars;
mod typing;
mod values;

use std::mem;

use serde_json::Value;

use self::cursor::{Cursor, is_blank, is_space};
use self::values::{Anchors, Entries, Key};
use super::{Document, DocumentError, ErrorKind, Path, RepeatedKey, Step};

type Result<T> = std::result::Result<T, DocumentError>;

pub fn read(text: &str) -> Result<Vec<Document>> {
    let cursor = Cursor::new(text);
    cursor.check_printable()?;
    Reader { cursor, anchors: Anchors::new(text), repeated: Vec::new() }.documents()
}

struct Reader<'text> {
    cursor: Cursor<'text>,
    anchors: Anchors<'text>,
    repeated: Vec<RepeatedKey>,
}

/// What precedes a node outside brackets.
#[derive(Clone, Copy, PartialEq)]
enum After {
    /// `key:`. A list may be indented no further than the key, but must start on another line.
    Key,
    /// `? ` or the `: ` that answers it. The same, but a list or map may start on this line.
    ExplicitKey,
    /// `- `, or the start of the document.
    Dash,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Properties<'text> {
    anchor: Option<&'text str>,
    tag: Option<&'text str>,
}

/// A node as it is read, before it is known to be a key or a value.
struct Node<'text> {
    properties: Properties<'text>,
    content: Content,
}

enum Content {
    Plain(String),
    Quoted(String),
    /// A list, a map, or what an alias stands for.
    Built(Value),
}

const EMPTY: Content = Content::Plain(String::new());

/// Documents, and the block style.
impl<'text> Reader<'text> {
    fn documents(&mut self) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        loop {
            self.cursor.skip_to_token();
            if self.cursor.rest().is_empty() {
                return Ok(documents);
            } else if self.cursor.is_at_document_end() {
                self.cursor.take("---".len());
            } else if self.cursor.column() == 0 && self.cursor.eat('%') {
                // A directive, such as `%YAML 1.1`.
                self.cursor.take_while(|_| true);
            } else {
                let (line, value) = (self.cursor.line, self.block_value(0, After::Dash, Path::ROOT)?);
                if self.next_column()?.is_some() {
                    return Err(self.cursor.error("expected --- before another document"));
                }
                let repeated = mem::take(&mut self.repeated);
                documents.extend((!value.is_null()).then_some(Document { value, line, repeated }));
                self.anchors.clear();
            }
        }
    }

    /// Goes to the next token of the document, and returns its column.
    fn next_column(&mut self) -> Result<Option<usize>> {
        self.cursor.skip_to_token();
        if self.cursor.is_at_document_end() {
            return Ok(None);
        }
        if self.cursor.starts_line() && self.cursor.indentation() < self.cursor.column() {
            return Err(self.cursor.error("a tab cannot indent; use spaces"));
        }
        Ok(Some(self.cursor.column()))
    }

    /// Goes to the next token, and returns whether it may be another entry of the list or map at `column`.
    fn continues_at(&mut self, column: usize) -> Result<bool> {
        let Some(next) = self.next_column()? else { return Ok(false) };
        if !self.cursor.starts_line() {
            return Err(self.cursor.error("expected the end of the line"));
        }
        if next > column {
            return Err(self.cursor.error("this line is not indented like any entry above it"));
        }
        Ok(next == column)
    }

    fn block_value(&mut self, indent: usize, after: After, path: Path) -> Result<Value> {
        let node = self.block_node(indent, after, path)?;
        self.value(node)
    }

    /// Reads a node whose lines are indented by at least `indent`.
    fn block_node(&mut self, indent: usize, after: After, path: Path) -> Result<Node<'text>> {
        let mut properties = Properties::default();
        let content = loop {
            let Some(column) = self.next_column()? else { break EMPTY };
            let (start, starts_line) = (self.cursor, self.cursor.starts_line());
            let may_be_outdented =
                start.is_at("-") && after != After::Dash || start.rest().starts_with(['|', '>']);
            if starts_line && column + usize::from(may_be_outdented) < indent {
                break EMPTY;
            }
            let may_nest = starts_line || after != After::Key;
            if may_nest && start.is_at("-") {
                break self.block_list(column, path)?;
            }
            if may_nest && start.is_at("?") {
                break self.block_map(column, None, path)?;
            }

            // Properties on the line of a key are the key's, and those above it the map's.
            let own = self.properties()?;
            if self.cursor.skip_in_line() {
                properties = self.combined(properties, own)?;
                continue;
            }
            if self.cursor.rest().starts_with(['|', '>']) {
                properties = self.combined(properties, own)?;
                break Content::Quoted(scalars::block(&mut self.cursor, indent)?);
            }
            let content = self.inline_content(indent, false, path)?;
            if !self.is_at_colon() {
                properties = self.combined(properties, own)?;
                break content;
            }
            if !may_nest || self.cursor.line > start.line {
                return Err(self.cursor.error("mapping values are not allowed in this context"));
            }
            let key = self.key(Node { properties: own, content })?;
            break self.block_map(column, Some(key), path)?;
        };
        Ok(Node { properties, content })
    }

    fn is_at_colon(&mut self) -> bool {
        self.cursor.take_while(is_blank);
        self.cursor.is_at(":")
    }

    fn block_list(&mut self, column: usize, path: Path) -> Result<Content> {
        self.at_line(path.check_depth(1))?;
        let mut items = Vec::new();
        loop {
            self.cursor.eat('-');
            items.push(self.block_value(column + 1, After::Dash, path.child(Step::Index(items.len())))?);
            if !(self.continues_at(column)? && self.cursor.is_at("-")) {
                return Ok(Content::Built(items.into()));
            }
        }
    }

    /// `first` is the key that has shown this to be a map. The cursor is at its colon.
    fn block_map(&mut self, column: usize, mut first: Option<Key>, path: Path) -> Result<Content> {
        self.at_line(path.check_depth(1))?;
        let mut entries = Entries::default();
        loop {
            let (key, after) = match first.take() {
                Some(key) => (key, Some(After::Key)),
                None => self.block_key(column, path.child(Step::Key("?")))?,
            };
            let line = self.cursor.line;
            let value = match after {
                Some(after) => {
                    self.cursor.eat(':');
                    self.block_value(column + 1, after, path.child(Step::Key(&key.text)))?
                }
                None => Value::Null,
            };
            self.insert(&mut entries, (key, value), line, path)?;
            if !self.continues_at(column)? {
                return Ok(Content::Built(entries.map.into()));
            }
        }
    }

    /// Reads up to the key's colon, if it has one, and returns what its value comes after.
    fn block_key(&mut self, column: usize, path: Path) -> Result<(Key, Option<After>)> {
        let start = self.cursor;
        if start.is_at("?") {
            self.cursor.eat('?');
            let node = self.block_node(column + 1, After::ExplicitKey, path)?;
            let key = self.key(node)?;
            let has_value = self.continues_at(column)? && self.cursor.is_at(":");
            return Ok((key, has_value.then_some(After::ExplicitKey)));
        }
        let node =
            Node { properties: self.properties()?, content: self.inline_content(column + 1, false, path)? };
        if !self.is_at_colon() || self.cursor.line > start.line {
            return Err(start.error("expected a key, followed by a colon and a space"));
        }
        Ok((self.key(node)?, Some(After::Key)))
    }
}

/// The flow style: what stands in brackets or braces.
impl<'text> Reader<'text> {
    /// Reads anything but a block.
    fn inline_content(&mut self, indent: usize, in_flow: bool, path: Path) -> Result<Content> {
        Ok(match self.cursor.peek() {
            Some('[') => Content::Built(self.flow_list(path)?),
            Some('{') => Content::Built(self.flow_map(path)?),
            Some(quote @ ('"' | '\'')) => Content::Quoted(scalars::quoted(&mut self.cursor, quote)?),
            Some('*') => {
                let name = self.anchor_name()?;
                let copy = self.anchors.copy(name, path);
                Content::Built(self.at_line(copy)?)
            }
            Some(',' | ']' | '}') if in_flow => EMPTY,
            _ if self.cursor.is_at("?") => return Err(self.cursor.error("quote this ? if it is text")),
            _ => Content::Plain(scalars::plain(&mut self.cursor, indent, in_flow)?),
        })
    }

    fn flow_list(&mut self, path: Path) -> Result<Value> {
        let mut items = Vec::new();
        self.flow_entries(']', path, |reader| {
            let path = path.child(Step::Index(items.len()));
            let is_pair = reader.cursor.eat('?');
            let node = reader.flow_node(path)?;
            items.push(if is_pair || reader.cursor.peek() == Some(':') {
                reader.at_line(path.check_depth(1))?;
                let mut pair = Entries::default();
                reader.flow_pair(node, &mut pair, path)?;
                pair.map.into()
            } else {
                reader.value(node)?
            });
            Ok(())
        })?;
        Ok(items.into())
    }

    fn flow_map(&mut self, path: Path) -> Result<Value> {
        let mut entries = Entries::default();
        self.flow_entries('}', path, |reader| {
            reader.cursor.eat('?');
            let key = reader.flow_node(path.child(Step::Key("?")))?;
            reader.flow_pair(key, &mut entries, path)
        })?;
        Ok(entries.map.into())
    }

    /// Goes from the opening bracket past the `closing` one.
    fn flow_entries(
        &mut self,
        closing: char,
        path: Path,
        mut read_entry: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.at_line(path.check_depth(1))?;
        let opening = self.cursor;
        self.cursor.take(1);
        let mut expects_entry = true;
        loop {
            self.cursor.skip_to_token();
            if self.cursor.eat(closing) {
                return Ok(());
            } else if self.cursor.is_at_document_end() {
                return Err(opening.error("the bracket is never closed"));
            } else if !expects_entry {
                return Err(self.cursor.error(format_args!("expected ',' or '{closing}'")));
            } else if self.cursor.rest().starts_with([',', ']', '}']) {
                return Err(self.cursor.error("expected a value"));
            }
            read_entry(self)?;
            expects_entry = self.cursor.eat(',');
        }
    }

    fn flow_pair(&mut self, key: Node<'text>, entries: &mut Entries, path: Path) -> Result<()> {
        let (key, mut value, line) = (self.key(key)?, Value::Null, self.cursor.line);
        if self.cursor.eat(':') {
            let node = self.flow_node(path.child(Step::Key(&key.text)))?;
            value = self.value(node)?;
        }
        self.insert(entries, (key, value), line, path)
    }

    /// Leaves the cursor at the next token.
    fn flow_node(&mut self, path: Path) -> Result<Node<'text>> {
        let mut properties = Properties::default();
        self.cursor.skip_to_token();
        while self.cursor.rest().starts_with(['&', '!']) {
            let more = self.properties()?;
            properties = self.combined(properties, more)?;
            self.cursor.skip_to_token();
        }
        let content =
            if self.cursor.is_at_document_end() { EMPTY } else { self.inline_content(0, true, path)? };
        self.cursor.skip_to_token();
        Ok(Node { properties, content })
    }
}

/// What both styles share.
impl<'text> Reader<'text> {
    /// Reads those on this line, and the blanks after them.
    fn properties(&mut self) -> Result<Properties<'text>> {
        let mut properties = Properties::default();
        loop {
            let next = match self.cursor.peek() {
                Some('&') => Properties { anchor: Some(self.anchor_name()?), tag: None },
                Some('!') => {
                    let is_verbatim = self.cursor.rest().starts_with("!<");
                    let tag = self.cursor.take_while(|c| !is_space(c) && (is_verbatim || !",]}".contains(c)));
                    Properties { anchor: None, tag: Some(tag) }
                }
                _ => return Ok(properties),
            };
            properties = self.combined(properties, next)?;
            self.cursor.take_while(is_blank);
        }
    }

    fn combined(&self, a: Properties<'text>, b: Properties<'text>) -> Result<Properties<'text>> {
        if a.anchor.and(b.anchor).or(a.tag.and(b.tag)).is_some() {
            return Err(self.cursor.error("a value can have only one anchor and one tag"));
        }
        Ok(Properties { anchor: a.anchor.or(b.anchor), tag: a.tag.or(b.tag) })
    }

    /// Reads `&name` or `*name`.
    fn anchor_name(&mut self) -> Result<&'text str> {
        let start = self.cursor;
        let sign = self.cursor.take(1);
        match self.cursor.take_while(|c| !is_space(c) && !",[]{}:?".contains(c)) {
            "" => Err(start.error(format_args!("expected a name after {sign}; quote it if it is text"))),
            name => Ok(name),
        }
    }

    fn value(&mut self, Node { properties, content }: Node<'text>) -> Result<Value> {
        let value = self.at_line(match content {
            Content::Plain(text) => typing::resolve(text, true, properties.tag),
            Content::Quoted(text) => typing::resolve(text, false, properties.tag),
            Content::Built(value) => Ok(value),
        })?;
        let defined = properties.anchor.map_or(Ok(()), |name| self.anchors.define(name, &value));
        self.at_line(defined).map(|()| value)
    }

    fn key(&mut self, node: Node<'text>) -> Result<Key> {
        let is_plain = matches!(node.content, Content::Plain(_));
        let value = self.value(node)?;
        self.at_line(Key::new(value, is_plain))
    }

    fn insert(&mut self, entries: &mut Entries, entry: (Key, Value), line: usize, path: Path) -> Result<()> {
        let inserted = entries.insert(entry, line, path, &mut self.repeated, &mut self.anchors);
        self.at_line(inserted)
    }

    fn at_line<T>(&self, outcome: std::result::Result<T, ErrorKind>) -> Result<T> {
        outcome.map_err(|kind| kind.at(self.cursor.line))
    }
}
