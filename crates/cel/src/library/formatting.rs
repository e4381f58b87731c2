//! `format` and `strings.quote`, which `messageExpression` uses.

use itertools::Itertools;

use super::conversions::{split_exponent, to_text};
use super::{Budget, EvalError, EvalResult, Signatures, Type, Val, or_fail};

pub fn declare(all: &mut Signatures) {
    all.method(&["format"], &[Type::String, Type::list(Type::Dyn)], Type::String);
    all.global(&["strings.quote"], &[Type::String], Type::String);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    match (name, arguments) {
        ("format", [Val::String(template), Val::List(values)]) => {
            format(template, values.iter(budget), budget)
        }
        ("strings.quote", [Val::String(text)]) => Ok(Val::text(quote(text))),
        _ => Err(EvalError::NoOverload),
    }
}

fn format<'a>(
    mut template: &str,
    mut values: impl Iterator<Item = EvalResult<'a>>,
    budget: &Budget,
) -> EvalResult<'a> {
    const DEFAULT_PRECISION: u8 = 6;
    let mut text = String::new();
    while let Some((plain, clause)) = template.split_once('%') {
        text.push_str(plain);
        let (precision, clause) = match clause.strip_prefix('.') {
            Some(rest) => {
                let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
                (digits.parse().map_err(EvalError::because)?, rest)
            }
            None => (DEFAULT_PRECISION, clause),
        };
        let mut rest = clause.chars();
        let piece = match or_fail(rest.next(), "the format ends in the middle of a clause")? {
            '%' => "%".to_owned(),
            verb => {
                let value = or_fail(values.next(), "the format has more clauses than there are values")??;
                convert(verb, precision.into(), &value, budget)?
            }
        };
        budget.charge_bytes(piece.len())?;
        text.push_str(&piece);
        template = rest.as_str();
    }
    Ok(Val::text(text + template))
}

fn convert(verb: char, precision: usize, value: &Val, budget: &Budget) -> Result<String, EvalError> {
    let hex = |bytes: &[u8]| format!("{:02x}", bytes.iter().format(""));
    Ok(match (verb, value) {
        ('s', _) => show(value, budget)?,
        ('d', Val::Int(_) | Val::Uint(_)) => to_text(value)?,
        ('f' | 'e', Val::String(text)) if matches!(&**text, "NaN" | "Infinity" | "-Infinity") => {
            convert(verb, precision, &Val::Double(text.parse().map_err(EvalError::because)?), budget)?
        }
        ('f', Val::Double(number)) => fixed_point(*number, precision),
        // Kubernetes takes the precision for a width.
        ('e', Val::Double(number)) => format!("{:>precision$}", scientific(*number)),
        ('b', Val::Bool(flag)) => u8::from(*flag).to_string(),
        ('b' | 'o' | 'x', Val::Int(number)) if *number < 0 => {
            format!("-{}", convert(verb, precision, &Val::Uint(number.unsigned_abs()), budget)?)
        }
        ('b' | 'o' | 'x', Val::Int(number)) => {
            convert(verb, precision, &Val::Uint(number.unsigned_abs()), budget)?
        }
        ('b', Val::Uint(number)) => format!("{number:b}"),
        ('o', Val::Uint(number)) => format!("{number:o}"),
        ('x', Val::Uint(number)) => format!("{number:x}"),
        ('x', Val::String(text)) => hex(text.as_bytes()),
        ('x', Val::Bytes(bytes)) => hex(bytes),
        ('X', _) => convert('x', precision, value, budget)?.to_uppercase(),
        _ => return Err(EvalError::because(format_args!("%{verb} does not fit its value"))),
    })
}

/// In American English, as in `1,234.50`.
fn fixed_point(number: f64, precision: usize) -> String {
    let sign = if number < 0.0 { "-" } else { "" };
    if number.is_infinite() {
        return format!("{sign}∞");
    }
    let digits = format!("{:.precision$}", number.abs());
    let (whole, fraction) = digits.split_at(digits.find('.').unwrap_or(digits.len()));
    let mut groups = whole.as_bytes().rchunks(3).rev().flat_map(str::from_utf8);
    format!("{sign}{}{fraction}", groups.join(","))
}

/// Such as `1.500000×10⁻⁰⁷`.
fn scientific(number: f64) -> String {
    const RAISED: [char; 10] = ['⁰', '¹', '²', '³', '⁴', '⁵', '⁶', '⁷', '⁸', '⁹'];
    // Adding zero takes the sign off a negative zero.
    let text = format!("{:.6e}", number + 0.0);
    let Some((digits, exponent)) = split_exponent(&text) else { return fixed_point(number, 0) };
    let raise = |c: char| c.to_digit(10).map_or('⁻', |digit| RAISED[digit as usize]);
    let width = if exponent < 0 { 3 } else { 2 };
    format!("{digits}×10{}", format!("{exponent:0width$}").chars().map(raise).format(""))
}

fn show(value: &Val, budget: &Budget) -> Result<String, EvalError> {
    let text = match value {
        Val::List(items) => {
            let items: Vec<_> = items.iter(budget).map(|item| show_member(&item?, budget)).try_collect()?;
            format!("[{}]", items.join(", "))
        }
        Val::Map(entries) => {
            let entry = |(key, value)| Ok((show_member(&key, budget)?, show_member(&value, budget)?));
            let entries: Vec<_> = entries.iter(budget).map(|found| found.and_then(entry)).try_collect()?;
            format!(
                "{{{}}}",
                entries.iter().sorted().map(|(key, value)| format!("{key}:{value}")).format(", ")
            )
        }
        other => to_text(other)?,
    };
    budget.charge_bytes(text.len())?;
    Ok(text)
}

/// Within a list or a map, a value looks like its literal.
fn show_member(value: &Val, budget: &Budget) -> Result<String, EvalError> {
    let text = show(value, budget)?;
    let literal = || {
        let spelt = |c: char| match c {
            '\0'..='\x06' | '\x0e'..='\x1f' | '\x7f' => format!("\\x{:02x}", u32::from(c)),
            _ => c.into(),
        };
        quote(&text).chars().map(spelt).collect::<String>()
    };
    Ok(match value {
        Val::Double(number) if number.is_finite() => format!("{number:.6}"),
        Val::Double(_) | Val::String(_) => literal(),
        Val::Bytes(_) => format!("b{}", literal()),
        Val::Duration(_) => format!("duration({})", literal()),
        Val::Timestamp(_) => format!("timestamp({})", literal()),
        _ => text,
    })
}

fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match "\x07\x08\t\n\x0b\x0c\r\"\\".find(c) {
            Some(index) => quoted.extend(["\\", &"abtnvfr\"\\"[index..=index]]),
            None => quoted.push(c),
        }
    }
    quoted + "\""
}
