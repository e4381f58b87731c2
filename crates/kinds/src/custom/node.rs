//! A schema, compiled for validation. What does not compile is reported on the definition.

use std::collections::BTreeMap;

use flyball_cel::{
    Compiler, Fields, ListType, Type,
    formats::{self, Pattern},
};
use serde_json::Value;

use super::rule::Rule;
use crate::Field;

pub struct Node {
    pub type_: SchemaType,
    pub nullable: bool,
    pub is_embedded: bool,
    pub preserves_unknown: bool,
    pub default: Value,
    pub constraints: Vec<Constraint>,
    pub properties: BTreeMap<String, Node>,
    /// The schema of a list's items or of a map's values.
    pub members: Option<Box<Node>>,
    pub list_type: ListType,
    pub cel_type: Type,
    pub rules: Vec<Rule>,
    /// Whether this node or one below it has rules.
    pub has_rules_within: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SchemaType {
    Any,
    Array,
    Boolean,
    Integer,
    IntOrString,
    Number,
    Object,
    String,
}

pub enum Constraint {
    Enum(Vec<Value>),
    Format(String, fn(&str) -> bool),
    Int32,
    Pattern(Pattern),
    Minimum { bound: Value, exclusive: bool },
    Maximum { bound: Value, exclusive: bool },
    MultipleOf(f64),
    AtLeast(Measure, i64),
    AtMost(Measure, i64),
    Required(Vec<String>),
    NoFurtherProperties,
    AllOf(Vec<Node>),
    AnyOf(Vec<Node>),
    OneOf(Vec<Node>),
    Not(Box<Node>),
}

#[derive(Clone, Copy)]
pub enum Measure {
    Characters,
    Items,
    Properties,
}

#[derive(Clone, Copy)]
struct Position {
    is_root: bool,
    /// Whether a value here can be paired with the one that it replaces.
    is_correlatable: bool,
}

impl Node {
    pub fn root(schema: Field, compiler: &mut Compiler) -> Self {
        Self::compile(schema, Position { is_root: true, is_correlatable: true }, compiler)
    }

    /// The schema of the member of an object with this name.
    pub fn child(&self, name: &str) -> Option<&Self> {
        self.properties.get(name).or(self.members.as_deref().filter(|_| self.type_ != SchemaType::Array))
    }

    fn compile(schema: Field, position: Position, compiler: &mut Compiler) -> Self {
        let list_type = match schema.get("x-kubernetes-list-type").str() {
            "set" => ListType::Set,
            "map" => {
                ListType::Map(schema.get("x-kubernetes-list-map-keys").strs().map(str::to_owned).collect())
            }
            _ => ListType::Atomic,
        };
        let below = Position { is_root: false, ..position };
        let in_list = Position {
            is_correlatable: position.is_correlatable && matches!(list_type, ListType::Map(_)),
            ..below
        };
        let members = [(schema.get("items"), in_list), (schema.get("additionalProperties"), below)];
        let members = members.into_iter().find(|(members, _)| members.value().is_object());
        let properties = schema.get("properties").entries();
        let mut node = Self {
            type_: SchemaType::of(schema),
            nullable: schema.get("nullable").is_true(),
            is_embedded: schema.get("x-kubernetes-embedded-resource").is_true(),
            preserves_unknown: schema.get("x-kubernetes-preserve-unknown-fields").is_true()
                || schema.get("additionalProperties").is_true(),
            default: schema.get("default").value().clone(),
            constraints: constraints(schema, below, compiler),
            properties: properties
                .map(|(name, one)| (name.into(), Self::compile(one, below, compiler)))
                .collect(),
            members: members.map(|(members, position)| Self::compile(members, position, compiler).into()),
            list_type,
            cel_type: Type::Dyn,
            rules: Vec::new(),
            has_rules_within: false,
        };
        node.cel_type = node.type_in_rules(schema.get("format").str(), position.is_root || node.is_embedded);
        let rules = schema.get("x-kubernetes-validations").items();
        node.rules =
            rules.filter_map(|rule| Rule::compile(rule, &node, position.is_correlatable, compiler)).collect();
        let mut children = node.properties.values().chain(node.members.as_deref());
        node.has_rules_within = !node.rules.is_empty() || children.any(|child| child.has_rules_within);
        node
    }

    fn type_in_rules(&self, format: &str, is_resource: bool) -> Type {
        let members = self.members.as_ref().map(|members| members.cel_type.clone());
        match (self.type_, format, members) {
            (SchemaType::Any | SchemaType::IntOrString, ..) => Type::Dyn,
            (SchemaType::Boolean, ..) => Type::Bool,
            (SchemaType::Integer, ..) => Type::Int,
            (SchemaType::Number, ..) => Type::Double,
            (SchemaType::String, "byte", _) => Type::Bytes,
            (SchemaType::String, "duration", _) => Type::Duration,
            (SchemaType::String, "date" | "date-time", _) => Type::Timestamp,
            (SchemaType::String, ..) => Type::String,
            (SchemaType::Array, _, items) => {
                Type::List(items.unwrap_or(Type::Dyn).into(), self.list_type.clone())
            }
            (SchemaType::Object, _, Some(values)) => Type::map(Type::String, values),
            (SchemaType::Object, _, None) => {
                let mut fields: Fields =
                    self.properties.iter().map(|(name, one)| (name.clone(), one.cel_type.clone())).collect();
                if is_resource {
                    let texts = |names: [&str; 2]| names.map(|name| (name.to_owned(), Type::String));
                    fields.extend(texts(["apiVersion", "kind"]));
                    fields.insert(
                        "metadata".into(),
                        Type::Object(Fields::from(texts(["name", "generateName"])).into()),
                    );
                }
                Type::Object(fields.into())
            }
        }
    }
}

impl SchemaType {
    const NAMED: [(&str, Self); 6] = [
        ("array", Self::Array),
        ("boolean", Self::Boolean),
        ("integer", Self::Integer),
        ("number", Self::Number),
        ("object", Self::Object),
        ("string", Self::String),
    ];

    fn of(schema: Field) -> Self {
        let name = schema.get("type").one_of(&Self::NAMED.map(|(name, _)| name)).str();
        match Self::NAMED.into_iter().find(|(known, _)| *known == name) {
            _ if schema.get("x-kubernetes-int-or-string").is_true() => Self::IntOrString,
            Some((_, type_)) => type_,
            None => Self::Any,
        }
    }

    pub fn name(self) -> &'static str {
        Self::NAMED.into_iter().find(|(_, type_)| *type_ == self).map_or("integer,string", |(name, _)| name)
    }

    /// The narrowest type of a value, unless it is null.
    pub fn of_value(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Null => return None,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) if formats::integer(value).is_some() => Self::Integer,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        })
    }
}

fn constraints(schema: Field, below: Position, compiler: &mut Compiler) -> Vec<Constraint> {
    let mut all = Vec::new();
    for (keyword, argument) in schema.entries() {
        let mut nested = || argument.items().map(|one| Node::compile(one, below, compiler)).collect();
        let is_set = |flag| schema.get(flag).is_true();
        all.extend(match keyword {
            "enum" => argument.value().as_array().cloned().map(Constraint::Enum),
            "format" if argument.str() == "int32" => {
                (schema.get("type").str() == "integer").then_some(Constraint::Int32)
            }
            "format" => {
                formats::of_text(argument.str()).map(|fits| Constraint::Format(argument.str().into(), fits))
            }
            "pattern" => compiler
                .patterns
                .compile(argument.str())
                .map_err(|why| argument.invalid(why))
                .ok()
                .map(Constraint::Pattern),
            "minimum" => Some(Constraint::Minimum {
                bound: argument.value().clone(),
                exclusive: is_set("exclusiveMinimum"),
            }),
            "maximum" => Some(Constraint::Maximum {
                bound: argument.value().clone(),
                exclusive: is_set("exclusiveMaximum"),
            }),
            "multipleOf" => argument.value().as_f64().map(Constraint::MultipleOf),
            "minLength" => Some(Constraint::AtLeast(Measure::Characters, argument.int())),
            "maxLength" => Some(Constraint::AtMost(Measure::Characters, argument.int())),
            "minItems" => Some(Constraint::AtLeast(Measure::Items, argument.int())),
            "maxItems" => Some(Constraint::AtMost(Measure::Items, argument.int())),
            "minProperties" => Some(Constraint::AtLeast(Measure::Properties, argument.int())),
            "maxProperties" => Some(Constraint::AtMost(Measure::Properties, argument.int())),
            "required" => Some(Constraint::Required(argument.strs().map(str::to_owned).collect())),
            "additionalProperties" if argument.as_bool() == Some(false) => {
                Some(Constraint::NoFurtherProperties)
            }
            "allOf" => Some(Constraint::AllOf(nested())),
            "anyOf" => Some(Constraint::AnyOf(nested())),
            "oneOf" => Some(Constraint::OneOf(nested())),
            "not" => Some(Constraint::Not(Node::compile(argument, below, compiler).into())),
            _ => None,
        });
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Document, testing::yaml};

    #[test]
    fn a_schema_gives_rules_their_types() {
        for (schema, expected) in [
            ("{type: integer}", Type::Int),
            ("{type: number}", Type::Double),
            ("{type: boolean}", Type::Bool),
            ("{x-kubernetes-int-or-string: true}", Type::Dyn),
            ("{type: string, format: duration}", Type::Duration),
            ("{type: string, format: date-time}", Type::Timestamp),
            ("{type: string, format: byte}", Type::Bytes),
            ("{type: array, items: {type: integer}}", Type::list(Type::Int)),
            (
                "{type: array, x-kubernetes-list-type: set, items: {type: integer}}",
                Type::List(Type::Int.into(), ListType::Set),
            ),
            ("{type: object, additionalProperties: {type: string}}", Type::map(Type::String, Type::String)),
        ] {
            let node = Node::root(Document::new(&yaml(schema)).root(), &mut Compiler::default());
            assert_eq!(node.cel_type, expected, "{schema}");
        }
    }
}
