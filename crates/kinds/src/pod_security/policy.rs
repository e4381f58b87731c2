//! What a namespace's `pod-security.kubernetes.io` labels ask for.

use std::{fmt, str::FromStr};

use flyball_api::{FieldError, Labels, Problem};

const ENFORCE: [&str; 2] =
    ["pod-security.kubernetes.io/enforce", "pod-security.kubernetes.io/enforce-version"];
const AUDIT: [&str; 2] = ["pod-security.kubernetes.io/audit", "pod-security.kubernetes.io/audit-version"];
const WARN: [&str; 2] = ["pod-security.kubernetes.io/warn", "pod-security.kubernetes.io/warn-version"];

/// The standard of each mode.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub enforce: Standard,
    pub audit: Standard,
    pub warn: Standard,
}

/// A level, as one version of Kubernetes defines it.
#[derive(Clone, Copy, Debug)]
pub struct Standard {
    pub level: Level,
    pub version: Version,
}

/// In order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Privileged,
    Baseline,
    Restricted,
}

/// In order of age. A version that is yet to come has the checks of the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// With its minor version.
    V1(u64),
    Latest,
}

impl Policy {
    pub fn of_labels(labels: &Labels) -> Self {
        Self::parse(|key| labels.get(key).map(|value| value.as_str())).0
    }

    /// Also returns what is wrong with the labels. A bad `enforce` counts as `restricted`, so that a
    /// misspelling lets nothing in; any other bad label counts as `privileged` or `latest`.
    pub fn parse<'a>(label: impl Fn(&str) -> Option<&'a str>) -> (Self, Vec<FieldError>) {
        let mut errors = Vec::new();
        let mut mode = |[level, version]: [&str; 2], if_invalid| Standard {
            level: label(level)
                .map_or(Level::Privileged, |it| parse(level, it, &mut errors).unwrap_or(if_invalid)),
            version: label(version).and_then(|it| parse(version, it, &mut errors)).unwrap_or(Version::Latest),
        };
        let enforce = mode(ENFORCE, Level::Restricted);
        let (audit, mut warn) = (mode(AUDIT, Level::Privileged), mode(WARN, Level::Privileged));
        // Whoever applies a workload is told that its pods will be refused.
        if label(WARN[0]).is_none() && enforce.level > Level::Privileged {
            let version = if label(WARN[1]).is_some() { warn.version } else { enforce.version };
            warn = Standard { level: enforce.level, version };
        }
        (Self { enforce, audit, warn }, errors)
    }
}

fn parse<T: FromStr<Err = &'static str>>(key: &str, value: &str, errors: &mut Vec<FieldError>) -> Option<T> {
    let invalid = |expected| FieldError::new(format!("metadata.labels[{key}]"), Problem::Invalid, expected);
    value.parse().map_err(|expected| errors.push(invalid(expected).showing(&value.into()))).ok()
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "privileged" => Ok(Self::Privileged),
            "baseline" => Ok(Self::Baseline),
            "restricted" => Ok(Self::Restricted),
            _ => Err("must be one of privileged, baseline, restricted"),
        }
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let minor = text.strip_prefix("v1.").and_then(|minor| minor.parse().ok());
        let version = minor.map_or(Self::Latest, Self::V1);
        // Only the one spelling: `v1.09` is no version.
        if version.to_string() == text { Ok(version) } else { Err(r#"must be "latest" or "v1.x""#) }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::V1(minor) => write!(f, "v1.{minor}"),
            Self::Latest => f.write_str("latest"),
        }
    }
}

impl fmt::Display for Standard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Privileged => "privileged",
            Level::Baseline => "baseline",
            Level::Restricted => "restricted",
        };
        write!(f, "{level}:{}", self.version)
    }
}
