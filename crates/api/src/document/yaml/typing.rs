//! Gives YAML scalars the types that kubectl gives them: YAML 1.1 without dates and base 60.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::document::ErrorKind;

pub fn resolve(text: String, is_plain: bool, tag: Option<&str>) -> Result<Value, ErrorKind> {
    let Some(tag) = tag else { return if is_plain { plain(&text) } else { Ok(text.into()) } };
    let verbatim = || tag.strip_prefix("!<tag:yaml.org,2002:")?.strip_suffix('>');
    let name = tag.strip_prefix("!!").or_else(verbatim).unwrap_or_default();
    let value = match name {
        "null" => plain(&text).ok().filter(Value::is_null),
        "bool" => plain(&text).ok().filter(Value::is_boolean),
        "int" => integer(&text.replace('_', "")),
        "float" => plain(&text).ok().filter(Value::is_number),
        "binary" => return binary(&text),
        _ => Some(text.into()),
    };
    value.ok_or_else(|| ErrorKind::malformed(format_args!("the value does not fit its tag !!{name}")))
}

fn plain(text: &str) -> Result<Value, ErrorKind> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if matches!(text, ".nan" | ".NaN" | ".NAN") || matches!(sign(text).1, ".inf" | ".Inf" | ".INF") => {
            return Err(ErrorKind::malformed(format_args!(
                "{text} is not a finite number; quote it if it is text"
            )));
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first| matches!(first, '0'..='9' | '+' | '-' | '.')) || text.starts_with("._") {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| float(&text))
}

fn integer(text: &str) -> Option<Value> {
    let (sign, unsigned) = sign(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    let magnitude = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    serde_json::Number::from_i128(sign * i128::from(magnitude)).map(Value::Number)
}

/// kubectl sends `3.0` as `3`, so it may stand where an integer is expected.
fn float(text: &str) -> Option<Value> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    let is_integer = number.fract() == 0.0 && number.abs() < i64::MAX as f64;
    Some(if is_integer { (number as i64).into() } else { number.into() })
}

fn sign(text: &str) -> (i128, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn binary(text: &str) -> Result<Value, ErrorKind> {
    let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
    let bytes = bytes.map_err(|_| ErrorKind::malformed("the value does not fit its tag !!binary"))?;
    let not_text =
        "the bytes of this !!binary value are not UTF-8; leave out the tag in a field that takes base64";
    String::from_utf8(bytes).map(Value::from).map_err(|_| ErrorKind::malformed(not_text))
}
