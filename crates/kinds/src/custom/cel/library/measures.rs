//! Quantities, semantic versions, and the named formats of text.

use flyball_api::names::{self, Verdict};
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
        ("isQuantity", [String(text)]) => Bool(text.parse::<flyball_api::Quantity>().is_ok()),
        ("quantity", [String(text)]) => Quantity(text.parse().map_err(Fault::because)?),
        ("isInteger", [Quantity(amount)]) => Bool(units(amount.units()) == *amount),
        ("asInteger", [Quantity(amount)]) => Int(or_fail(
            Some(amount.units()).filter(|whole| units(*whole) == *amount),
            "the quantity is no integer",
        )?),
        ("sign", [Quantity(amount)]) => Int(amount.units().signum()),
        ("asApproximateFloat", [Quantity(amount)]) => Double(amount.nanos() as f64 / 1e9),
        ("add", [Quantity(a), Quantity(b)]) => Quantity(*a + *b),
        ("sub", [Quantity(a), Quantity(b)]) => Quantity(*a - *b),
        ("add", [Quantity(a), Int(b)]) => Quantity(*a + units(*b)),
        ("sub", [Quantity(a), Int(b)]) => Quantity(*a - units(*b)),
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

/// The lenient reading takes `v1.02` for `1.2.0`.
fn version(text: &str, lenient: &[Val]) -> Result<Version, Fault> {
    if !matches!(lenient, [Val::Bool(true)]) {
        return Version::parse(text).map_err(Fault::because);
    }
    let text = text.strip_prefix('v').unwrap_or(text);
    let (numbers, labels) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let numbers: Vec<u64> = numbers.splitn(3, '.').map(str::parse).try_collect().map_err(Fault::because)?;
    let numbers = numbers.into_iter().pad_using(3, |_| 0).join(".");
    Version::parse(&(numbers + labels)).map_err(Fault::because)
}

fn format_named<'a>(name: &str) -> Option<Val<'a>> {
    FORMATS.split(' ').find(|known| *known == name).map(Val::Format)
}

fn judge(format: &str, text: &str) -> Verdict {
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
