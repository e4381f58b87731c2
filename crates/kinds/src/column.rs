//! The columns of `kubectl get`. Each knows how to fill its cell.

use std::sync::Arc;

use flyball_api::SmolStr;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::Field;

type Cell = dyn Fn(Field, Timestamp) -> Value + Send + Sync;

#[derive(Clone)]
pub struct Column {
    pub name: SmolStr,
    /// An OpenAPI type.
    pub data_type: SmolStr,
    pub format: SmolStr,
    pub description: SmolStr,
    /// Above 0 for a column of `-o wide`.
    pub priority: i32,
    cell: Arc<Cell>,
}

impl Column {
    pub fn new(
        name: &str,
        data_type: &str,
        cell: impl Fn(Field, Timestamp) -> Value + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            data_type: data_type.into(),
            format: SmolStr::default(),
            description: SmolStr::default(),
            priority: 0,
            cell: Arc::new(cell),
        }
    }

    pub fn text(name: &str, cell: impl Fn(Field) -> String + Send + Sync + 'static) -> Self {
        Self::new(name, "string", move |object, _| cell(object).into())
    }

    /// The string at `path`, or `otherwise` if it is empty.
    pub fn text_at(name: &str, path: &'static str, otherwise: &'static str) -> Self {
        Self::text(name, move |object| object.at(path).unless_zero().as_str().unwrap_or(otherwise).into())
    }

    pub fn integer_at(name: &str, path: &'static str) -> Self {
        Self::new(name, "integer", move |object, _| object.at(path).int().into())
    }

    /// How long ago the time at `path` was, or `otherwise` if there is none.
    pub fn since(name: &str, path: &'static str, otherwise: &'static str) -> Self {
        Self::new(name, "string", move |object, now| {
            object.at(path).time().map_or_else(|| otherwise.into(), |then| Self::elapsed(then, now)).into()
        })
    }

    pub fn age() -> Self {
        Self::since("Age", "metadata.creationTimestamp", "<unknown>")
    }

    pub(crate) fn name() -> Self {
        Self { format: "name".into(), ..Self::text_at("Name", "metadata.name", "") }
    }

    /// Kubernetes declares some columns of numbers so.
    pub fn declared_as_text(self) -> Self {
        Self { data_type: "string".into(), ..self }
    }

    pub fn wide(self) -> Self {
        Self { priority: 1, ..self }
    }

    /// As an entry of a `Table`'s `columnDefinitions`.
    pub fn to_json(&self) -> Value {
        let Self { name, data_type, format, description, priority, .. } = self;
        json!({"name": name, "type": data_type, "format": format, "description": description, "priority": priority})
    }

    pub(crate) fn cell(&self, object: Field, now: Timestamp) -> Value {
        (self.cell)(object, now)
    }

    /// A span in kubectl's style, which gets coarser as it grows: `90s`, `5m30s`, `3h`, `2y40d`.
    pub fn elapsed(from: Timestamp, to: Timestamp) -> String {
        const SECOND: (i64, char) = (1, 's');
        const MINUTE: (i64, char) = (60, 'm');
        const HOUR: (i64, char) = (3600, 'h');
        const DAY: (i64, char) = (24 * HOUR.0, 'd');
        const YEAR: (i64, char) = (365 * DAY.0, 'y');

        let seconds = to.duration_since(from).as_secs();
        let ((size, unit), finer) = match seconds {
            ..-1 => return "<invalid>".into(),
            -1 => return "0s".into(),
            s if s < 2 * MINUTE.0 => (SECOND, None),
            s if s < 10 * MINUTE.0 => (MINUTE, Some(SECOND)),
            s if s < 3 * HOUR.0 => (MINUTE, None),
            s if s < 8 * HOUR.0 => (HOUR, Some(MINUTE)),
            s if s < 2 * DAY.0 => (HOUR, None),
            s if s < 8 * DAY.0 => (DAY, Some(HOUR)),
            s if s < 2 * YEAR.0 => (DAY, None),
            s if s < 8 * YEAR.0 => (YEAR, Some(DAY)),
            _ => (YEAR, None),
        };
        match finer.map(|(finer_size, finer_unit)| (seconds % size / finer_size, finer_unit)) {
            Some((rest @ 1.., finer_unit)) => format!("{}{unit}{rest}{finer_unit}", seconds / size),
            _ => format!("{}{unit}", seconds / size),
        }
    }
}
