//! Field selectors: `spec.nodeName=a,status.phase!=Failed`. A backslash escapes `\`, `,` and `=` in a value.

use std::{fmt, str::FromStr};

use smol_str::SmolStr;

use super::{SelectorError, check_length};

const ESCAPED: [char; 3] = ['\\', ',', '='];

/// Matches the objects that meet every term, so the default matches all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldSelector(pub Vec<FieldTerm>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldTerm {
    pub field: SmolStr,
    /// False for `!=`.
    pub equal: bool,
    pub value: SmolStr,
}

impl FieldSelector {
    pub fn equal(field: &str, value: &str) -> Self {
        Self(vec![FieldTerm { field: field.into(), equal: true, value: value.into() }])
    }

    /// `value_of` gives the empty string for a field that is unset.
    pub fn matches<'a>(&self, value_of: impl Fn(&str) -> &'a str) -> bool {
        self.0.iter().all(|term| (value_of(&term.field) == term.value) == term.equal)
    }

    /// The value that every match has in this field.
    pub fn required(&self, field: &str) -> Option<&SmolStr> {
        self.0.iter().find(|term| term.equal && term.field == field).map(|term| &term.value)
    }
}

impl FromStr for FieldSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        check_length(text)?;
        let mut escaping = false;
        let is_separator = |c| {
            let separates = c == ',' && !escaping;
            escaping = c == '\\' && !escaping;
            separates
        };
        let terms = text.split(is_separator).filter(|term| !term.is_empty());
        terms.map(parse_term).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_term(term: &str) -> Result<FieldTerm, SelectorError> {
    let malformed = |why| SelectorError(format!("{term:?} {why}"));
    let (field, rest) = term.split_once('=').ok_or_else(|| malformed("has none of =, == and !="))?;
    let (field, equal, escaped) = match field.strip_suffix('!') {
        Some(field) => (field, false, rest),
        None => (field, true, rest.strip_prefix('=').unwrap_or(rest)),
    };
    let mut value = String::new();
    let mut characters = escaped.chars();
    while let Some(character) = characters.next() {
        value.push(match character {
            '\\' => characters
                .next()
                .filter(|c| ESCAPED.contains(c))
                .ok_or_else(|| malformed("has a bad escape"))?,
            '=' => return Err(malformed("has an unescaped = in its value")),
            plain => plain,
        });
    }
    Ok(FieldTerm { field: field.into(), equal, value: value.into() })
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, term) in self.0.iter().enumerate() {
            write!(
                f,
                "{}{}{}",
                if index > 0 { "," } else { "" },
                term.field,
                if term.equal { "=" } else { "!=" }
            )?;
            for character in term.value.chars() {
                write!(f, "{}{character}", if ESCAPED.contains(&character) { "\\" } else { "" })?;
            }
        }
        Ok(())
    }
}
