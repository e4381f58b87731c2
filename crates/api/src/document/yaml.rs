//! Builds values from the events of `serde-saphyr`'s parser, because its serde layer types scalars,
//! merges maps and treats repeated keys differently from kubectl.

use std::{
    collections::{HashMap, HashSet},
    mem,
};

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, options};

use super::{Document, DocumentError, Fault, Place, RepeatedKey, Step, scalar};

/// Anchors and aliases may copy this many bytes, and `COPIES_PER_BYTE` more for each byte of text.
const COPY_ALLOWANCE: usize = 8 << 20;
const COPIES_PER_BYTE: usize = 4;

pub fn read(text: &str) -> Result<Vec<Document>, DocumentError> {
    let mut reader = Reader {
        events: Parser::new_from_str_with_options(text, options! { emit_comments: false }),
        line: 1,
        anchors: HashMap::new(),
        allowance: text.len().saturating_mul(COPIES_PER_BYTE).saturating_add(COPY_ALLOWANCE),
        repeated: Vec::new(),
    };
    reader.documents().map_err(|fault| fault.at(reader.line))
}

struct Reader<'text> {
    events: Parser<'text, StrInput<'text>>,
    /// The line of the latest event.
    line: usize,
    anchors: HashMap<usize, Value>,
    /// How many more bytes may be copied.
    allowance: usize,
    repeated: Vec<RepeatedKey>,
}

impl<'text> Reader<'text> {
    fn documents(&mut self) -> Result<Vec<Document>, Fault> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(documents),
                event if event.is_node() => {
                    let line = self.line;
                    let value = self.value(&event, Place::ROOT)?;
                    if !value.is_null() {
                        documents.push(Document { value, line, repeated: mem::take(&mut self.repeated) });
                    }
                }
                _ => self.anchors.clear(),
            }
        }
    }

    fn next(&mut self) -> Result<Event<'text>, Fault> {
        match self.events.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(Fault::malformed(format_args!("{} (column {})", error.info(), error.marker().col() + 1)))
            }
            None => Err(Fault::malformed("the text ends too early")),
        }
    }

    /// Reads the value that `opening` begins.
    fn value(&mut self, opening: &Event<'text>, place: Place<'_>) -> Result<Value, Fault> {
        let value = match opening {
            Event::Scalar { value, style, tag, .. } => scalar::resolve(value, *style, tag.as_deref())?,
            Event::SequenceStart { .. } => self.sequence(place)?,
            Event::MappingStart { .. } => self.mapping(place)?,
            Event::Alias { anchor_id, .. } => {
                let anchored = self.anchors.get(anchor_id);
                let anchored =
                    anchored.ok_or_else(|| Fault::malformed("an anchored value contains itself"))?;
                place.admit(charge(anchored, &mut self.allowance)?)?;
                anchored.clone()
            }
            _ => return Err(Fault::malformed("expected a value")),
        };
        if let Some(anchor) = opening.anchor_id() {
            charge(&value, &mut self.allowance)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn sequence(&mut self, place: Place<'_>) -> Result<Value, Fault> {
        place.admit(1)?;
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.value(&event, place.child(Step::Index(items.len())))?),
            }
        }
    }

    fn mapping(&mut self, place: Place<'_>) -> Result<Value, Fault> {
        place.admit(1)?;
        let (mut map, mut merged) = (Map::new(), HashSet::new());
        loop {
            let event = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(map.into());
            }
            let key = key_text(self.value(&event, place.child(Step::Key("?")))?)?;
            let opening = self.next()?;
            let value = self.value(&opening, place.child(Step::Key(&key)))?;
            if matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. }))) {
                for (key, value) in entries_to_merge(value)? {
                    merged.insert(key.clone());
                    map.insert(key, value);
                }
            } else if merged.remove(&key) {
                map.insert(key, value);
            } else {
                place.insert(&mut map, (key, value), &mut self.repeated)?;
            }
        }
    }
}

fn key_text(key: Value) -> Result<String, Fault> {
    match key {
        Value::String(text) => Ok(text),
        Value::Bool(_) | Value::Number(_) => Ok(key.to_string()),
        Value::Null => Err(Fault::malformed("a key cannot be null; quote it if it is text")),
        _ => Err(Fault::malformed(
            "a key cannot be a list or a map; is this a template that was not filled in?",
        )),
    }
}

/// What `<<` brings in, ordered so that the earlier of two maps has the last word.
fn entries_to_merge(value: Value) -> Result<Vec<(String, Value)>, Fault> {
    let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
    let mut entries = Vec::new();
    for source in sources.into_iter().rev() {
        let Value::Object(map) = source else {
            return Err(Fault::malformed("the merge key << takes a map or a list of maps"));
        };
        entries.extend(map);
    }
    Ok(entries)
}

/// Takes the size of a copy of `value` from the allowance, and returns how many levels it has.
fn charge(value: &Value, allowance: &mut usize) -> Result<usize, Fault> {
    let text_bytes = match value {
        Value::String(text) => text.len(),
        Value::Object(map) => map.keys().map(|key| size_of::<String>() + key.len()).sum(),
        _ => 0,
    };
    *allowance = allowance.checked_sub(size_of::<Value>() + text_bytes).ok_or(Fault::TooManyAliases)?;
    let taller = |height: usize, child| Ok(height.max(1 + charge(child, allowance)?));
    match value {
        Value::Array(items) => items.iter().try_fold(1, taller),
        Value::Object(map) => map.values().try_fold(1, taller),
        _ => Ok(0),
    }
}
