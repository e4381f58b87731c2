//! Labels, annotations and label selectors.

use flyball_api::{Labels, Problem, Requirement, Selector, names, names::MAX_ANNOTATION_BYTES};

use super::{Field, Format};

impl Field<'_> {
    /// Each key of this map has the format.
    pub fn keys(self, format: Format) -> Self {
        self.entries().for_each(|(key, _)| self.part_has_format(key, format));
        self
    }

    /// Checks a key, or another piece of this field, and reports it here.
    pub fn part_has_format(self, part: &str, format: Format) {
        if let Err(expected) = format(part) {
            self.report_showing(Problem::Invalid, &part.into(), expected);
        }
    }

    pub fn labels(self) -> Self {
        self.entries().for_each(|(_, value)| self.part_has_format(value.str(), names::label_value));
        self.keys(names::qualified_name)
    }

    pub fn annotations(self) -> Self {
        if self.entries().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_ANNOTATION_BYTES {
            self.report(Problem::TooLong, format_args!("may not be more than {MAX_ANNOTATION_BYTES} bytes"));
        }
        self.keys(|key| names::qualified_name(&key.to_lowercase()))
    }

    /// A `LabelSelector`.
    pub fn label_selector(self) -> Self {
        self.get("matchLabels").labels();
        for expression in self.get("matchExpressions").items() {
            let (operator, values) = (expression.get("operator"), expression.get("values"));
            match operator.str() {
                "In" | "NotIn" if values.is_empty() => values.missing("`In` and `NotIn` need values"),
                "Exists" | "DoesNotExist" if !values.is_empty() => {
                    values.forbid("`Exists` and `DoesNotExist` take no values");
                }
                "In" | "NotIn" | "Exists" | "DoesNotExist" => {}
                _ => operator.invalid("not a valid selector operator"),
            }
            expression.get("key").format(names::qualified_name);
            values.each_has_format(names::label_value);
        }
        self
    }

    /// Each string of this list has the format.
    pub fn each_has_format(self, format: Format) -> Self {
        for item in self.items() {
            item.format(format);
        }
        self
    }

    /// Reads a `LabelSelector`, unless it is absent or malformed.
    pub fn selector(self) -> Option<Selector> {
        let mut selector = self.present()?.get("matchLabels").map_selector();
        for expression in self.get("matchExpressions").items() {
            let values: Vec<_> = expression.get("values").strs().collect();
            let (key, operator) = (expression.get("key").str(), expression.get("operator").str());
            selector.0.push(Requirement::new(key, operator, &values).ok()?);
        }
        selector.0.sort();
        Some(selector)
    }

    /// Reads a map as the selector that requires each of its entries.
    pub fn map_selector(self) -> Selector {
        Selector::exactly(self.entries().map(|(key, value)| (key, value.str())))
    }

    pub fn to_labels(self) -> Labels {
        self.entries().map(|(key, value)| (key, value.str())).collect()
    }
}
