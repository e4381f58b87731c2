//! Lists, maps and sets.

use std::cmp::Ordering;

use itertools::Itertools;

use super::{A, B, Budget, EvalError, EvalResult, Signatures, Text, Type, Val, operators, or_fail};
use crate::ListType;
use crate::value::{Items, every};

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

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("size", [List(items)]) => Val::count(items.len()),
        ("size", [Map(entries)]) => Val::count(entries.len()),
        ("size", [String(text)]) => Val::count(text.chars().count()),
        ("size", [Bytes(bytes)]) => Val::count(bytes.len()),
        ("@in", [item, List(items)]) => Bool(items.contains(item, budget)?),
        ("@in", [key, map @ Map(_)]) => Bool(map.member(key, budget)?.is_some()),
        ("_+_", [List(a), List(b)]) => concatenate(a, b, budget)?,
        ("sets.contains", [List(a), List(b)]) => Bool(a.contains_all(b, budget)?),
        ("sets.equivalent", [List(a), List(b)]) => {
            Bool(a.contains_all(b, budget)? && b.contains_all(a, budget)?)
        }
        ("sets.intersects", [List(a), List(b)]) => {
            Bool(!every(a.iter(budget).map(|item| Ok(!b.contains(&item?, budget)?)))?)
        }
        ("indexOf", [List(items), wanted]) => position(items.iter(budget).enumerate(), wanted, budget)?,
        ("lastIndexOf", [List(items), wanted]) => {
            position(items.iter(budget).enumerate().rev(), wanted, budget)?
        }
        ("first", [List(items)]) => Val::optional(items.iter(budget).next().transpose()?),
        ("last", [List(items)]) => Val::optional(items.iter(budget).next_back().transpose()?),
        ("unwrapOpt" | "optional.unwrap", [List(items)]) => {
            let held = |item| if let Optional(inner) = item { inner.as_deref().cloned() } else { None };
            Val::list(items.iter(budget).filter_map_ok(held).try_collect()?)
        }
        ("isSorted", [List(items)]) => Bool(every(
            items.iter(budget).tuple_windows().map(|(a, b)| Ok(order(&a?, &b?, budget)?.is_le())),
        )?),
        ("min", [List(items)]) => extreme(items, Ordering::Less, budget)?,
        ("max", [List(items)]) => extreme(items, Ordering::Greater, budget)?,
        // The compiler adds the zero of the items' type.
        ("sum", [List(items), zero]) => {
            fold(items, budget, |sum, item| operators::call("_+_", &[sum, item], budget))?
                .unwrap_or_else(|| zero.clone())
        }
        _ => return Err(EvalError::NoOverload),
    })
}

/// An item that a set or a keyed list on the left already has replaces the one there.
fn concatenate<'a>(left: &Items<'a>, right: &Items<'a>, budget: &Budget) -> EvalResult<'a> {
    let mut all: Vec<_> = left.iter(budget).try_collect()?;
    let candidates = if *left.list_type() == ListType::Atomic { 0 } else { all.len() };
    'items: for item in right.iter(budget) {
        let item = item?;
        for present in &mut all[..candidates] {
            if is_same_item(left.list_type(), present, &item, budget)? {
                *present = item;
                continue 'items;
            }
        }
        all.push(item);
    }
    Ok(Val::list(all))
}

fn is_same_item<'a>(
    list_type: &ListType,
    a: &Val<'a>,
    b: &Val<'a>,
    budget: &Budget,
) -> Result<bool, EvalError> {
    budget.charge(1)?;
    let ListType::Map(keys) = list_type else { return a.equals(b, budget) };
    every(keys.iter().map(|key| {
        let key = Val::String(Text::Built(key.as_str().into()));
        Val::optional(a.member(&key, budget)?).equals(&Val::optional(b.member(&key, budget)?), budget)
    }))
}

fn position<'a>(
    items: impl Iterator<Item = (usize, EvalResult<'a>)>,
    wanted: &Val<'a>,
    budget: &Budget,
) -> EvalResult<'a> {
    for (index, item) in items {
        if item?.equals(wanted, budget)? {
            return Ok(Val::count(index));
        }
    }
    Ok(Val::Int(-1))
}

fn order<'a>(a: &Val<'a>, b: &Val<'a>, budget: &Budget) -> Result<Ordering, EvalError> {
    budget.charge_bytes(a.bytes().min(b.bytes()))?;
    // A NaN is neither less nor greater than a number.
    a.compare(b).or(a.number().and(b.number()).map(|_| Ordering::Equal)).ok_or(EvalError::NoOverload)
}

fn extreme<'a>(items: &Items<'a>, better: Ordering, budget: &Budget) -> EvalResult<'a> {
    let best = fold(items, budget, |best, item| {
        Ok(if order(&item, &best, budget)? == better { item } else { best })
    })?;
    or_fail(best, "an empty list has no least or greatest item")
}

fn fold<'a>(
    items: &Items<'a>,
    budget: &Budget,
    combine: impl Fn(Val<'a>, Val<'a>) -> EvalResult<'a>,
) -> Result<Option<Val<'a>>, EvalError> {
    items.iter(budget).try_fold(None, |so_far, item| {
        let item = item?;
        let Some(so_far) = so_far else { return Ok(Some(item)) };
        budget.charge_bytes(so_far.bytes())?;
        combine(so_far, item).map(Some)
    })
}
