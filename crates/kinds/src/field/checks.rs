//! The usual checks. They chain, and after one has failed the rest of its chain stays silent.

use std::{collections::HashSet, fmt::Display, hash::Hash, ops::RangeInclusive};

use flyball_api::{Problem, Quantity};

use super::{Field, Format};
use crate::formats;

impl<'a> Field<'a> {
    /// Neither absent, an empty string nor an empty list.
    pub fn required(self) -> Self {
        let is_blank =
            !self.is_set() || self.as_str() == Some("") || self.value.is_array() && self.is_empty();
        if is_blank {
            self.missing("");
            return self.as_absent();
        }
        self
    }

    /// Must be absent.
    pub fn forbidden(self, why: impl Display) -> Self {
        self.check(false, || self.forbid(why))
    }

    /// Invalid unless `holds`.
    pub fn must(self, holds: bool, detail: impl Display) -> Self {
        self.check(holds, || self.invalid(detail))
    }

    pub fn one_of(self, supported: &[&str]) -> Self {
        self.check(supported.contains(&self.str()), || self.unsupported(supported))
    }

    pub fn format(self, format: Format) -> Self {
        match self.as_str().map(format) {
            Some(Err(expected)) => self.must(false, expected),
            _ => self,
        }
    }

    pub fn in_range(self, range: RangeInclusive<i64>) -> Self {
        let (least, most) = (range.start(), range.end());
        self.must(range.contains(&self.int()), format_args!("must be between {least} and {most}, inclusive"))
    }

    /// The number of a port or, where a string may stand, its name.
    pub fn port(self) -> Self {
        if self.value.is_string() { self.format(formats::port_name) } else { self.in_range(1..=65535) }
    }

    /// For a number or a quantity.
    pub fn at_least(self, least: i64) -> Self {
        let holds = self.amount() >= Quantity::from_units(least);
        self.must(holds, format_args!("must be greater than or equal to {least}"))
    }

    /// For a number or a quantity.
    pub fn non_negative(self) -> Self {
        self.at_least(0)
    }

    /// For a number or a quantity.
    pub fn positive(self) -> Self {
        self.must(self.amount() > Quantity::ZERO, "must be greater than zero")
    }

    pub fn max_bytes(self, most: usize) -> Self {
        let complain = || self.report(Problem::TooLong, format_args!("may not be more than {most} bytes"));
        self.check(self.len() <= most, complain)
    }

    pub fn max_items(self, most: usize) -> Self {
        let detail = format_args!("must have at most {most} items");
        self.check(self.len() <= most, || self.report_showing(Problem::TooMany, &self.len().into(), detail))
    }

    /// A number that is not negative, or a string such as `25%`.
    pub fn int_or_percent(self) -> Self {
        match self.as_str() {
            Some(_) => self.must(self.percent().is_some(), "a string must be a percentage, such as '25%'"),
            None => self.non_negative(),
        }
    }

    pub fn at_most_100_percent(self) -> Self {
        self.must(self.percent().is_none_or(|percent| percent <= 100), "must not be greater than 100%")
    }

    /// The number in a string such as `25%`.
    pub fn percent(self) -> Option<i64> {
        let digits = self.as_str()?.strip_suffix('%')?;
        let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        is_number.then(|| digits.parse().unwrap_or(i64::MAX))
    }

    /// No two items of this list have the same string in their field `key`.
    pub fn unique(self, key: &'a str) -> Self {
        Self::all_distinct(self.items().map(|item| item.get(key)));
        self
    }

    /// No two items of this list have the same key.
    pub fn unique_by<K: Hash + Eq>(self, key: impl Fn(Self) -> K) -> Self {
        let mut seen = HashSet::new();
        self.items().filter(|item| !seen.insert(key(*item))).for_each(Self::duplicate);
        self
    }

    /// None of these strings repeats an earlier one. Empty ones do not count.
    pub fn all_distinct(fields: impl IntoIterator<Item = Self>) {
        let mut seen = HashSet::new();
        let repeats = fields.into_iter().filter(|field| !field.is_empty() && !seen.insert(field.str()));
        repeats.for_each(Self::duplicate);
    }

    /// The first of these fields that is set, with its name. Any further one is an error.
    pub fn at_most_one_of(self, names: &[&'a str], what: &str) -> Option<(&'a str, Self)> {
        let mut chosen = names.iter().filter_map(|&name| Some((name, self.get(name).present()?)));
        let first = chosen.next();
        chosen.for_each(|(_, extra)| extra.forbid(format_args!("may not specify more than 1 {what}")));
        first
    }

    /// As [`Field::at_most_one_of`], and if this struct is present, none is an error too.
    pub fn exactly_one_of(self, names: &[&'a str], what: &str) -> Option<(&'a str, Self)> {
        let chosen = self.at_most_one_of(names, what);
        if chosen.is_none() && self.is_set() {
            self.missing(format_args!("must specify a {what}"));
        }
        chosen
    }

    /// Setting and removing count as changes.
    pub fn immutable(self, old: Field) -> Self {
        if self.value != old.value {
            self.invalid("field is immutable");
        }
        self
    }

    /// Each of these fields of a struct is as it was in `old`.
    pub fn immutable_fields(self, old: Field, names: &[&str]) {
        for name in names {
            self.get(name).immutable(old.get(name));
        }
    }

    fn amount(self) -> Quantity {
        self.quantity().unwrap_or(Quantity::from_units(self.int()))
    }

    fn check(self, holds: bool, complain: impl FnOnce()) -> Self {
        if holds || !self.is_set() {
            return self;
        }
        complain();
        self.as_absent()
    }
}
