//! Validates a value against its schema.
//!
//! An update is validated only where it changes ("ratcheting"), so an object that predates a stricter schema
//! can still be edited. Rules run in a second pass, and only on values of the types and sizes that
//! their authors can rely on.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use flyball_api::{Problem, names};
use flyball_cel::{Budget, ListType, formats};
use itertools::Itertools;
use serde_json::Value;

use super::node::{Constraint, Measure, Node, SchemaType};
use crate::Field;

impl Node {
    pub fn validate(&self, new: Field, old: Option<&Value>, budget: &Budget) {
        let mut violations = Violations::default();
        self.check(new, old, &mut violations);
        if !violations.blocks_rules {
            self.run_rules(new, old, false, budget);
        } else if self.has_rules_within {
            new.report(
                Problem::Invalid,
                "some validation rules were not checked because the object was invalid",
            );
        }
    }

    fn accepts(&self, value: Field) -> bool {
        let mut violations = Violations { is_silent: true, ..Violations::default() };
        self.check(value, None, &mut violations);
        !violations.any
    }

    fn check(&self, new: Field, old: Option<&Value>, violations: &mut Violations) {
        if old == Some(new.value()) {
            return;
        }
        let found = SchemaType::of_value(new.value());
        let fits = match (self.type_, found) {
            (SchemaType::Any, _) | (SchemaType::Number, Some(SchemaType::Integer)) => true,
            (SchemaType::IntOrString, Some(SchemaType::Integer | SchemaType::String)) => true,
            (_, None) => self.nullable,
            (wanted, Some(found)) => wanted == found,
        };
        if !fits {
            let detail = format_args!("must be of type {}", self.type_.name());
            return violations.add(
                new,
                Problem::TypeInvalid,
                &found.map_or("null", SchemaType::name).into(),
                detail,
            );
        }
        for constraint in
            self.constraints.iter().filter(|one| found.is_some() || matches!(one, Constraint::Enum(_)))
        {
            constraint.check(self, new, violations);
        }
        if self.is_embedded && found.is_some() {
            check_embedded(new);
        }
        let mut seen = HashSet::new();
        for (item, identity) in new.items().filter_map(|item| Some((item, self.identity(item.value())?))) {
            if !seen.insert(identity.to_string()) {
                violations.add(item, Problem::Duplicate, &identity, "");
            }
        }
        self.each_member(new, old, |node, new, old| node.check(new, old, violations));
    }

    fn run_rules(&self, new: Field, old: Option<&Value>, within_unchanged: bool, budget: &Budget) {
        if !self.has_rules_within || !new.is_set() {
            return;
        }
        let old = old.filter(|old| !old.is_null());
        let is_unchanged = within_unchanged || old == Some(new.value());
        for rule in self.rules.iter().take_while(|_| !budget.is_spent()) {
            rule.enforce(new, old, is_unchanged, budget);
        }
        self.each_member(new, old, |node, new, old| node.run_rules(new, old, is_unchanged, budget));
    }

    /// Visits each member that has a schema, with the member of `old` that it replaces.
    fn each_member(
        &self,
        new: Field,
        old: Option<&Value>,
        mut visit: impl FnMut(&Self, Field, Option<&Value>),
    ) {
        for (name, member) in new.entries() {
            if let Some(node) = self.child(name) {
                visit(node, member, old.and_then(|old| old.get(name)));
            }
        }
        let Some(node) = &self.members else { return };
        let key = |item| Some(self.identity(item)?.to_string());
        let before = old.and_then(Value::as_array).filter(|_| matches!(self.list_type, ListType::Map(_)));
        let before: HashMap<_, _> = before.into_iter().flatten().map(|item| (key(item), item)).collect();
        for item in new.items() {
            visit(node, item, if before.is_empty() { None } else { before.get(&key(item.value())).copied() });
        }
    }

    /// What no other item of this list may share.
    fn identity(&self, item: &Value) -> Option<Value> {
        match &self.list_type {
            ListType::Atomic => None,
            ListType::Set => Some(item.clone()),
            ListType::Map(keys) => {
                Some(keys.iter().filter_map(|key| Some((key, item.get(key)?.clone()))).collect())
            }
        }
    }
}

#[derive(Default)]
struct Violations {
    /// A branch of `anyOf`, `oneOf` or `not` may fail without that being an error.
    is_silent: bool,
    any: bool,
    blocks_rules: bool,
}

impl Violations {
    fn add(&mut self, field: Field, problem: Problem, shown: &Value, detail: impl Display) {
        self.any = true;
        self.blocks_rules |= !matches!(problem, Problem::Invalid | Problem::Duplicate);
        if !self.is_silent {
            field.report_showing(problem, shown, detail);
        }
    }

    fn require(&mut self, field: Field, holds: bool, detail: impl Display) {
        if !holds {
            let value = field.value();
            self.add(field, Problem::Invalid, if value.is_object() { &Value::Null } else { value }, detail);
        }
    }
}

impl Constraint {
    /// Each constraint passes a value of a type that it says nothing about.
    fn check(&self, node: &Node, field: Field, violations: &mut Violations) {
        let value = field.value();
        match self {
            Self::Enum(allowed)
                if !allowed
                    .iter()
                    .any(|one| one == value || compare(one, value) == Some(Ordering::Equal)) =>
            {
                let detail = format_args!("supported values: {}", allowed.iter().format(", "));
                violations.add(field, Problem::NotSupported, value, detail);
            }
            Self::Format(name, fits) if field.as_str().is_some_and(|text| !fits(text)) => {
                violations.add(field, Problem::TypeInvalid, value, format_args!("must be of type {name}"));
            }
            Self::Enum(_) | Self::Format(..) => {}
            Self::Int32 => violations.require(
                field,
                i32::try_from(field.int()).is_ok(),
                "must be of type integer with format int32",
            ),
            Self::Pattern(pattern) => {
                let holds = field.as_str().is_none_or(|text| pattern.is_match(text));
                violations.require(field, holds, format_args!("should match '{}'", pattern.source()));
            }
            Self::Minimum { bound, exclusive } => {
                check_bound(field, Ordering::Greater, bound, *exclusive, violations)
            }
            Self::Maximum { bound, exclusive } => {
                check_bound(field, Ordering::Less, bound, *exclusive, violations)
            }
            Self::MultipleOf(factor) => {
                let is_whole = |times: f64| (times - times.round()).abs() < 1e-9;
                let holds = value.as_f64().is_none_or(|number| *factor > 0.0 && is_whole(number / factor));
                violations.require(field, holds, format_args!("should be a multiple of {factor}"));
            }
            Self::AtLeast(measure, least) => {
                let holds = measure.of(value).is_none_or(|size| size >= *least);
                violations.require(
                    field,
                    holds,
                    format_args!("should have at least {least} {}", measure.unit()),
                );
            }
            Self::AtMost(measure, most) => {
                if let Some(size) = measure.of(value).filter(|size| size > most) {
                    let problem = if value.is_string() { Problem::TooLong } else { Problem::TooMany };
                    violations.add(
                        field,
                        problem,
                        &size.into(),
                        format_args!("must have at most {most} {}", measure.unit()),
                    );
                }
            }
            Self::Required(names) => {
                for name in names.iter().filter(|name| value.is_object() && value.get(name).is_none()) {
                    violations.add(field.get(name), Problem::Required, &Value::Null, "");
                }
            }
            Self::NoFurtherProperties => {
                for (_, extra) in field.entries().filter(|(name, _)| !node.properties.contains_key(*name)) {
                    violations.require(extra, false, "is a forbidden property");
                }
            }
            Self::AllOf(all) => all.iter().for_each(|one| one.check(field, None, violations)),
            Self::AnyOf(any) => {
                violations.require(
                    field,
                    any.iter().any(|one| one.accepts(field)),
                    "must validate at least one schema (anyOf)",
                );
            }
            Self::OneOf(choices) => {
                let holds = choices.iter().filter(|one| one.accepts(field)).count() == 1;
                violations.require(field, holds, "must validate one and only one schema (oneOf)");
            }
            Self::Not(refused) => {
                violations.require(field, !refused.accepts(field), "must not validate the schema (not)")
            }
        }
    }
}

impl Measure {
    fn of(self, value: &Value) -> Option<i64> {
        match (self, value) {
            (Self::Characters, Value::String(text)) => Some(text.chars().count() as i64),
            (Self::Items, Value::Array(items)) => Some(items.len() as i64),
            (Self::Properties, Value::Object(fields)) => Some(fields.len() as i64),
            _ => None,
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Characters => "characters",
            Self::Items => "items",
            Self::Properties => "properties",
        }
    }
}

fn check_bound(field: Field, side: Ordering, bound: &Value, exclusive: bool, violations: &mut Violations) {
    let holds =
        compare(field.value(), bound).is_none_or(|found| found == side || found.is_eq() && !exclusive);
    let (side, or_equal) =
        (if side.is_gt() { "greater" } else { "less" }, if exclusive { "" } else { " or equal to" });
    violations.require(field, holds, format_args!("should be {side} than{or_equal} {bound}"));
}

fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (formats::integer(a), formats::integer(b)) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => a.as_f64()?.partial_cmp(&b.as_f64()?),
    }
}

fn check_embedded(resource: Field) {
    let (api_version, kind) = (resource.get("apiVersion").required(), resource.get("kind").required());
    api_version.must(
        api_version.as_str().is_some_and(|text| text.matches('/').count() <= 1),
        "expected a version or group/version",
    );
    kind.must(kind.as_str().is_some(), "must be a string")
        .format(|kind| names::dns_1035_label(&kind.to_lowercase()));
    let meta = resource.get("metadata");
    meta.get("name").format(names::path_segment);
    meta.get("namespace").format(names::dns_label);
    meta.get("labels").labels();
    meta.get("annotations").annotations();
}
