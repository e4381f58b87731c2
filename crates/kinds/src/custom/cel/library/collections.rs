//! Lists, maps and sets.

use std::cmp::Ordering;

use itertools::Itertools;

use super::{A, B, Fault, Meter, Outcome, Signatures, Text, Type, Val, operators, or_fail};
use crate::custom::cel::Order;
use crate::custom::cel::value::{Items, every};

pub fn declare(all: &mut Signatures) {
    use Type::*;
    let list = Type::list;
    for sized in [list(A), Type::map(A, B), String, Bytes].chunks(1) {
        all.global(&["size"], sized, Int);
        all.method(&["size"], sized, Int);
    }
    all.global(&["@in"], &[A, list(A)], Bool);
    all.global(&["@in"], &[A, Type::map(A, B)], Bool);
    all.global(&["_+_"], &[list(A), list(A)], list(A));
    all.global(&["sets.contains", "sets.equivalent", "sets.intersects"], &[list(A), list(A)], Bool);
    all.method(&["indexOf", "lastIndexOf"], &[list(A), A], Int);
    all.method(&["first", "last"], &[list(A)], Type::optional(A));
    all.method(&["unwrapOpt"], &[list(Type::optional(A))], list(A));
    all.global(&["optional.unwrap"], &[list(Type::optional(A))], list(A));
    for ordered in [Bool, Int, Uint, Double, String, Bytes, Duration, Timestamp] {
        all.method(&["isSorted"], &[list(ordered.clone())], Bool);
        all.method(&["min", "max"], &[list(ordered.clone())], ordered);
    }
    for summable in [Int, Uint, Double, Duration] {
        all.method(&["sum"], &[list(summable.clone())], summable);
    }
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], meter: &Meter) -> Outcome<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("size", [List(items)]) => Val::count(items.len()),
        ("size", [Map(entries)]) => Val::count(entries.len()),
        ("size", [String(text)]) => Val::count(text.chars().count()),
        ("size", [Bytes(bytes)]) => Val::count(bytes.len()),
        ("@in", [item, List(items)]) => Bool(items.contains(item, meter)?),
        ("@in", [key, map @ Map(_)]) => Bool(map.member(key, meter)?.is_some()),
        ("_+_", [List(a), List(b)]) => concatenate(a, b, meter)?,
        ("sets.contains", [List(a), List(b)]) => Bool(a.contains_all(b, meter)?),
        ("sets.equivalent", [List(a), List(b)]) => {
            Bool(a.contains_all(b, meter)? && b.contains_all(a, meter)?)
        }
        ("sets.intersects", [List(a), List(b)]) => {
            Bool(!every(a.iter(meter).map(|item| Ok(!b.contains(&item?, meter)?)))?)
        }
        ("indexOf", [List(items), wanted]) => position(items.iter(meter).enumerate(), wanted, meter)?,
        ("lastIndexOf", [List(items), wanted]) => {
            position(items.iter(meter).enumerate().rev(), wanted, meter)?
        }
        ("first", [List(items)]) => Val::optional(items.iter(meter).next().transpose()?),
        ("last", [List(items)]) => Val::optional(items.iter(meter).next_back().transpose()?),
        ("unwrapOpt" | "optional.unwrap", [List(items)]) => {
            let held = |item| if let Optional(inner) = item { inner.as_deref().cloned() } else { None };
            Val::list(items.iter(meter).filter_map_ok(held).try_collect()?)
        }
        ("isSorted", [List(items)]) => {
            Bool(every(items.iter(meter).tuple_windows().map(|(a, b)| Ok(order(&a?, &b?, meter)?.is_le())))?)
        }
        ("min", [List(items)]) => extreme(items, Ordering::Less, meter)?,
        ("max", [List(items)]) => extreme(items, Ordering::Greater, meter)?,
        // The compiler adds the zero of the items' type.
        ("sum", [List(items), zero]) => {
            fold(items, meter, |sum, item| operators::call("_+_", &[sum, item], meter))?
                .unwrap_or_else(|| zero.clone())
        }
        _ => return Err(Fault::NoOverload),
    })
}

/// An item that a set or a keyed list on the left already has takes the place of the one there.
fn concatenate<'a>(left: &Items<'a>, right: &Items<'a>, meter: &Meter) -> Outcome<'a> {
    let mut all: Vec<_> = left.iter(meter).try_collect()?;
    let candidates = if *left.order() == Order::Position { 0 } else { all.len() };
    'items: for item in right.iter(meter) {
        let item = item?;
        for present in &mut all[..candidates] {
            if is_same_item(left.order(), present, &item, meter)? {
                *present = item;
                continue 'items;
            }
        }
        all.push(item);
    }
    Ok(Val::list(all))
}

fn is_same_item<'a>(order: &Order, a: &Val<'a>, b: &Val<'a>, meter: &Meter) -> Result<bool, Fault> {
    meter.charge(1)?;
    let Order::Keys(keys) = order else { return a.equals(b, meter) };
    every(keys.iter().map(|key| {
        let key = Val::String(Text::Built(key.as_str().into()));
        Val::optional(a.member(&key, meter)?).equals(&Val::optional(b.member(&key, meter)?), meter)
    }))
}

fn position<'a>(
    items: impl Iterator<Item = (usize, Outcome<'a>)>,
    wanted: &Val<'a>,
    meter: &Meter,
) -> Outcome<'a> {
    for (index, item) in items {
        if item?.equals(wanted, meter)? {
            return Ok(Val::count(index));
        }
    }
    Ok(Val::Int(-1))
}

fn order<'a>(a: &Val<'a>, b: &Val<'a>, meter: &Meter) -> Result<Ordering, Fault> {
    meter.charge_bytes(a.bytes().min(b.bytes()))?;
    // A NaN is neither less nor greater than a number.
    a.compare(b).or(a.number().and(b.number()).map(|_| Ordering::Equal)).ok_or(Fault::NoOverload)
}

fn extreme<'a>(items: &Items<'a>, better: Ordering, meter: &Meter) -> Outcome<'a> {
    let best =
        fold(items, meter, |best, item| Ok(if order(&item, &best, meter)? == better { item } else { best }))?;
    or_fail(best, "an empty list has no least or greatest item")
}

fn fold<'a>(
    items: &Items<'a>,
    meter: &Meter,
    combine: impl Fn(Val<'a>, Val<'a>) -> Outcome<'a>,
) -> Result<Option<Val<'a>>, Fault> {
    items.iter(meter).try_fold(None, |so_far, item| {
        let item = item?;
        let Some(so_far) = so_far else { return Ok(Some(item)) };
        meter.charge_bytes(so_far.bytes())?;
        combine(so_far, item).map(Some)
    })
}
