//! Quantities, and the comparisons that they share with semantic versions.

use std::ops;

use flyball_api::Quantity;

use super::{Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["isQuantity"], &[String], Bool);
    all.global(&["quantity"], &[String], Quantity);
    all.method(&["isInteger"], &[Quantity], Bool);
    all.method(&["asInteger"], &[Quantity], Int);
    all.global(&["sign"], &[Quantity], Int);
    all.method(&["asApproximateFloat"], &[Quantity], Double);
    all.method(&["add", "sub"], &[Quantity, Quantity], Quantity);
    all.method(&["add", "sub"], &[Quantity, Int], Quantity);
    for pair in [[Quantity, Quantity], [Semver, Semver]] {
        all.method(&["isLessThan", "isGreaterThan"], &pair, Bool);
        all.method(&["compareTo"], &pair, Int);
    }
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], _: &Budget) -> EvalResult<'a> {
    use Val::*;
    let units = flyball_api::Quantity::from_units;
    let order = |a: &Val<'a>, b| a.compare(b).ok_or(EvalError::NoOverload);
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
        ("isLessThan", [a, b]) => Bool(order(a, b)?.is_lt()),
        ("isGreaterThan", [a, b]) => Bool(order(a, b)?.is_gt()),
        ("compareTo", [a, b]) => Int(order(a, b)? as i64),
        _ => return Err(EvalError::NoOverload),
    })
}

fn quantity<'a>(text: &str) -> EvalResult<'a> {
    or_fail((text.trim() == text).then_some(()), "a quantity has no spaces")?;
    Ok(Val::Quantity(text.parse().map_err(EvalError::because)?, is_stored_as_integer(text)))
}

/// Kubernetes holds a quantity as digits and a power of ten, if the digits surely fit 64 bits. It is an integer if
/// that power is not negative, so `1.5k` is one, and `1000m`, `1.5Ki` and `1Pi` are not.
fn is_stored_as_integer(text: &str) -> bool {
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
