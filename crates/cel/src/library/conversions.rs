//! From one type to another, and optionals.

use super::operators::in_range;
use super::{A, Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};

const TYPE_NAMES: &str = "null_type bool int uint double string bytes list map type optional_type \
    google.protobuf.Duration google.protobuf.Timestamp net.IP net.CIDR";

pub fn type_named(name: &str) -> Option<&'static str> {
    TYPE_NAMES.split(' ').find(|known| *known == name)
}

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["dyn"], &[A], Dyn);
    all.global(&["type"], &[A], Name);
    for (name, to, sources) in [
        ("int", Int, &[Int, Uint, Double, String, Timestamp, Duration][..]),
        ("uint", Uint, &[Int, Uint, Double, String]),
        ("double", Double, &[Int, Uint, Double, String]),
        ("bool", Bool, &[Bool, String]),
        ("bytes", Bytes, &[Bytes, String]),
        ("string", String, &[Bool, Int, Uint, Double, String, Bytes, Timestamp, Duration, Ip, Cidr]),
    ] {
        sources.chunks(1).for_each(|from| all.global(&[name], from, to.clone()));
    }
    all.global(&["optional.of", "optional.ofNonZeroValue"], &[A], Type::optional(A));
    all.global(&["optional.none"], &[], Type::optional(Dyn));
    all.method(&["hasValue"], &[Type::optional(A)], Bool);
    all.method(&["value"], &[Type::optional(A)], A);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], _: &Budget) -> EvalResult<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("dyn", [same])
        | ("bool", [same @ Bool(_)])
        | ("bytes", [same @ Bytes(_)])
        | ("string", [same @ String(_)]) => same.clone(),
        ("type", [value]) => Name(type_name(value)),
        ("int", [value]) => Int(in_range(whole(value)?.try_into().ok())?),
        ("uint", [String(text)]) if text.starts_with(['+', '-']) => {
            return Err(EvalError::because("a uint has no sign"));
        }
        ("uint", [Double(number)]) if *number < 0.0 => in_range(None)?,
        ("uint", [value]) => Uint(in_range(whole(value)?.try_into().ok())?),
        ("double", [String(text)]) => {
            let number: f64 = text.parse().map_err(EvalError::because)?;
            Double(in_range(Some(number).filter(|_| number.is_finite() || !text.contains(char::is_numeric)))?)
        }
        ("double", [value]) => Double(value.number().ok_or(EvalError::NoOverload)?),
        ("bool", [String(text)]) => match &**text {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => Bool(true),
            "0" | "f" | "F" | "false" | "False" | "FALSE" => Bool(false),
            _ => return Err(EvalError::because("the text is not a bool")),
        },
        ("bytes", [String(text)]) => Bytes(text.as_bytes().into()),
        ("string", [value]) => Val::text(to_text(value)?),
        ("optional.of", [value]) => Val::optional(Some(value.clone())),
        ("optional.ofNonZeroValue", [value]) => Val::optional((!is_zero(value)).then(|| value.clone())),
        ("optional.none", []) => Optional(None),
        ("hasValue", [Optional(inner)]) => Bool(inner.is_some()),
        ("value", [Optional(inner)]) => or_fail(inner.as_deref(), "optional.none() dereference")?.clone(),
        _ => return Err(EvalError::NoOverload),
    })
}

fn whole(value: &Val) -> Result<i128, EvalError> {
    match value {
        Val::Int(number) => Ok((*number).into()),
        Val::Uint(number) => Ok((*number).into()),
        Val::Double(number) => {
            in_range((number.is_finite() && *number > i64::MIN as f64).then_some(*number as i128))
        }
        Val::String(text) => text.parse().map_err(EvalError::because),
        Val::Timestamp(time) => Ok(time.since_epoch.as_nanos().div_euclid(1_000_000_000)),
        Val::Duration(duration) => Ok(duration.as_nanos()),
        _ => Err(EvalError::NoOverload),
    }
}

/// The text of a value that has no members.
pub fn to_text(value: &Val) -> Result<String, EvalError> {
    Ok(match value {
        Val::Null => "null".to_owned(),
        Val::Bool(flag) => flag.to_string(),
        Val::Int(number) => number.to_string(),
        Val::Uint(number) => number.to_string(),
        Val::Double(number) => double_to_text(*number),
        Val::String(text) => text.to_string(),
        Val::Bytes(bytes) => str::from_utf8(bytes).map_err(EvalError::because)?.to_owned(),
        Val::Timestamp(time) => time.to_string(),
        Val::Duration(duration) => format!("{}s", duration.as_secs_f64()),
        Val::Name(name) => (*name).to_owned(),
        Val::Ip(address) => address.to_string(),
        Val::Cidr(network) => network.to_string(),
        _ => return Err(EvalError::NoOverload),
    })
}

/// As Go's `%g` does.
fn double_to_text(number: f64) -> String {
    if number.is_infinite() {
        return if number > 0.0 { "+Inf" } else { "-Inf" }.to_owned();
    }
    let scientific = format!("{number:e}");
    match split_exponent(&scientific) {
        Some((digits, exponent)) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}

pub fn split_exponent(scientific: &str) -> Option<(&str, i32)> {
    let (digits, exponent) = scientific.split_once('e')?;
    Some((digits, exponent.parse().ok()?))
}

fn type_name(value: &Val) -> &'static str {
    match value {
        Val::Null => "null_type",
        Val::Bool(_) => "bool",
        Val::Int(_) => "int",
        Val::Uint(_) => "uint",
        Val::Double(_) => "double",
        Val::String(_) | Val::Pattern(_) => "string",
        Val::Bytes(_) => "bytes",
        Val::Duration(_) => "google.protobuf.Duration",
        Val::Timestamp(_) => "google.protobuf.Timestamp",
        Val::Name(_) => "type",
        Val::Url(_) => "kubernetes.URL",
        Val::Ip(_) => "net.IP",
        Val::Cidr(_) => "net.CIDR",
        Val::Quantity(..) => "kubernetes.Quantity",
        Val::Semver(_) => "kubernetes.Semver",
        Val::Format(_) => "kubernetes.NamedFormat",
        Val::List(_) => "list",
        Val::Map(_) => "map",
        Val::Optional(_) => "optional_type",
        Val::Object(..) => "object",
        Val::Opaque(name, _) => name,
    }
}

fn is_zero(value: &Val) -> bool {
    match value {
        Val::Null => true,
        Val::Bool(flag) => !flag,
        Val::String(_) | Val::Bytes(_) => value.bytes() == 0,
        Val::Duration(duration) => duration.is_zero(),
        Val::List(items) => items.len() == 0,
        Val::Map(entries) => entries.len() == 0,
        other => other.number() == Some(0.0),
    }
}
