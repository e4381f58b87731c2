//! Semantic versions.

use itertools::Itertools;
use semver::Version;

use super::operators::in_range;
use super::{Budget, EvalError, EvalResult, Signatures, Type, Val};

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["isSemver"], &[String], Bool);
    all.global(&["isSemver"], &[String, Bool], Bool);
    all.global(&["semver"], &[String], Semver);
    all.global(&["semver"], &[String, Bool], Semver);
    all.method(&["major", "minor", "patch"], &[Semver], Int);
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], _: &Budget) -> EvalResult<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("isSemver", [String(text), lenient @ ..]) => Bool(version(text, lenient).is_ok()),
        ("semver", [String(text), lenient @ ..]) => Semver(version(text, lenient)?.into()),
        ("major", [Semver(version)]) => Int(in_range(version.major.try_into().ok())?),
        ("minor", [Semver(version)]) => Int(in_range(version.minor.try_into().ok())?),
        ("patch", [Semver(version)]) => Int(in_range(version.patch.try_into().ok())?),
        _ => return Err(EvalError::NoOverload),
    })
}

/// The lenient reading takes `v1.02` for `1.2.0`.
fn version(text: &str, lenient: &[Val]) -> Result<Version, EvalError> {
    let padded = |part: &str| match part.trim_start_matches('0') {
        _ if part.len() <= 1 => part.to_owned(),
        digits if digits.starts_with(|c: char| c.is_ascii_digit()) => digits.to_owned(),
        rest => format!("0{rest}"),
    };
    let parsed = if matches!(lenient, [Val::Bool(true)]) {
        let parts: Vec<_> = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(padded).collect();
        Version::parse(&parts.into_iter().pad_using(3, |_| "0".into()).join("."))
    } else {
        Version::parse(text)
    };
    let version = parsed.map_err(EvalError::because)?;
    let is_too_large =
        |label: &str| label.parse::<u64>().is_err() && label.bytes().all(|byte| byte.is_ascii_digit());
    let is_valid = !version.pre.split_terminator('.').any(is_too_large);
    in_range(is_valid.then_some(version))
}
