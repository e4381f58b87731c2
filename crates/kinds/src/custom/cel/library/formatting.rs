//! `format` and `strings.quote`, which `messageExpression` uses.

use itertools::Itertools;

use super::conversions::spell;
use super::{Fault, Meter, Outcome, Signatures, Type, Val, or_fail};

pub fn declare(all: &mut Signatures) {
    all.method(&["format"], &[Type::String, Type::list(Type::Dyn)], Type::String);
    all.global(&["strings.quote"], &[Type::String], Type::String);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], meter: &Meter) -> Outcome<'a> {
    match (name, arguments) {
        ("format", [Val::String(template), Val::List(values)]) => format(template, values.iter(meter), meter),
        ("strings.quote", [Val::String(text)]) => Ok(Val::text(quote(text))),
        _ => Err(Fault::NoOverload),
    }
}

fn format<'a>(
    mut template: &str,
    mut values: impl Iterator<Item = Outcome<'a>>,
    meter: &Meter,
) -> Outcome<'a> {
    const DEFAULT_PRECISION: u8 = 6;
    let mut text = String::new();
    while let Some((plain, clause)) = template.split_once('%') {
        text.push_str(plain);
        let (precision, clause) = match clause.strip_prefix('.') {
            Some(rest) => {
                let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
                (digits.parse().map_err(Fault::because)?, rest)
            }
            None => (DEFAULT_PRECISION, clause),
        };
        let mut rest = clause.chars();
        let piece = match or_fail(rest.next(), "the format ends in the middle of a clause")? {
            '%' => "%".to_owned(),
            verb => {
                let value = or_fail(values.next(), "the format has more clauses than there are values")??;
                convert(verb, precision.into(), &value, meter)?
            }
        };
        meter.charge_bytes(piece.len())?;
        text.push_str(&piece);
        template = rest.as_str();
    }
    Ok(Val::text(text + template))
}

fn convert(verb: char, precision: usize, value: &Val, meter: &Meter) -> Result<String, Fault> {
    let hex = |bytes: &[u8]| format!("{:02x}", bytes.iter().format(""));
    Ok(match (verb, value) {
        ('s', _) => show(value, meter)?,
        ('d', Val::Int(_) | Val::Uint(_)) => spell(value)?,
        ('f', Val::Double(number)) => format!("{number:.precision$}"),
        ('e', Val::Double(number)) => format!("{number:.precision$e}"),
        ('b', Val::Bool(flag)) => u8::from(*flag).to_string(),
        ('b' | 'o' | 'x', Val::Int(number)) if *number < 0 => {
            format!("-{}", convert(verb, precision, &Val::Uint(number.unsigned_abs()), meter)?)
        }
        ('b' | 'o' | 'x', Val::Int(number)) => {
            convert(verb, precision, &Val::Uint(number.unsigned_abs()), meter)?
        }
        ('b', Val::Uint(number)) => format!("{number:b}"),
        ('o', Val::Uint(number)) => format!("{number:o}"),
        ('x', Val::Uint(number)) => format!("{number:x}"),
        ('x', Val::String(text)) => hex(text.as_bytes()),
        ('x', Val::Bytes(bytes)) => hex(bytes),
        ('X', _) => convert('x', precision, value, meter)?.to_uppercase(),
        _ => return Err(Fault::because(format_args!("%{verb} does not fit its value"))),
    })
}

fn show(value: &Val, meter: &Meter) -> Result<String, Fault> {
    let member = |value: &Val| match value {
        Val::String(text) => meter.charge_bytes(text.len()).map(|()| quote(text)),
        other => show(other, meter),
    };
    let text = match value {
        Val::List(items) => {
            let items: Vec<_> = items.iter(meter).map(|item| member(&item?)).try_collect()?;
            format!("[{}]", items.join(", "))
        }
        Val::Map(entries) => {
            let entry = |(key, value)| Ok(format!("{}:{}", member(&key)?, member(&value)?));
            let entries: Vec<_> = entries.iter(meter).map(|found| found.and_then(entry)).try_collect()?;
            format!("{{{}}}", entries.join(", "))
        }
        other => spell(other)?,
    };
    meter.charge_bytes(text.len())?;
    Ok(text)
}

fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
