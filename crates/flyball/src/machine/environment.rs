//! A daemon's settings, in a file that both systemd and a shell can read.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt::Write,
};

use anyhow::{Context, Result};

/// Variables, and with no value those that should not be set.
#[derive(Default)]
pub struct Environment(BTreeMap<String, Option<OsString>>);

impl Environment {
    pub fn parse(text: &str) -> Result<Self> {
        let mut environment = Self::default();
        for (name, value) in text.lines().filter_map(assignment) {
            let words =
                shlex::split(value).with_context(|| format!("the value of {name} has an open quote"))?;
            environment.set(name, words.join(" "));
        }
        Ok(environment)
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.set_or_clear(name, Some(value));
    }

    pub fn set_or_clear(&mut self, name: &str, value: Option<impl AsRef<OsStr>>) {
        self.0.insert(name.into(), value.map(|value| value.as_ref().into()));
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_ref()?.to_str()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.0.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    /// The text of a file that has these settings, and whatever else the `old` one had.
    pub fn merged_into(&self, old: &str) -> Result<String> {
        let kept =
            old.lines().filter(|line| assignment(line).is_none_or(|(name, _)| !self.0.contains_key(name)));
        let mut text: String = kept.flat_map(|line| [line, "\n"]).collect();
        for (name, value) in self.variables() {
            let line = value.to_str().filter(|value| !value.contains(char::is_control));
            let line =
                line.with_context(|| format!("{name} cannot be {value:?}, which is not one line of text"))?;
            writeln!(text, "{name}={}", shlex::try_quote(line)?)?;
        }
        Ok(text)
    }
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    (!name.trim().starts_with(['#', ';'])).then_some((name.trim(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_keep_the_operators_lines_and_values_stay_text() {
        let mut changes = Environment::default();
        changes.set("A", r#"it's "$HOME" \ #1"#);
        changes.set_or_clear("B", None::<&str>);
        let text = changes.merged_into("# A=note\nA=old\nB=old\nC=mine").unwrap();
        assert!(text.starts_with("# A=note\nC=mine\nA="), "{text}");
        let read = Environment::parse(&text).unwrap();
        assert_eq!(["A", "B", "C"].map(|name| read.get(name)), [changes.get("A"), None, Some("mine")]);

        changes.set("A", "x\nD=smuggled");
        assert!(changes.merged_into("").is_err());
    }
}
