//! Text, whose positions count characters, and regular expressions.

use itertools::Itertools;

use super::{Fault, Meter, Outcome, Signatures, Type, Val, or_fail};
use crate::custom::cel::value::Items;
use crate::custom::pattern::Pattern;

pub fn declare(all: &mut Signatures) {
    use Type::*;
    let strings = || Type::list(String);
    all.method(&["contains", "startsWith", "endsWith", "matches"], &[String, String], Bool);
    all.global(&["matches"], &[String, String], Bool);
    all.method(&["lowerAscii", "upperAscii", "trim"], &[String], String);
    all.method(&["charAt", "substring"], &[String, Int], String);
    all.method(&["substring"], &[String, Int, Int], String);
    all.method(&["indexOf", "lastIndexOf"], &[String, String], Int);
    all.method(&["indexOf", "lastIndexOf"], &[String, String, Int], Int);
    all.method(&["replace"], &[String, String, String], String);
    all.method(&["replace"], &[String, String, String, Int], String);
    all.method(&["find"], &[String, String], String);
    all.method(&["split", "findAll"], &[String, String], strings());
    all.method(&["split", "findAll"], &[String, String, Int], strings());
    all.method(&["join"], &[strings()], String);
    all.method(&["join"], &[strings(), String], String);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], meter: &Meter) -> Outcome<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("contains", [String(text), String(part)]) => Bool(text.contains(&**part)),
        ("startsWith", [String(text), String(part)]) => Bool(text.starts_with(&**part)),
        ("endsWith", [String(text), String(part)]) => Bool(text.ends_with(&**part)),
        ("lowerAscii", [String(text)]) => Val::text(text.to_ascii_lowercase()),
        ("upperAscii", [String(text)]) => Val::text(text.to_ascii_uppercase()),
        ("trim", [String(text)]) => Val::text(text.trim()),
        ("charAt", [String(text), Int(at)]) => Val::text(text[offset(text, *at)?..].chars().take(1).join("")),
        ("substring", [String(text), Int(from)]) => Val::text(&text[offset(text, *from)?..]),
        ("substring", [String(text), Int(from), Int(to)]) => {
            Val::text(or_fail(text.get(offset(text, *from)?..offset(text, *to)?), "invalid substring range")?)
        }
        ("indexOf", [String(text), String(part)]) => position(text, text.find(&**part)),
        ("indexOf" | "lastIndexOf", [String(_), String(part), Int(from)]) if part.is_empty() => Int(*from),
        ("indexOf" | "lastIndexOf", [String(text), String(_), Int(from)])
            if *from >= text.chars().count() as i64 =>
        {
            Int(-1)
        }
        ("indexOf", [String(text), String(part), Int(from)]) => {
            let from = offset(text, *from)?;
            position(text, text[from..].find(&**part).map(|found| from + found))
        }
        ("lastIndexOf", [String(text), String(part)]) => position(text, text.rfind(&**part)),
        ("lastIndexOf", [String(text), String(part), Int(from)]) => {
            let end = text.floor_char_boundary(offset(text, *from)? + part.len());
            position(text, text[..end].rfind(&**part))
        }
        ("replace", [String(text), String(old), String(new), most @ ..]) => {
            let count = text.matches(&**old).take(limit(most)?).count();
            meter.charge_bytes(count.saturating_mul(new.len()))?;
            Val::text(text.replacen(&**old, new, count))
        }
        ("split", [String(text), String(separator), most @ ..]) => {
            split(text, separator, limit(most)?, meter)?
        }
        ("join", [List(items)]) => join(items, "", meter)?,
        ("join", [List(items), String(separator)]) => join(items, separator, meter)?,
        ("matches", [String(text), pattern]) => Bool(searcher(pattern, text, meter)?.is_match(text)),
        ("find", [String(text), pattern]) => {
            Val::text(searcher(pattern, text, meter)?.find_all(text).next().unwrap_or_default())
        }
        ("findAll", [String(text), pattern, most @ ..]) => {
            let pattern = searcher(pattern, text, meter)?;
            // Each search may read to the end of the text before it settles for a short match.
            let found = pattern.find_all(text).take(limit(most)?);
            pieces(found.map(|found| meter.charge_bytes(text.len()).map(|()| found)), meter)?
        }
        _ => return Err(Fault::NoOverload),
    })
}

/// Where the character with this index starts. The end of the text counts as one.
fn offset(text: &str, index: i64) -> Result<usize, Fault> {
    let mut starts = text.char_indices().map(|(start, _)| start).chain([text.len()]);
    or_fail(usize::try_from(index).ok().and_then(|index| starts.nth(index)), "index out of range")
}

fn position<'a>(text: &str, offset: Option<usize>) -> Val<'a> {
    offset.map_or(Val::Int(-1), |offset| Val::count(text[..offset].chars().count()))
}

/// An optional last argument, which sets no limit if it is negative.
fn limit(argument: &[Val]) -> Result<usize, Fault> {
    match argument {
        [] => Ok(usize::MAX),
        [Val::Int(most)] => Ok(usize::try_from(*most).unwrap_or(usize::MAX)),
        _ => Err(Fault::NoOverload),
    }
}

fn split<'a>(text: &str, separator: &str, most: usize, meter: &Meter) -> Outcome<'a> {
    if !separator.is_empty() {
        return pieces(text.splitn(most, separator).map(Ok), meter);
    }
    let bounds = text.char_indices().map(|(start, _)| start).take(most).chain([text.len()]);
    pieces(bounds.tuple_windows().map(|(from, to)| Ok(&text[from..to])), meter)
}

fn pieces<'a, 't>(pieces: impl Iterator<Item = Result<&'t str, Fault>>, meter: &Meter) -> Outcome<'a> {
    pieces.map(|piece| meter.charge(1).and(piece).map(Val::text)).try_collect().map(Val::list)
}

fn join<'a>(items: &Items<'a>, separator: &str, meter: &Meter) -> Outcome<'a> {
    let mut joined = String::new();
    for (index, item) in items.iter(meter).enumerate() {
        let Val::String(item) = item? else { return Err(Fault::NoOverload) };
        meter.charge_bytes(item.len() + separator.len())?;
        joined.extend([if index == 0 { "" } else { separator }, &*item]);
    }
    Ok(Val::text(joined))
}

/// The pattern, with one search of `text` paid for.
fn searcher(pattern: &Val, text: &str, meter: &Meter) -> Result<Pattern, Fault> {
    /// Compiling costs about as much as searching this much text.
    const COMPILING: usize = 10_000;
    let (pattern, bytes) = match pattern {
        Val::Pattern(compiled) => ((*compiled).clone(), text.len()),
        Val::String(source) => match Pattern::new(source) {
            Ok(compiled) => (compiled, text.len() + COMPILING),
            Err(cause) => return meter.charge(COMPILING * 10).and(Err(Fault::Failed(cause))),
        },
        _ => return Err(Fault::NoOverload),
    };
    meter.charge_bytes(bytes.saturating_mul(pattern.weight()))?;
    Ok(pattern)
}
