//! Quantities, semantic versions, and the named formats of text.

use std::ops;

use flyball_api::Quantity;
use flyball_api::names::{self, FormatResult};
use itertools::Itertools;
use semver::Version;

use super::operators::in_range;
use super::{Fault, Meter, Outcome, Signatures, Type, Val, or_fail};
use crate::custom::formats;
use crate::formats::{prefix_of, require};

const FORMATS: &str = "dns1123Label dns1123Subdomain dns1035Label qualifiedName dns1123LabelPrefix \
    dns1123SubdomainPrefix dns1035LabelPrefix labelValue uri uuid byte date datetime";

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["isQuantity", "isSemver"], &[String], Bool);
    all.global(&["quantity"], &[String], Quantity);
    all.method(&["isInteger"], &[Quantity], Bool);
    all.method(&["asInteger"], &[Quantity], Int);
    all.global(&["sign"], &[Quantity], Int);
    all.method(&["asApproximateFloat"], &[Quantity], Double);
    all.method(&["add", "sub"], &[Quantity, Quantity], Quantity);
    all.method(&["add", "sub"], &[Quantity, Int], Quantity);
    all.global(&["isSemver"], &[String, Bool], Bool);
    all.global(&["semver"], &[String], Semver);
    all.global(&["semver"], &[String, Bool], Semver);
    all.method(&["major", "minor", "patch"], &[Semver], Int);
    for pair in [[Quantity, Quantity], [Semver, Semver]] {
        all.method(&["isLessThan", "isGreaterThan"], &pair, Bool);
        all.method(&["compareTo"], &pair, Int);
    }
    all.global(&["format.named"], &[String], Type::optional(Format));
    for format in FORMATS.split(' ') {
        all.global(&[&format!("format.{format}")], &[], Format);
    }
    all.method(&["validate"], &[Format, String], Type::optional(Type::list(String)));
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], _: &Meter) -> Outcome<'a> {
    use Val::*;
    let units = flyball_api::Quantity::from_units;
    let order = |a: &Val<'a>, b| a.compare(b).ok_or(Fault::NoOverload);
    Ok(match (name, arguments) {
        ("isQuantity", [String(text)]) => Bool(quantity(text).is_ok()),
        ("quantity", [String(text)]) => quantity(text)?,
        ("isInteger", [amount @ Quantity(..)]) => Bool(integer(amount).is_some()),
        ("asInteger", [amount @ Quantity(..)]) => {
            Int(or_fail(integer(amount), "the quantity is no integer")?)
        }
        ("sign", [Quantity(amount, _)]) => Int(amount.units().signum()),
        ("asApproximateFloat", [Quantity(amount, _)]) => Double(amount.nanos() as f64 / 1e9),
        ("add", [Quantity(a, x), Quantity(b, y)]) => sum((*a, *x), (*b, *y), ops::Add::add),
        ("sub", [Quantity(a, x), Quantity(b, y)]) => sum((*a, *x), (*b, *y), ops::Sub::sub),
        ("add", [Quantity(a, x), Int(b)]) => sum((*a, *x), (units(*b), true), ops::Add::add),
        ("sub", [Quantity(a, x), Int(b)]) => sum((*a, *x), (units(*b), true), ops::Sub::sub),
        ("isSemver", [String(text), lenient @ ..]) => Bool(version(text, lenient).is_ok()),
        ("semver", [String(text), lenient @ ..]) => Semver(version(text, lenient)?.into()),
        ("major", [Semver(version)]) => Int(in_range(version.major.try_into().ok())?),
        ("minor", [Semver(version)]) => Int(in_range(version.minor.try_into().ok())?),
        ("patch", [Semver(version)]) => Int(in_range(version.patch.try_into().ok())?),
        ("isLessThan", [a, b]) => Bool(order(a, b)?.is_lt()),
        ("isGreaterThan", [a, b]) => Bool(order(a, b)?.is_gt()),
        ("compareTo", [a, b]) => Int(order(a, b)? as i64),
        ("format.named", [String(name)]) => Val::optional(format_named(name)),
        (_, []) => name.strip_prefix("format.").and_then(format_named).ok_or(Fault::NoOverload)?,
        ("validate", [Format(format), String(text)]) => {
            Val::optional(judge(format, text).err().map(|complaint| Val::list(vec![Val::text(complaint)])))
        }
        _ => return Err(Fault::NoOverload),
    })
}

fn quantity<'a>(text: &str) -> Outcome<'a> {
    or_fail((text.trim() == text).then_some(()), "a quantity has no spaces")?;
    Ok(Val::Quantity(text.parse().map_err(Fault::because)?, is_spelt_as_integer(text)))
}

/// Kubernetes holds a quantity as digits and a power of ten, if the digits surely fit 64 bits. It is an integer if
/// that power is not negative, so `1.5k` is one, and `1000m`, `1.5Ki` and `1Pi` are not.
fn is_spelt_as_integer(text: &str) -> bool {
    let unsigned = text.trim_start_matches(['+', '-']);
    let (number, suffix) = unsigned.split_at(unsigned.find(char::is_alphabetic).unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (whole, fraction) = (whole.trim_start_matches('0').len().max(1), fraction.len());
    if let Some(step) = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|binary| *binary == suffix) {
        return fraction == 0 && whole + 3 * (step + 1) <= 14;
    }
    let step = ["", "k", "M", "G", "T", "P", "E"].iter().position(|decimal| *decimal == suffix);
    let power = step.map(|step| 3 * step as i64).or_else(|| suffix.get(1..)?.parse().ok());
    whole + fraction <= 18 && power.is_some_and(|power| power >= fraction as i64)
}

/// Each term comes with whether it is held as an integer.
fn sum<'a>(a: (Quantity, bool), b: (Quantity, bool), add: fn(Quantity, Quantity) -> Quantity) -> Val<'a> {
    Val::Quantity(add(a.0, b.0), [a, b].iter().all(|(amount, is_integer)| *is_integer || amount.is_zero()))
}

fn integer(quantity: &Val) -> Option<i64> {
    let Val::Quantity(amount, true) = quantity else { return None };
    Some(amount.units()).filter(|whole| Quantity::from_units(*whole) == *amount)
}

/// The lenient reading takes `v1.02` for `1.2.0`.
fn version(text: &str, lenient: &[Val]) -> Result<Version, Fault> {
    let padded = |part: &str| match part.trim_start_matches('0') {
        _ if part.len() <= 1 => part.to_owned(),
        digits if digits.starts_with(|c: char| c.is_ascii_digit()) => digits.to_owned(),
        rest => format!("0{rest}"),
    };
    let parsed = if matches!(lenient, [Val::Bool(true)]) {
        let parts: Vec<_> = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(padded).collect();
        Version::parse(&parts.into_iter().pad_using(3, |_| "0".into()).join("."))
    } else {
        Version::parse(text)
    };
    let version = parsed.map_err(Fault::because)?;
    let is_too_large =
        |label: &str| label.parse::<u64>().is_err() && label.bytes().all(|byte| byte.is_ascii_digit());
    let is_sound = !version.pre.split_terminator('.').any(is_too_large);
    in_range(is_sound.then_some(version))
}

fn format_named<'a>(name: &str) -> Option<Val<'a>> {
    FORMATS.split(' ').find(|known| *known == name).map(Val::Format)
}

fn judge(format: &str, text: &str) -> FormatResult {
    let name_format: crate::Format = match format.trim_end_matches("Prefix") {
        "dns1123Label" => names::dns_label,
        "dns1123Subdomain" => names::dns_subdomain,
        "dns1035Label" => names::dns_1035_label,
        "qualifiedName" => names::qualified_name,
        "labelValue" => names::label_value,
        _ => {
            return require(
                formats::of_text(format).is_some_and(|fits| fits(text)),
                "does not match the format",
            );
        }
    };
    if format.ends_with("Prefix") { prefix_of(name_format, text) } else { name_format(text) }
}
