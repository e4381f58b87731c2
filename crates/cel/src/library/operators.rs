//! Comparison and arithmetic, which fails where it would overflow.

use std::cmp::Ordering;

use super::{A, Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};

const ORDERINGS: &[&str] = &["_<_", "_<=_", "_>_", "_>=_"];

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["_==_", "_!=_"], &[A, A], Bool);
    all.global(&["!_"], &[Bool], Bool);
    for number in [Int, Uint, Double] {
        all.global(&["_+_", "_-_", "_*_", "_/_"], &[number.clone(), number.clone()], number.clone());
        for other in [Int, Uint, Double] {
            all.global(ORDERINGS, &[number.clone(), other], Bool);
        }
    }
    for ordered in [Bool, String, Bytes, Duration, Timestamp] {
        all.global(ORDERINGS, &[ordered.clone(), ordered], Bool);
    }
    all.global(&["_%_"], &[Int, Int], Int);
    all.global(&["_%_"], &[Uint, Uint], Uint);
    all.global(&["-_"], &[Int], Int);
    all.global(&["-_"], &[Double], Double);
    all.global(&["_+_"], &[String, String], String);
    all.global(&["_+_"], &[Bytes, Bytes], Bytes);
    all.global(&["_+_", "_-_"], &[Duration, Duration], Duration);
    all.global(&["_+_", "_-_"], &[Timestamp, Duration], Timestamp);
    all.global(&["_+_"], &[Duration, Timestamp], Timestamp);
    all.global(&["_-_"], &[Timestamp, Timestamp], Duration);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    use Val::*;
    let ordered =
        |a: &Val<'a>, b, test: fn(Ordering) -> bool| a.compare(b).map(test).ok_or(EvalError::NoOverload);
    Ok(match (name, arguments) {
        ("_==_", [a, b]) => Bool(a.equals(b, budget)?),
        ("_!=_", [a, b]) => Bool(!a.equals(b, budget)?),
        ("_<_", [a, b]) => Bool(ordered(a, b, Ordering::is_lt)?),
        ("_<=_", [a, b]) => Bool(ordered(a, b, Ordering::is_le)?),
        ("_>_", [a, b]) => Bool(ordered(a, b, Ordering::is_gt)?),
        ("_>=_", [a, b]) => Bool(ordered(a, b, Ordering::is_ge)?),
        ("!_", [Bool(a)]) => Bool(!a),
        ("-_", [Int(a)]) => Int(in_range(a.checked_neg())?),
        ("-_", [Double(a)]) => Double(-a),
        ("_%_", [Int(i64::MIN), Int(-1)]) => in_range(None)?,
        (_, [Int(a), Int(b)]) => Int(integer(name, (*a).into(), (*b).into())?),
        (_, [Uint(a), Uint(b)]) => Uint(integer(name, (*a).into(), (*b).into())?),
        ("_+_", [Double(a), Double(b)]) => Double(a + b),
        ("_-_", [Double(a), Double(b)]) => Double(a - b),
        ("_*_", [Double(a), Double(b)]) => Double(a * b),
        ("_/_", [Double(a), Double(b)]) => Double(a / b),
        ("_+_", [String(a), String(b)]) => Val::text([&**a, &**b].concat()),
        ("_+_", [Bytes(a), Bytes(b)]) => Bytes([&**a, &**b].concat().into()),
        ("_+_", [Duration(a), Duration(b)]) => duration(a.checked_add(*b))?,
        ("_-_", [Duration(a), Duration(b)]) => duration(a.checked_sub(*b))?,
        ("_+_", [Timestamp(a), Duration(b)] | [Duration(b), Timestamp(a)]) => {
            Timestamp(in_range(a.checked_add(*b))?)
        }
        ("_-_", [Timestamp(a), Duration(b)]) => Timestamp(in_range(a.checked_add(-*b))?),
        ("_-_", [Timestamp(a), Timestamp(b)]) => duration(a.since_epoch.checked_sub(b.since_epoch))?,
        _ => return Err(EvalError::NoOverload),
    })
}

fn integer<T: TryFrom<i128>>(operator: &str, a: i128, b: i128) -> Result<T, EvalError> {
    let exact = match operator {
        "_+_" => a + b,
        "_-_" => a - b,
        "_*_" => in_range(a.checked_mul(b))?,
        "_/_" => or_fail(a.checked_div(b), "division by zero")?,
        _ => or_fail(a.checked_rem(b), "modulus by zero")?,
    };
    in_range(exact.try_into().ok())
}

/// Go counts a duration's nanoseconds in 64 bits, which hold 292 years.
fn duration<'a>(result: Option<jiff::SignedDuration>) -> EvalResult<'a> {
    in_range(result.filter(|duration| i64::try_from(duration.as_nanos()).is_ok())).map(Val::Duration)
}

pub fn in_range<T>(result: Option<T>) -> Result<T, EvalError> {
    or_fail(result, "overflow")
}
