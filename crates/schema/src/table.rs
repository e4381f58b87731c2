//! Reads `table.txt`, which `cargo xtask schema` generates. A type is parsed when it is first used.
//!
//! The table is a list of blocks, sorted by name and separated by empty lines:
//!
//! ```text
//! NAME FORM [atomic] [served=API_VERSION]
//!   FIELD TYPE PROTOBUF_NUMBERS [FLAG]...
//! ```
//!
//! A TYPE is a NAME, whose package is left out when it is the block's own, after any of `*` (pointer), `[]`
//! (list) and `{}` (map). The flags `atomic`, `granular`, `set` and `keys=` become [`Parts`], and the others
//! [`Tags`]. `enum=` comes last, since its choices may have spaces.

use std::sync::{LazyLock, OnceLock};

use crate::schema::{Field, Form, Node, Parts, Schema, Tags};

const WELL_FORMED: &str = "a test parses the whole table";

static DEFINITIONS: LazyLock<Vec<Definition>> =
    LazyLock::new(|| include_str!("../table.txt").split("\n\n").map(Definition::new).collect());

pub(crate) struct Definition {
    name: &'static str,
    served_as: Option<&'static str>,
    block: &'static str,
    node: OnceLock<Box<Node>>,
}

pub(crate) fn kind(api_version: &str, kind: &str) -> Option<&'static Definition> {
    DEFINITIONS.iter().find(|definition| {
        definition.served_as.is_some_and(|served| served == api_version || served == "*")
            && definition.name.rsplit('.').next() == Some(kind)
    })
}

fn find(name: &str) -> Option<&'static Definition> {
    let position = DEFINITIONS.binary_search_by_key(&name, |definition| definition.name).ok()?;
    Some(&DEFINITIONS[position])
}

/// A type that is known to be in the table.
pub(crate) fn named(name: &str) -> Schema {
    find(name).expect("callers name only types of the table").into()
}

/// A type of `meta/v1`, such as `ObjectMeta`.
pub(crate) fn meta(name: &'static str) -> Schema {
    named(&format!("apimachinery.pkg.apis.meta.v1.{name}"))
}

impl Definition {
    fn new(block: &'static str) -> Self {
        let header = block.lines().next().expect(WELL_FORMED);
        let (name, rest) = header.split_once(' ').expect(WELL_FORMED);
        let served_as = rest.split(' ').find_map(|word| word.strip_prefix("served="));
        Self { name, served_as, block, node: OnceLock::new() }
    }

    pub fn node(&self) -> &Node {
        self.node.get_or_init(|| Box::new(self.parse().expect(WELL_FORMED)))
    }

    fn parse(&self) -> Option<Node> {
        let package = self.name.rsplit_once('.').map(|(package, _)| package);
        let mut lines = self.block.lines();
        let mut header = lines.next()?.split(' ').skip(1);
        let form = parse_form(header.next()?)?;
        let atomic = matches!(form, Form::Raw | Form::Union) || header.any(|word| word == "atomic");
        Some(Node {
            name: package.and(Some(self.name)),
            form,
            fields: lines.map(|line| parse_field(package?, line)).collect::<Option<_>>()?,
            parts: if atomic { Parts::Whole } else { Parts::Fields },
            ..Node::default()
        })
    }
}

fn parse_form(word: &str) -> Option<Form> {
    Some(match word {
        "bool" => Form::Bool,
        "bytes" => Form::Bytes,
        "double" => Form::Double,
        "int32" => Form::Int32,
        "int64" => Form::Int64,
        "string" => Form::String,
        "int-or-string" => Form::IntOrString,
        "quantity" => Form::Quantity,
        "time" => Form::Time,
        "micro-time" => Form::MicroTime,
        "raw" => Form::Raw,
        "struct" => Form::Struct,
        "union" => Form::Union,
        _ => return None,
    })
}

fn parse_field(package: &str, line: &'static str) -> Option<Field> {
    let (line, choices) =
        line.split_once(" enum=").map_or((line, None), |(line, choices)| (line, Some(choices)));
    let mut words = line.split_whitespace();
    let (name, type_text, numbers) = (words.next()?, words.next()?, words.next()?);
    let mut tags = Tags {
        pointer: type_text.starts_with('*'),
        numbers: numbers.split('.').filter_map(|number| number.parse().ok()).collect(),
        choices,
        ..Tags::default()
    };
    let mut parts = None;
    for word in words {
        match word.split_once('=').unwrap_or((word, "")) {
            ("atomic", _) => parts = Some(Parts::Whole),
            ("granular", _) => parts = Some(Parts::Fields),
            ("set", _) => parts = Some(Parts::Set),
            ("keys", keys) => parts = Some(Parts::Keyed(keys.split(',').map(Into::into).collect())),
            ("always", _) => tags.always = true,
            ("required", _) => tags.required = true,
            ("patch", strategy) => tags.patch_strategy = Some(strategy),
            ("merge-key", key) => tags.merge_key = Some(key),
            ("default", json) => tags.default = Some(serde_json::from_str(json).ok()?),
            _ => return None,
        }
    }
    let schema = parse_type(package, type_text.trim_start_matches('*'), parts)?;
    Some(Field { name: smol_str::SmolStr::new_static(name), schema, tags })
}

fn parse_type(package: &str, text: &str, parts: Option<Parts>) -> Option<Schema> {
    let node = if let Some(item) = text.strip_prefix("[]") {
        Node { form: Form::List, items: Some(parse_type(package, item, None)?), ..Node::default() }
    } else if let Some(value) = text.strip_prefix("{}") {
        Node { form: Form::Map, values: Some(parse_type(package, value, None)?), ..Node::default() }
    } else {
        let definition = find(text).or_else(|| find(&format!("{package}.{text}")))?;
        if parts.is_none() {
            return Some(definition.into());
        }
        // The field overrides how its type is owned, so it needs a copy.
        definition.parse()?
    };
    Some(Node { parts: parts.unwrap_or_default(), ..node }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_parses_and_is_in_order() {
        assert!(DEFINITIONS.is_sorted_by_key(|definition| definition.name));
        for definition in DEFINITIONS.iter() {
            let node = definition.parse().unwrap_or_else(|| panic!("{} is malformed", definition.name));
            assert!(node.fields.is_sorted_by_key(|field| &field.name), "{}", definition.name);
        }
    }

    #[test]
    fn kinds_are_found_by_api_version() {
        for (api_version, kind, field) in [
            ("v1", "Event", "involvedObject"),
            ("events.k8s.io/v1", "Event", "regarding"),
            ("autoscaling/v1", "Scale", "spec"),
            ("policy/v1", "Eviction", "deleteOptions"),
            ("v1", "Status", "reason"),
            ("example.com/v7", "DeleteOptions", "preconditions"),
        ] {
            assert!(Schema::builtin(api_version, kind).unwrap().field(field).is_some(), "{kind}");
        }
        assert!(Schema::builtin("v1", "Deployment").is_none());
        assert!(Schema::builtin("v1", "Container").is_none());
    }

    #[test]
    fn a_schema_can_be_walked() {
        let pod = Schema::builtin("v1", "Pod").unwrap();
        let container = pod.field("spec").unwrap().field("containers").unwrap().items().unwrap();
        let limits = container.field("resources").unwrap().field("limits").unwrap();
        assert_eq!(limits.values().unwrap().node().form, Form::Quantity);
    }
}
