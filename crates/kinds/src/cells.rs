//! The ways in which table cells spell lists, selectors and absence.

use std::fmt::Display;

use itertools::Itertools;

use crate::{Column, Field};

pub const NONE: &str = "<none>";
pub const UNSET: &str = "<unset>";

pub fn or(text: impl Display, otherwise: &str) -> String {
    Some(text.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| otherwise.into())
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

    /// How many entries these lists or maps have together. Kubernetes declares such columns as text.
    pub(crate) fn count_of(name: &str, paths: &'static [&'static str]) -> Self {
        Self::new(name, "string", move |object, _| {
            paths.iter().map(|path| object.at(path).len()).sum::<usize>().into()
        })
    }
}
