//! The text of a label selector: `app=web,tier in (a,b),!canary`.

use std::str::FromStr;

use super::{Requirement, Selector, SelectorError, check_length};
use crate::names;

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        check_length(text)?;
        let mut input = Input(text.trim_start());
        if input.0.is_empty() {
            return Ok(Self::default());
        }
        let requirements = input.separated_by_commas(Input::requirement)?;
        if input.0.is_empty() { Ok(Self(requirements)) } else { Err(input.expected("',' or the end")) }
    }
}

/// What is left to read. It never starts with white space.
struct Input<'a>(&'a str);

impl<'a> Input<'a> {
    fn requirement(&mut self) -> Result<Requirement, SelectorError> {
        if self.take("!") {
            return Requirement::new::<&str>(self.word(), "DoesNotExist", &[]);
        }
        let key = self.word();
        for (symbol, operator) in [("==", "In"), ("=", "In"), ("!=", "NotIn"), (">", "Gt"), ("<", "Lt")] {
            if self.take(symbol) {
                return Requirement::new(key, operator, &[self.value()?]);
            }
        }
        let operator_expected = self.expected("one of =, ==, !=, <, >, in and notin");
        match self.word() {
            "" => Requirement::new::<&str>(key, "Exists", &[]),
            "in" => Requirement::new(key, "In", &self.set()?),
            "notin" => Requirement::new(key, "NotIn", &self.set()?),
            _ => Err(operator_expected),
        }
    }

    fn set(&mut self) -> Result<Vec<&'a str>, SelectorError> {
        if !self.take("(") {
            return Err(self.expected("'('"));
        }
        let values = self.separated_by_commas(Self::value)?;
        if self.take(")") { Ok(values) } else { Err(self.expected("',' or ')'")) }
    }

    fn value(&mut self) -> Result<&'a str, SelectorError> {
        let value = self.word();
        names::label_value(value)
            .map_err(|expected| SelectorError(format!("value {value:?}: {expected}")))?;
        Ok(value)
    }

    fn separated_by_commas<T>(
        &mut self,
        item: fn(&mut Self) -> Result<T, SelectorError>,
    ) -> Result<Vec<T>, SelectorError> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn word(&mut self) -> &'a str {
        let end = self.0.find(|c: char| c.is_whitespace() || "=!<>(),".contains(c));
        let (word, rest) = self.0.split_at(end.unwrap_or(self.0.len()));
        self.0 = rest.trim_start();
        word
    }

    fn take(&mut self, symbol: &str) -> bool {
        let rest = self.0.strip_prefix(symbol);
        self.0 = rest.unwrap_or(self.0).trim_start();
        rest.is_some()
    }

    fn expected(&self, what: &str) -> SelectorError {
        SelectorError(format!("expected {what} at {:?}", &self.0[..self.0.floor_char_boundary(40)]))
    }
}
