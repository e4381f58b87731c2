//! Checks scalars as Go's decoder does, and rewrites them as its encoder would.
//!
//! A mismatch names the type that was found but never the value, which may be a secret.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD};
use flyball_api::Quantity;
use jiff::Timestamp;
use serde_json::Value;

use crate::schema::Form;

/// The instant that stands for "no time" in Go: the start of the year 1.
const GO_ZERO_TIME: Timestamp = Timestamp::constant(-62_135_596_800, 0);

const GO_BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

pub fn conform(form: Form, value: &mut Value) -> Result<(), String> {
    drop_zero_fraction(value);
    match (form, &*value) {
        (Form::Bool, Value::Bool(_)) | (Form::Double, Value::Number(_)) => {}
        (Form::String | Form::IntOrString, Value::String(_)) => {}
        (Form::Int64, Value::Number(number)) if number.is_i64() => {}
        (Form::Int32 | Form::IntOrString, Value::Number(number))
            if number.as_i64().is_some_and(|number| i32::try_from(number).is_ok()) => {}
        (Form::Quantity, Value::String(text)) => *value = quantity(text.trim())?,
        (Form::Quantity, Value::Number(number)) => *value = quantity(&number.to_string())?,
        (Form::Time | Form::MicroTime, Value::String(text)) => {
            *value = time(form, text).ok_or_else(|| format!("expected {}", expectation(form)))?;
        }
        (Form::Bytes, _) => *value = STANDARD.encode(bytes(value).ok_or("expected base64 text")?).into(),
        _ => return Err(mismatch(expectation(form), value)),
    }
    Ok(())
}

/// Go writes the float 2.0 as `2`.
pub fn drop_zero_fraction(value: &mut Value) {
    const MAX_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    if value.is_f64()
        && let Some(float) =
            value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < MAX_EXACT_FLOAT)
    {
        *value = (float as i64).into();
    }
}

pub fn mismatch(expected: &str, found: &Value) -> String {
    let found = match found {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    };
    format!("expected {expected}, found {found}")
}

fn expectation(form: Form) -> &'static str {
    match form {
        Form::Bool => "a boolean",
        Form::Double => "a number",
        Form::Int32 => "a whole number of 32 bits",
        Form::Int64 => "a whole number of 64 bits",
        Form::Bytes | Form::String => "a string",
        Form::IntOrString => "a string or a whole number of 32 bits",
        Form::Quantity => "a quantity",
        Form::Time => "a time such as 2025-01-31T12:00:00Z",
        Form::MicroTime => "a time such as 2025-01-31T12:00:00.000000Z",
        Form::List => "a list",
        Form::Map | Form::Struct | Form::Union | Form::Raw | Form::Custom => "an object",
    }
}

fn quantity(text: &str) -> Result<Value, String> {
    text.parse::<Quantity>().map(|quantity| quantity.to_string().into()).map_err(|error| error.to_string())
}

fn bytes(value: &Value) -> Option<Vec<u8>> {
    match value {
        Value::String(text) => GO_BASE64.decode(text.replace(['\r', '\n'], "")).ok(),
        Value::Array(items) => items.iter().map(|item| item.as_u64()?.try_into().ok()).collect(),
        _ => None,
    }
}

fn time(form: Form, text: &str) -> Option<Value> {
    // jiff reads all of ISO 8601, so hold the text to RFC 3339 first.
    let after_seconds = strip_pattern(text, "0000-00-00T00:00:00")?;
    let zone = after_seconds
        .strip_prefix('.')
        .map_or(after_seconds, |fraction| fraction.trim_start_matches(|digit: char| digit.is_ascii_digit()));
    let zone_fits = ["Z", "+00:00", "-00:00"].iter().any(|pattern| strip_pattern(zone, pattern) == Some(""));
    let fraction_fits = form == Form::Time || strip_pattern(after_seconds, ".000000") == Some(zone);
    if !(zone_fits && fraction_fits) {
        return None;
    }
    write_time(form, text.parse().ok()?)
}

/// The JSON of a `Time` or `MicroTime`, unless the year is negative.
pub fn write_time(form: Form, time: Timestamp) -> Option<Value> {
    let text = if form == Form::MicroTime { format!("{time:.6}") } else { format!("{time:.0}") };
    let is_zero = time >= GO_ZERO_TIME && time.duration_since(GO_ZERO_TIME).as_secs() == 0;
    (!text.starts_with('-')).then(|| if is_zero { Value::Null } else { text.into() })
}

/// What follows `pattern` at the start of `text`, where `0` stands for any digit.
fn strip_pattern<'a>(text: &'a str, pattern: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(pattern.len())?;
    let fits = |(found, wanted): (u8, u8)| found == wanted || (wanted == b'0' && found.is_ascii_digit());
    head.bytes().zip(pattern.bytes()).all(fits).then_some(rest)
}
