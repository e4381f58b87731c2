//! A v2 document as gnostic's message `openapi.v2.Document`, which is the only form that client-go asks for.
//!
//! Each message is a table from the document's keys to field numbers.

use prost::encoding::{self, WireType, encode_key, encode_varint};
use serde_json::Value;

/// What is written for one value of the document.
#[derive(Clone, Copy)]
enum Field {
    Text(u32),
    Flag(u32),
    Integer(u32),
    Double(u32),
    /// Any value, as YAML.
    Any(u32),
    /// The field once for each item of a list.
    Each(&'static Field),
    /// A message of the one field.
    Within(u32, &'static Field),
    /// A message with the fields that the function gives for the object's keys.
    Object(u32, fn(&str) -> Option<Field>),
    /// For each key of an object, a message of that name and of the value, which is its field 2.
    Named(u32, &'static Field),
    /// The entry of an object whose key starts with `x-`.
    Extension(u32),
    OneOf(fn(&Value) -> Field),
}

use Field::{Any, Double, Each, Extension, Flag, Integer, Named, Object, OneOf, Text, Within};

pub fn encode(document: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_fields(document_field, document, &mut bytes);
    bytes
}

fn document_field(key: &str) -> Option<Field> {
    Some(match key {
        "swagger" => Text(1),
        "info" => Object(2, info_field),
        "paths" => Within(8, &Named(2, &Object(2, path_field))),
        "definitions" => Within(9, &Named(1, &Object(2, schema_field))),
        _ => return None,
    })
}

fn info_field(key: &str) -> Option<Field> {
    Some(match key {
        "title" => Text(1),
        "version" => Text(2),
        _ => return None,
    })
}

fn path_field(key: &str) -> Option<Field> {
    Some(match key {
        "get" => Object(2, operation_field),
        "put" => Object(3, operation_field),
        "post" => Object(4, operation_field),
        "delete" => Object(5, operation_field),
        "patch" => Object(8, operation_field),
        "parameters" => Each(&Within(9, &PARAMETER)),
        _ => return None,
    })
}

fn operation_field(key: &str) -> Option<Field> {
    Some(match key {
        "produces" => Each(&Text(6)),
        "consumes" => Each(&Text(7)),
        "parameters" => Each(&Within(8, &PARAMETER)),
        "responses" => Within(9, &Named(1, &Within(2, &Object(1, response_field)))),
        _ => Extension(13),
    })
}

const PARAMETER: Field = Within(
    1,
    &OneOf(|parameter| match parameter["in"].as_str() {
        Some("body") => Object(1, body_field),
        Some("query") => Within(2, &Object(3, |key| parameter_field(key, 6))),
        _ => Within(2, &Object(4, |key| parameter_field(key, 5))),
    }),
);

fn body_field(key: &str) -> Option<Field> {
    Some(match key {
        "name" => Text(2),
        "in" => Text(3),
        "required" => Flag(4),
        "schema" => Object(5, schema_field),
        _ => return None,
    })
}

fn parameter_field(key: &str, number_of_type: u32) -> Option<Field> {
    Some(match key {
        "required" => Flag(1),
        "in" => Text(2),
        "name" => Text(4),
        "type" => Text(number_of_type),
        _ => return None,
    })
}

fn response_field(key: &str) -> Option<Field> {
    Some(match key {
        "description" => Text(1),
        "schema" => Within(2, &Object(1, schema_field)),
        _ => return None,
    })
}

fn schema_field(key: &str) -> Option<Field> {
    Some(match key {
        "$ref" => Text(1),
        "format" => Text(2),
        "title" => Text(3),
        "description" => Text(4),
        "multipleOf" => Double(6),
        "maximum" => Double(7),
        "exclusiveMaximum" => Flag(8),
        "minimum" => Double(9),
        "exclusiveMinimum" => Flag(10),
        "maxLength" => Integer(11),
        "minLength" => Integer(12),
        "pattern" => Text(13),
        "maxItems" => Integer(14),
        "minItems" => Integer(15),
        "uniqueItems" => Flag(16),
        "maxProperties" => Integer(17),
        "minProperties" => Integer(18),
        "required" => Each(&Text(19)),
        "enum" => Each(&Any(20)),
        "additionalProperties" => {
            Within(21, &OneOf(|value| if value.is_boolean() { Flag(2) } else { Object(1, schema_field) }))
        }
        "type" => Within(22, &Text(1)),
        "items" => Within(23, &Object(1, schema_field)),
        "properties" => Within(25, &Named(1, &Object(2, schema_field))),
        "example" => Any(30),
        _ => Extension(31),
    })
}

fn write_fields(field_of: fn(&str) -> Option<Field>, object: &Value, out: &mut Vec<u8>) {
    for (key, value) in object.as_object().into_iter().flatten() {
        match field_of(key) {
            Some(Extension(number)) if key.starts_with("x-") => write_named(number, key, Any(2), value, out),
            Some(field) => write(field, value, out),
            None => {}
        }
    }
}

fn write(field: Field, value: &Value, out: &mut Vec<u8>) {
    match (field, value) {
        (Text(number), Value::String(text)) => encoding::string::encode(number, text, out),
        (Flag(number), Value::Bool(flag)) => encoding::bool::encode(number, flag, out),
        (Integer(number), _) => value.as_i64().iter().for_each(|it| encoding::int64::encode(number, it, out)),
        (Double(number), _) => value.as_f64().iter().for_each(|it| encoding::double::encode(number, it, out)),
        // JSON is YAML.
        (Any(number), _) => write(Within(number, &Text(2)), &value.to_string().into(), out),
        (Each(field), Value::Array(items)) => items.iter().for_each(|item| write(*field, item, out)),
        (Within(number, field), _) => write_message(number, out, &|out| write(*field, value, out)),
        (Object(number, field_of), _) => {
            write_message(number, out, &|out| write_fields(field_of, value, out))
        }
        (Named(number, field), Value::Object(entries)) => {
            entries.iter().for_each(|(name, value)| write_named(number, name, *field, value, out));
        }
        (OneOf(choose), _) => write(choose(value), value, out),
        _ => {}
    }
}

fn write_named(number: u32, name: &String, field: Field, value: &Value, out: &mut Vec<u8>) {
    write_message(number, out, &|out| {
        encoding::string::encode(1, name, out);
        write(field, value, out);
    });
}

fn write_message(number: u32, out: &mut Vec<u8>, fill: &dyn Fn(&mut Vec<u8>)) {
    let mut message = Vec::new();
    fill(&mut message);
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(message.len() as u64, out);
    out.append(&mut message);
}
