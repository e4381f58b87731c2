//! Text, whose positions count characters, and regular expressions.

use itertools::Itertools;

use super::{Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};
use crate::formats::Pattern;
use crate::value::Items;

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

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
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
        ("replace", [String(text), String(old), String(new), max @ ..]) => {
            let count = text.matches(&**old).take(limit(max)?).count();
            budget.charge_bytes(count.saturating_mul(new.len()))?;
            Val::text(text.replacen(&**old, new, count))
        }
        ("split", [String(text), String(separator), max @ ..]) => {
            split(text, separator, limit(max)?, budget)?
        }
        ("join", [List(items)]) => join(items, "", budget)?,
        ("join", [List(items), String(separator)]) => join(items, separator, budget)?,
        ("matches", [String(text), pattern]) => Bool(charged_pattern(pattern, text, budget)?.is_match(text)),
        ("find", [String(text), pattern]) => {
            Val::text(charged_pattern(pattern, text, budget)?.find_all(text).next().unwrap_or_default())
        }
        ("findAll", [String(text), pattern, max @ ..]) => {
            let pattern = charged_pattern(pattern, text, budget)?;
            // Each search may read to the end of the text before it settles for a short match.
            let found = pattern.find_all(text).take(limit(max)?);
            pieces(found.map(|found| budget.charge_bytes(text.len()).map(|()| found)), budget)?
        }
        _ => return Err(EvalError::NoOverload),
    })
}

/// Where the character with this index starts. The end of the text counts as one.
fn offset(text: &str, index: i64) -> Result<usize, EvalError> {
    let mut starts = text.char_indices().map(|(start, _)| start).chain([text.len()]);
    or_fail(usize::try_from(index).ok().and_then(|index| starts.nth(index)), "index out of range")
}

fn position<'a>(text: &str, offset: Option<usize>) -> Val<'a> {
    offset.map_or(Val::Int(-1), |offset| Val::count(text[..offset].chars().count()))
}

/// An optional last argument, which sets no limit if it is negative.
fn limit(argument: &[Val]) -> Result<usize, EvalError> {
    match argument {
        [] => Ok(usize::MAX),
        [Val::Int(max)] => Ok(usize::try_from(*max).unwrap_or(usize::MAX)),
        _ => Err(EvalError::NoOverload),
    }
}

fn split<'a>(text: &str, separator: &str, max: usize, budget: &Budget) -> EvalResult<'a> {
    if !separator.is_empty() {
        return pieces(text.splitn(max, separator).map(Ok), budget);
    }
    let bounds = text.char_indices().map(|(start, _)| start).take(max).chain([text.len()]);
    pieces(bounds.tuple_windows().map(|(from, to)| Ok(&text[from..to])), budget)
}

fn pieces<'a, 't>(
    pieces: impl Iterator<Item = Result<&'t str, EvalError>>,
    budget: &Budget,
) -> EvalResult<'a> {
    pieces.map(|piece| budget.charge(1).and(piece).map(Val::text)).try_collect().map(Val::list)
}

fn join<'a>(items: &Items<'a>, separator: &str, budget: &Budget) -> EvalResult<'a> {
    let mut joined = String::new();
    for (index, item) in items.iter(budget).enumerate() {
        let Val::String(item) = item? else { return Err(EvalError::NoOverload) };
        budget.charge_bytes(item.len() + separator.len())?;
        joined.extend([if index == 0 { "" } else { separator }, &*item]);
    }
    Ok(Val::text(joined))
}

/// The pattern, with one search of `text` paid for.
fn charged_pattern(pattern: &Val, text: &str, budget: &Budget) -> Result<Pattern, EvalError> {
    /// Compiling costs about as much as searching this much text.
    const COMPILING: usize = 10_000;
    let (pattern, bytes) = match pattern {
        Val::Pattern(compiled) => ((*compiled).clone(), text.len()),
        Val::String(source) => match Pattern::new(source) {
            Ok(compiled) => (compiled, text.len() + COMPILING),
            Err(cause) => return budget.charge(COMPILING * 10).and(Err(EvalError::Failed(cause))),
        },
        _ => return Err(EvalError::NoOverload),
    };
    budget.charge_bytes(bytes.saturating_mul(pattern.weight()))?;
    Ok(pattern)
}
