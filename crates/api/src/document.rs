//! Reads JSON and YAML as Kubernetes and kubectl do.
//!
//! Time and memory are linear in the text, whatever it holds, and no value that is returned nests
//! deeper than [`MAX_DEPTH`]. JSON that a user wrote is read here and never by `serde_json` directly,
//! even when it sits inside an annotation or a Secret.

mod json;
#[cfg(test)]
mod tests;
mod yaml;

use std::{borrow::Cow, fmt};

use serde_json::{Map, Value, map::Entry};

use crate::{ApiError, error::abridge};

/// Leaves room for `managedFields` below the 128 levels that `serde_json` reads back.
pub const MAX_DEPTH: usize = 100;
const MAX_REPEATS_REPORTED: usize = 100;
const MAX_PATH_BYTES: usize = 512;
/// `serde_json` would take a map with this key for its own wrapper when it reads the object back.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    pub value: Value,
    /// Where the value starts, counting from 1.
    pub line: usize,
    /// The first hundred keys that were given again. The last value of each is the one kept.
    pub repeated: Vec<RepeatedKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("duplicate field {path:?}")]
pub struct RepeatedKey {
    /// Such as `spec.containers[0].name`.
    pub path: String,
    /// The line and the key of the repetition, in YAML.
    pub in_yaml: Option<(usize, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct DocumentError {
    pub line: usize,
    pub cause: ErrorKind,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorKind {
    #[error("the text is not valid {0}")]
    Encoding(&'static str),
    #[error("{0}")]
    Malformed(String),
    #[error("values are nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("anchors and aliases expand the text too much")]
    TooManyAliases,
}

/// Reads a file of manifests: YAML documents or JSON values, one after another. Empty documents are
/// left out.
pub fn read_all(bytes: &[u8]) -> Result<Vec<Document>, DocumentError> {
    // Files that were joined with `cat` keep a byte-order mark each.
    let mut text = decode(bytes)?.replace("\n\u{feff}", "\n");
    // kubectl ends the last line, which shows in a `|` block there.
    text.extend((!text.ends_with('\n')).then_some('\n'));
    read_documents(&text)
}

fn read_documents(text: &str) -> Result<Vec<Document>, DocumentError> {
    if !text.trim_start().starts_with('{') {
        return yaml::read(text);
    }
    // YAML's flow style opens with a brace too. If both readers fail, the one that got further has the better error.
    json::read_all(text).or_else(|as_json| {
        yaml::read(text).map_err(|as_yaml| if as_yaml.line > as_json.line { as_yaml } else { as_json })
    })
}

/// Reads exactly one JSON value.
pub fn read_json(bytes: &[u8]) -> Result<Document, DocumentError> {
    json::read(&decode(bytes)?)
}

/// Reads exactly one YAML document, which may be written as JSON.
pub fn read_yaml(bytes: &[u8]) -> Result<Document, DocumentError> {
    let mut documents = read_documents(&decode(bytes)?)?.into_iter();
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only),
        (None, _) => Err(ErrorKind::malformed("the document is empty").at(1)),
        (_, Some(second)) => {
            Err(ErrorKind::malformed("expected one document, found a second").at(second.line))
        }
    }
}

/// Refuses a value that could not be read back from its JSON. What this module returns passes, but a
/// patch or a protobuf body can make keys out of text.
pub fn check_keys(value: &Value) -> Result<(), ErrorKind> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_keys),
        Value::Object(map) => map.iter().try_for_each(|(key, value)| check_key(key).and(check_keys(value))),
        _ => Ok(()),
    }
}

fn check_key(key: &str) -> Result<(), ErrorKind> {
    match key {
        RESERVED_KEY => Err(ErrorKind::malformed(format_args!("the key {key:?} is reserved"))),
        _ => Ok(()),
    }
}

fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, DocumentError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, encoding, true) => {
            let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
            Err(ErrorKind::Encoding(encoding.name()).at(line.unwrap_or_default() + 1))
        }
    }
}

impl ErrorKind {
    fn malformed(why: impl fmt::Display) -> Self {
        Self::Malformed(why.to_string())
    }

    fn at(self, line: usize) -> DocumentError {
        DocumentError { line, cause: self }
    }
}

impl From<DocumentError> for ApiError {
    fn from(error: DocumentError) -> Self {
        Self::bad_request(format_args!("cannot read the request body: {error}"))
    }
}

/// The path of a value in its document. It is formatted only when there is something to report.
#[derive(Clone, Copy)]
struct Path<'a> {
    parent: Option<(&'a Path<'a>, Step<'a>)>,
    depth: usize,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> Path<'a> {
    const ROOT: Self = Self { parent: None, depth: 0 };

    fn child(&'a self, step: Step<'a>) -> Self {
        Self { parent: Some((self, step)), depth: self.depth + 1 }
    }

    /// Checks that a value of `height` levels may stand here.
    fn check_depth(&self, height: usize) -> Result<(), ErrorKind> {
        if self.depth + height > MAX_DEPTH { Err(ErrorKind::TooDeep) } else { Ok(()) }
    }

    /// Sets a key of the map that stands here, and notes if it was set before.
    fn insert(
        &self,
        map: &mut Map<String, Value>,
        (key, value): (String, Value),
        yaml_line: Option<usize>,
        repeated: &mut Vec<RepeatedKey>,
    ) -> Result<(), ErrorKind> {
        check_key(&key)?;
        match map.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert(value)),
            Entry::Occupied(mut entry) => {
                if repeated.len() < MAX_REPEATS_REPORTED {
                    let mut path = abridge(self.child(Step::Key(entry.key())).to_string(), MAX_PATH_BYTES);
                    path.shrink_to_fit();
                    let in_yaml = yaml_line.map(|line| (line, abridge(entry.key().clone(), MAX_PATH_BYTES)));
                    repeated.push(RepeatedKey { path, in_yaml });
                }
                entry.insert(value);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parent {
            None => Ok(()),
            Some((parent, Step::Index(index))) => write!(f, "{parent}[{index}]"),
            Some((parent, Step::Key(key))) if parent.depth == 0 => write!(f, "{key:.MAX_PATH_BYTES$}"),
            Some((parent, Step::Key(key))) => write!(f, "{parent}.{key:.MAX_PATH_BYTES$}"),
        }
    }
}
