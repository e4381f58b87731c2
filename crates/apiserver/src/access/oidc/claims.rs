//! From the claims of an ID token, whose signature is good, to a user.

use flyball_api::SmolStr;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use smol_str::format_smolstr;

use super::options::OidcOptions;
use crate::revocation::{Lineage, Revocation, Subject};
use crate::users::{self, AUTHENTICATED};
use crate::{Cache, User};

/// How far the provider's clock may be ahead of this server's.
const CLOCK_LEEWAY: SignedDuration = SignedDuration::from_secs(60);
/// What starts the names to which Kubernetes gives a meaning.
const SYSTEM_PREFIX: &str = "system:";

pub fn user(
    issuer: &str,
    options: &OidcOptions,
    claims: &Value,
    cache: &Cache,
    now: Timestamp,
) -> Result<User, &'static str> {
    let is_for_us = |id: &String| strings(&claims["aud"]).is_some_and(|all| all.contains(&id.as_str()));
    if claims["iss"] != issuer || !options.oidc_client_id.as_ref().is_some_and(is_for_us) {
        return Err("the token is meant for another audience");
    }
    let expiry = time(&claims["exp"]).filter(|&expiry| expiry > now).ok_or("the token has expired")?;
    let issued = time(&claims["iat"]);
    if issued.max(time(&claims["nbf"])).is_some_and(|start| start.duration_since(now) > CLOCK_LEEWAY) {
        return Err("the token is not valid yet");
    }
    if options.oidc_required_claim.iter().any(|(claim, value)| claims[claim] != *value) {
        return Err("the token lacks a required claim");
    }
    let name = name(issuer, options, claims)?;
    let id = claims["jti"].as_str().map(|id| vec![format!("JTI={id}")]);
    Ok(User {
        groups: groups(options, claims)?,
        extra: id.map(|id| ("authentication.kubernetes.io/credential-id".into(), id)).into_iter().collect(),
        lineage: lineage(cache, Subject::User(name.clone()), issued)?,
        expiry: Some(expiry),
        name,
        ..User::default()
    })
}

fn name(issuer: &str, options: &OidcOptions, claims: &Value) -> Result<SmolStr, &'static str> {
    let claim = &options.oidc_username_claim;
    let name = claims[claim].as_str().filter(|name| !name.is_empty()).ok_or("the token names no user")?;
    let is_email = claim == "email";
    if is_email && claims.get("email_verified").is_some_and(|verified| verified != true) {
        return Err("the token's email address is not verified");
    }
    let name = match options.oidc_username_prefix.as_deref().unwrap_or_default() {
        "" if !is_email => format_smolstr!("{issuer}#{name}"),
        "-" => name.into(),
        prefix => format_smolstr!("{prefix}{name}"),
    };
    if name.starts_with(SYSTEM_PREFIX) || users::is_reserved(&name) {
        return Err("the token names a user that is reserved for the cluster");
    }
    Ok(name)
}

fn groups(options: &OidcOptions, claims: &Value) -> Result<Vec<SmolStr>, &'static str> {
    let stated = options.oidc_groups_claim.as_ref().map_or(&Value::Null, |claim| &claims[claim]);
    let stated = strings(stated).ok_or("the token's groups are not strings")?;
    let prefix = options.oidc_groups_prefix.as_deref().unwrap_or_default();
    let groups = stated.into_iter().map(|group| format_smolstr!("{prefix}{group}"));
    Ok(groups.filter(|group| !group.starts_with(SYSTEM_PREFIX)).chain([AUTHENTICATED.into()]).collect())
}

/// A provider's token states no lineage, so only its time tells whether it came before a revocation. With the
/// leeway, that covers every token that could have been accepted by then.
fn lineage(cache: &Cache, holder: Subject, issued: Option<Timestamp>) -> Result<Lineage, &'static str> {
    let revocation = Revocation::of(cache, &holder).map_err(|_| "the user's revocation cannot be read")?;
    let is_later =
        |it: &Revocation| issued.is_some_and(|issued| issued.duration_since(it.time) > CLOCK_LEEWAY);
    if !revocation.as_ref().is_none_or(is_later) {
        return Err("the token has been revoked");
    }
    Ok(Lineage::after(holder, revocation.as_ref()))
}

/// A claim that may be absent, one string or a list of them.
fn strings(claim: &Value) -> Option<Vec<&str>> {
    match claim {
        Value::Null => Some(Vec::new()),
        Value::Array(items) => items.iter().map(Value::as_str).collect(),
        one => Some(vec![one.as_str()?]),
    }
}

/// Seconds since 1970, which may have a fraction.
fn time(claim: &Value) -> Option<Timestamp> {
    let second = (claim.as_f64()? as i64).clamp(0, Timestamp::MAX.as_second());
    Timestamp::from_second(second).ok()
}
