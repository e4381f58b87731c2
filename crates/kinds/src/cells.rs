//! How table cells show lists, selectors and missing values.

use std::fmt::Display;

use itertools::Itertools;

use crate::{Column, Definition, Field};

pub const NONE: &str = "<none>";
pub const UNSET: &str = "<unset>";

pub fn or(text: impl Display, otherwise: &str) -> String {
    Some(text.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| otherwise.into())
}

/// The first three of `count` items, and how many more there are.
pub fn abridged(items: impl Iterator<Item = impl Display>, count: usize, otherwise: &str) -> String {
    const MAX_SHOWN: usize = 3;
    let shown = or(items.take(MAX_SHOWN).join(","), otherwise);
    if count > MAX_SHOWN { format!("{shown} + {} more...", count - MAX_SHOWN) } else { shown }
}

/// A string or a number, without quotes.
pub fn scalar(field: Field, otherwise: &str) -> String {
    let number = field.as_int().map(|number| number.to_string());
    number.unwrap_or_else(|| or(field.str(), otherwise))
}

/// The addresses in the status of a Service or an Ingress.
pub fn balancer_addresses(object: Field<'_>) -> impl Iterator<Item = &str> {
    let points = object.at("status.loadBalancer.ingress").items();
    points.filter_map(|point| point.get("ip").as_str().or(point.get("hostname").as_str())).sorted().dedup()
}

impl Column {
    pub(crate) fn created_at() -> Self {
        Self::new("Created At", "date", |object, _| object.at("metadata.creationTimestamp").value().clone())
    }

    pub(crate) fn boolean_at(name: &str, path: &'static str) -> Self {
        Self::new(name, "boolean", move |object, _| object.at(path).is_true().into())
    }

    /// How many entries these lists or maps have together. Kubernetes declares such columns as text.
    pub(crate) fn count_of(name: &str, paths: &'static [&'static str]) -> Self {
        Self::new(name, "string", move |object, _| {
            paths.iter().map(|path| object.at(path).len()).sum::<usize>().into()
        })
    }
}

impl Definition {
    /// Adds ` (default)` to the name of a class that has one of these annotations set to `true`.
    pub(crate) fn marking_default(mut self, annotations: &'static [&'static str]) -> Self {
        let mut name = Column::text("Name", move |class| {
            let is_default =
                annotations.iter().any(|mark| class.at("metadata.annotations").key(mark).str() == "true");
            [class.at("metadata.name").str(), if is_default { " (default)" } else { "" }].concat()
        });
        name.format = "name".into();
        self.columns[0] = name;
        self
    }
}
