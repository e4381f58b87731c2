//! The paths of printer columns, in kubectl's dialect of JSONPath.
//!
//! Parsers of the standard dialect refuse what definitions commonly hold, such as `.a-b` and
//! `.labels.example\.com/tier`.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::ptr;

use itertools::Either::{Left, Right};
use serde_json::Value;

use crate::formats;

const MAX_STEPS: usize = 64;

pub struct JsonPath(Vec<Step>);

enum Step {
    Field(String),
    /// From one index to before another, each counted from the end if it is negative.
    Slice(i64, Option<i64>),
    Children,
    Descendants,
    /// The items in which the fields lead somewhere, and to a value that compares as wanted.
    Filter(Vec<String>, Option<(&'static [Ordering], Value)>),
}

impl JsonPath {
    pub fn parse(mut source: &str) -> Option<Self> {
        let mut steps = Vec::new();
        while !source.is_empty() && steps.len() < MAX_STEPS {
            let (step, rest) = step(source)?;
            steps.extend(step);
            source = rest;
        }
        source.is_empty().then_some(Self(steps))
    }

    pub fn first<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().fold(vec![root], |values, step| step.apply(values)).first().copied()
    }

    /// The names along the path, if it has no other kind of step.
    pub fn into_fields(self) -> Option<Vec<String>> {
        self.0.into_iter().map(|step| if let Step::Field(name) = step { Some(name) } else { None }).collect()
    }
}

impl Step {
    fn apply<'a>(&self, values: Vec<&'a Value>) -> Vec<&'a Value> {
        match self {
            Self::Field(name) => values.into_iter().filter_map(|value| value.get(name)).collect(),
            Self::Children => values.into_iter().flat_map(children).collect(),
            Self::Descendants => descendants(values),
            Self::Slice(from, to) => {
                let slice = |items: &'a Vec<Value>| {
                    let place = |index: i64| {
                        usize::try_from(if index < 0 { index + items.len() as i64 } else { index }).ok()
                    };
                    items.get(place(*from)?..to.map_or(Some(items.len()), place)?)
                };
                values.into_iter().filter_map(|value| slice(value.as_array()?)).flatten().collect()
            }
            Self::Filter(fields, test) => {
                let passes = |item: &&Value| match (fields.iter().try_fold(*item, Value::get), test) {
                    (Some(found), Some((wanted, operand))) => {
                        compare(found, operand).is_some_and(|order| wanted.contains(&order))
                    }
                    (found, _) => found.is_some(),
                };
                values.into_iter().filter_map(Value::as_array).flatten().filter(passes).collect()
            }
        }
    }
}

fn children(value: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    match value {
        Value::Object(fields) => Left(fields.values()),
        other => Right(other.as_array().into_iter().flatten()),
    }
}

/// In the order of the document, and each once.
fn descendants(mut pending: Vec<&Value>) -> Vec<&Value> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    pending.reverse();
    while let Some(value) = pending.pop() {
        if seen.insert(ptr::from_ref(value)) {
            found.push(value);
            pending.extend(children(value).rev());
        }
    }
    found
}

fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (a, b) {
        (Value::String(a), Value::String(b)) => a.partial_cmp(b),
        (Value::Bool(a), Value::Bool(b)) => a.partial_cmp(b),
        _ => a.as_f64()?.partial_cmp(&b.as_f64()?),
    }
}

/// The step at the start of `source`, unless it is a lone dot, and the rest.
fn step(source: &str) -> Option<(Option<Step>, &str)> {
    let (step, rest) = if source.starts_with("..") {
        (Step::Descendants, &source[1..])
    } else if let Some(rest) = source.strip_prefix(".*").or(source.strip_prefix("[*]")) {
        (Step::Children, rest)
    } else if let Some(rest) = source.strip_prefix('.') {
        match name(rest) {
            (name, rest) if name.is_empty() => return Some((None, rest)),
            (name, rest) => (Step::Field(name), rest),
        }
    } else if let Some(rest) = source.strip_prefix("['") {
        rest.split_once("']").map(|(name, rest)| (Step::Field(name.replace('\\', "")), rest))?
    } else if let Some(rest) = source.strip_prefix("[?(") {
        rest.split_once(")]").and_then(|(test, rest)| Some((filter(test)?, rest)))?
    } else {
        source.strip_prefix('[')?.split_once(']').and_then(|(range, rest)| Some((slice(range)?, rest)))?
    };
    Some((Some(step), rest))
}

fn name(source: &str) -> (String, &str) {
    let (mut name, mut chars) = (String::new(), source.chars());
    while !chars.as_str().starts_with(['.', '[', ']', ',', ' ', '=', '!', '<', '>']) {
        match chars.next() {
            Some('\\') => name.extend(chars.next()),
            Some(other) => name.push(other),
            None => break,
        }
    }
    (name, chars.as_str())
}

fn slice(range: &str) -> Option<Step> {
    let bound = |text: &str| {
        if text.is_empty() { Some(None) } else { text.trim().parse::<i32>().ok().map(|n| Some(i64::from(n))) }
    };
    Some(match range.split_once(':') {
        Some((from, to)) => Step::Slice(bound(from)?.unwrap_or(0), bound(to)?),
        None => bound(range)?.map(|index| Step::Slice(index, Some(index + 1).filter(|end| *end != 0)))?,
    })
}

fn filter(test: &str) -> Option<Step> {
    use Ordering::*;
    const OPERATORS: [(&str, &[Ordering]); 6] = [
        ("==", &[Equal]),
        ("!=", &[Less, Greater]),
        ("<=", &[Less, Equal]),
        (">=", &[Greater, Equal]),
        ("<", &[Less]),
        (">", &[Greater]),
    ];

    let (mut fields, mut rest) = (Vec::new(), test.trim().strip_prefix('@')?);
    while let Some((field, after)) = rest.strip_prefix('.').map(name) {
        fields.push(field);
        rest = after;
    }
    if rest.is_empty() {
        return Some(Step::Filter(fields, None));
    }
    let (wanted, operand) = OPERATORS
        .into_iter()
        .find_map(|(sign, wanted)| Some((wanted, rest.trim().strip_prefix(sign)?.trim())))?;
    let quoted = operand.strip_prefix('\'').and_then(|text| text.strip_suffix('\''));
    Some(Step::Filter(fields, Some((wanted, quoted.map(Value::from).or_else(|| formats::json(operand))?))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_find_their_first_match() {
        let object =
            json!({"a-b": {"x.io/y": 1}, "list": [{"type": "A", "n": 1}, {"type": "B", "n": 5, "on": true}]});
        for (path, expected) in [
            (r".a-b.x\.io/y", json!(1)),
            (".a-b['x.io/y']", json!(1)),
            (".list[1].n", json!(5)),
            (".list[-1].n", json!(5)),
            (".list[-1:].type", json!("B")),
            (".list[:1].type", json!("A")),
            (".list[*].on", json!(true)),
            (r#".list[?(@.type=="B")].n"#, json!(5)),
            (".list[?(@.type != 'A')].n", json!(5)),
            (".list[?(@.n>1)].type", json!("B")),
            (".list[?(@.on)].type", json!("B")),
            ("..on", json!(true)),
            (".list[2]", Value::Null),
            (".list[-3]", Value::Null),
            (".absent.deeper", Value::Null),
        ] {
            assert_eq!(
                JsonPath::parse(path).unwrap().first(&object).unwrap_or_default(),
                &expected,
                "{path}"
            );
        }
        for path in ["a", ".a[", ".a[x]", ".a[?(@.b ~ 1)]", &".a".repeat(MAX_STEPS + 1)] {
            assert!(JsonPath::parse(path).is_none(), "{path}");
        }
    }
}
