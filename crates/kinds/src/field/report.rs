//! Reporting an error or a warning at a cursor's path.

use std::{fmt::Display, ptr};

use flyball_api::{FieldError, FieldErrors, Problem};
use flyball_schema::Schema;
use itertools::Itertools;
use serde_json::Value;

use super::{Field, builtin_schema, schema_under};

const MAX_WARNINGS: usize = 50;

impl Field<'_> {
    /// The value is wrong. It is shown, so use [`Field::report`] for a secret.
    pub fn invalid(self, detail: impl Display) {
        self.report_showing(Problem::Invalid, self.value, detail);
    }

    pub fn missing(self, detail: impl Display) {
        self.report(Problem::Required, detail);
    }

    pub fn forbid(self, detail: impl Display) {
        self.report(Problem::Forbidden, detail);
    }

    pub fn duplicate(self) {
        self.report_showing(Problem::Duplicate, self.value, "");
    }

    /// The value names something that is not there.
    pub fn not_found(self) {
        self.report_showing(Problem::NotFound, self.value, "");
    }

    pub fn unsupported(self, supported: &[&str]) {
        let supported = supported.iter().format_with(", ", |value, f| f(&format_args!("{value:?}")));
        self.report_showing(Problem::NotSupported, self.value, format_args!("supported values: {supported}"));
    }

    /// Reports without showing the value.
    pub fn report(self, problem: Problem, detail: impl Display) {
        self.report_showing(problem, &Value::Null, detail);
    }

    pub fn report_showing(self, problem: Problem, shown: &Value, detail: impl Display) {
        let mut errors = self.document.errors.borrow_mut();
        if self.document.reports.get() < FieldErrors::MAX {
            self.document.reports.update(|reports| reports + 1);
            let error = FieldError::new(self.path(), problem, detail.to_string());
            errors.push(if shown.is_null() { error } else { error.showing(shown) });
        }
    }

    /// Passes on an error that was found in another form of this object.
    pub fn relay(self, error: FieldError) {
        self.document.errors.borrow_mut().push(error);
    }

    /// Warns, with this field's path in front unless it is the root.
    pub fn warn(self, text: impl Display) {
        let mut warnings = self.document.warnings.borrow_mut();
        if warnings.len() < MAX_WARNINGS {
            let path = self.path();
            warnings.push(if path.is_empty() { text.to_string() } else { format!("{path}: {text}") });
        }
    }

    /// Such as `spec.containers[0].resources.limits[cpu]`.
    pub fn path(self) -> String {
        let mut steps = steps_to(self.document.root, self.anchor).unwrap_or_default();
        steps.reverse();
        steps.extend(self.beyond.into_iter().filter(|name| !name.is_empty()).map(Step::Name));
        let mut path = String::new();
        let root = builtin_schema(self.document.root);
        let mut schema = root.as_ref();
        for step in steps {
            let is_map = schema.is_some_and(|schema| schema.values().is_some());
            schema = schema.and_then(|schema| match step {
                Step::Index(_) => Schema::items(schema),
                Step::Name(name) => schema_under(schema, name),
            });
            match step {
                Step::Name(key) if is_map => path += &format!("[{key}]"),
                Step::Index(index) => path += &format!("[{index}]"),
                Step::Name(name) if path.is_empty() => path += name,
                Step::Name(name) => path += &format!(".{name}"),
            }
        }
        path
    }
}

enum Step<'a> {
    Name(&'a str),
    Index(usize),
}

/// The steps from `from` down to the very value `to`, last one first.
fn steps_to<'a>(from: &'a Value, to: &Value) -> Option<Vec<Step<'a>>> {
    if ptr::eq(from, to) {
        return Some(Vec::new());
    }
    let through = |step, child| {
        let mut steps = steps_to(child, to)?;
        steps.push(step);
        Some(steps)
    };
    match from {
        Value::Array(items) => items.iter().enumerate().find_map(|(i, item)| through(Step::Index(i), item)),
        Value::Object(fields) => fields.iter().find_map(|(name, value)| through(Step::Name(name), value)),
        _ => None,
    }
}
