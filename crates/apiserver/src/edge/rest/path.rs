//! From a method and a path to a verb and its target.

use std::borrow::Cow;

use flyball_api::{ApiError, ObjectKey, ResourceId, names};
use http::Method;
use percent_encoding::percent_decode_str;

use crate::{
    Target,
    edge::{
        head::Query,
        request::{Verb, no_such_method},
    },
    registry::no_such_resource,
};

#[derive(Clone, Copy, PartialEq)]
pub enum PathStyle {
    Own,
    /// For an aggregated server, whose paths may go on below a subresource, and whose resources may have dots, as
    /// the names of metrics do.
    Aggregated,
}

/// The target is absent for a path that names no resource.
pub fn parse(
    method: &Method,
    path: &str,
    query: &Query,
    style: PathStyle,
) -> Result<(Verb, Option<Target>), ApiError> {
    let segments = path.trim_matches('/').split('/').map(|segment| percent_decode_str(segment).decode_utf8());
    let segments: Result<Vec<Cow<str>>, _> = segments.collect();
    let segments = segments.map_err(|_| ApiError::bad_request("the path is not valid UTF-8"))?;
    let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    let (group, version, rest) = match segments[..] {
        ["api", version, _, ..] => ("", version, &segments[2..]),
        ["apis", group, version, _, ..] => (group, version, &segments[3..]),
        _ => return Ok((Verb::Method(method.as_str().to_lowercase().into()), None)),
    };
    if segments.contains(&"") {
        return Err(no_such_resource());
    }
    let (is_watch_path, rest) = match rest {
        ["watch", rest @ ..] => (true, rest),
        _ => (false, rest),
    };
    let target = target(group, version, rest, style)?;
    let (is_named, is_whole) = (!target.key.name.is_empty(), target.subresource.is_empty());
    let verb = match (method.as_str(), is_named) {
        ("GET", _) if is_watch_path && is_whole => Verb::Watch,
        _ if is_watch_path => return Err(no_such_method()),
        ("GET", false) if query.flag("watch") => Verb::Watch,
        ("GET" | "HEAD", false) => Verb::List,
        ("GET" | "HEAD", true) => Verb::Get,
        ("POST", _) if !is_named || !is_whole || style == PathStyle::Aggregated => Verb::Create,
        ("PUT", true) => Verb::Update,
        ("PATCH", true) => Verb::Patch,
        ("DELETE", true) => Verb::Delete,
        ("DELETE", false) => Verb::DeleteCollection,
        ("OPTIONS", true) if target.subresource == "proxy" => Verb::Method("options".into()),
        _ => return Err(no_such_method()),
    };
    Ok((verb, Some(target)))
}

/// Splits the path of a `proxy` subresource from the path that it passes on, which is empty or starts with a slash.
pub fn split_proxied(path: &str) -> Option<(&str, &str)> {
    fn skip_name(path: &str) -> Option<&str> {
        path.split_once('/').map(|(_, rest)| rest)
    }
    let named = match path.strip_prefix("/api/v1/namespaces/").and_then(skip_name) {
        Some(resource) => resource.strip_prefix("pods/").or_else(|| resource.strip_prefix("services/"))?,
        None => path.strip_prefix("/api/v1/nodes/")?,
    };
    let passed_on = skip_name(named)?.strip_prefix("proxy")?;
    (passed_on.is_empty() || passed_on.starts_with('/')).then(|| path.split_at(path.len() - passed_on.len()))
}

fn target(group: &str, version: &str, segments: &[&str], style: PathStyle) -> Result<Target, ApiError> {
    let (namespace, segments) = match segments {
        ["namespaces", _, "status" | "finalize"] => ("", segments),
        ["namespaces", namespace, _, ..] => (*namespace, &segments[2..]),
        _ => ("", segments),
    };
    let part = |index: usize| segments.get(index).copied().unwrap_or_default();
    let (plural, name, subresource) = (part(0), part(1), part(2));
    let is_ordinary = segments.len() <= 3 && !plural.contains('.');
    if plural.is_empty() || plural.contains('*') || !is_ordinary && style == PathStyle::Own {
        return Err(no_such_resource());
    }
    // A dot would let the plural smuggle in a group.
    let plural = if is_ordinary { Cow::Borrowed(plural) } else { plural.replace('.', "%2E").into() };
    // The other server may resolve a `..` anywhere, and so reach what was not authorized.
    let names = if style == PathStyle::Own { &[name] } else { segments };
    for name in names.iter().chain([&namespace]).filter(|name| !name.is_empty()) {
        names::path_segment(name)
            .map_err(|why| ApiError::bad_request(format_args!("invalid name {name:?}: {why}")))?;
    }
    Ok(Target {
        resource: ResourceId::new(group, &plural),
        version: version.into(),
        key: ObjectKey::new(namespace, name),
        subresource: subresource.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_name_a_verb_and_a_target() {
        for (request, wanted) in [
            ("GET /api/v1/pods/", "List pods"),
            ("GET /api/v1/namespaces/a", "Get namespaces a"),
            ("PUT /api/v1/namespaces/a/finalize", "Update namespaces a finalize"),
            ("GET /api/v1/namespaces/a/pods?watch=1", "Watch pods a/"),
            ("GET /api/v1/namespaces/a/pods?watch=False", "List pods a/"),
            ("GET /api/v1/watch/namespaces/a/pods/b", "Watch pods a/b"),
            ("POST /api/v1/namespaces/a/pods/b/binding", "Create pods a/b binding"),
            ("PATCH /apis/apps/v1/namespaces/a/deployments/b/scale", "Patch deployments.apps a/b scale"),
            ("DELETE /apis/x.io/v1/things/a%3Ab", "Delete things.x.io a:b"),
            ("DELETE /apis/x.io/v1/things", "DeleteCollection things.x.io"),
            ("GET /apis/apps/v1", "no resource"),
            ("POST /api/v1/nodes/a", "MethodNotAllowed"),
            ("PUT /api/v1/nodes", "MethodNotAllowed"),
            ("GET /api/v1/nodes/a%2Fb", "BadRequest"),
            ("GET /api/v1/nodes/caf%E9", "BadRequest"),
            ("GET /api/v1/pods/a/exec?command=caf%E9", "BadRequest"),
            ("GET /api/v1/nodes/a/status/more", "NotFound"),
            ("GET /api/v1/namespaces//pods", "NotFound"),
            ("GET /api/v1/deployments.apps", "NotFound"),
            ("GET /api/v1/watch", "NotFound"),
        ] {
            let (method, url) = request.split_once(' ').unwrap();
            let (path, query) = url.split_once('?').unwrap_or((url, ""));
            let found = match Query::parse(query)
                .and_then(|query| parse(&method.parse().unwrap(), path, &query, PathStyle::Own))
            {
                Ok((verb, Some(target))) => {
                    format!("{verb:?} {} {} {}", target.resource, target.key, target.subresource)
                }
                Ok((_, None)) => "no resource".into(),
                Err(error) => error.reason.as_str().into(),
            };
            assert_eq!(found.trim_end(), wanted, "{request}");
        }
    }
}
