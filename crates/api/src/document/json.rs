//! Builds values from `serde_json`'s parser, whose own `Value` hides repeated keys.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, Map, Value};

use super::{Document, DocumentError, ErrorKind, Path, RepeatedKey, Step};

pub fn read(text: &str) -> Result<Document, DocumentError> {
    read_from_line(text, 1)
}

pub fn read_all(text: &str) -> Result<Vec<Document>, DocumentError> {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut documents, mut start, mut line) = (Vec::new(), 0, 1);
    while let Some(value) = values.next() {
        value.map_err(|error| error_kind(&error).at(error.line()))?;
        let source = &text[start..values.byte_offset()];
        documents.push(read_from_line(source, line)?);
        start += source.len();
        line += source.matches('\n').count();
    }
    Ok(documents)
}

fn read_from_line(text: &str, first_line: usize) -> Result<Document, DocumentError> {
    let (mut parser, mut repeated) = (Deserializer::from_str(text), Vec::new());
    let value = Builder { path: Path::ROOT, repeated: &mut repeated }
        .deserialize(&mut parser)
        .and_then(|value| parser.end().map(|()| value))
        .map_err(|error| error_kind(&error).at(first_line + error.line().saturating_sub(1)))?;
    let blank_lines = text.bytes().take_while(u8::is_ascii_whitespace).filter(|&byte| byte == b'\n').count();
    Ok(Document { value, line: first_line + blank_lines, repeated })
}

fn error_kind(error: &serde_json::Error) -> ErrorKind {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    ErrorKind::malformed(format_args!("{cause} (column {})", error.column()))
}

struct Builder<'a> {
    path: Path<'a>,
    repeated: &'a mut Vec<RepeatedKey>,
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        self.path.check_depth(1).map_err(de::Error::custom)?;
        let mut items = Vec::new();
        loop {
            let path = self.path.child(Step::Index(items.len()));
            match source.next_element_seed(Builder { path, repeated: self.repeated })? {
                Some(item) => items.push(item),
                None => return Ok(items.into()),
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        self.path.check_depth(1).map_err(de::Error::custom)?;
        let mut map = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let path = self.path.child(Step::Key(&key));
            let value = source.next_value_seed(Builder { path, repeated: self.repeated })?;
            self.path.insert(&mut map, (key, value), None, self.repeated).map_err(de::Error::custom)?;
        }
        Ok(map.into())
    }
}
