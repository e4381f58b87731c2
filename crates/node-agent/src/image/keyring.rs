//! The credentials in pull secrets, and the images that each is for. None of them can be printed.

use std::{cmp::Reverse, collections::BTreeMap};

use flyball_api::kinds::Secret;
use flyball_runtime::Credentials;
use itertools::Itertools;
use serde::Deserialize;

use super::reference::{DOCKER_HUB, Reference};

#[derive(Deserialize)]
struct DockerConfig {
    auths: BTreeMap<String, Credentials>,
}

/// Each entry has a scope: a registry, whose labels may hold a `*`, and perhaps a path in it.
#[derive(Default)]
pub struct Keyring(Vec<(String, Credentials)>);

impl Keyring {
    pub fn add(&mut self, secret: &Secret) -> Result<(), &'static str> {
        let entries = match (secret.data.get(".dockerconfigjson"), secret.data.get(".dockercfg")) {
            (Some(json), _) => serde_json::from_slice(&json.0).map(|config: DockerConfig| config.auths),
            (None, Some(json)) => serde_json::from_slice(&json.0),
            (None, None) => return Err("it has no .dockerconfigjson"),
        };
        // The parser's own message may quote a password.
        self.0.extend(entries.map_err(|_| "it is not a Docker configuration")?);
        Ok(())
    }

    /// The credentials whose scope covers the image, the narrowest first.
    pub fn matching(&self, image: &Reference) -> Vec<&Credentials> {
        let matching =
            self.0.iter().filter_map(|(scope, credentials)| Some((match_length(scope, image)?, credentials)));
        matching
            .sorted_by_key(|(match_length, _)| Reverse(*match_length))
            .map(|(_, credentials)| credentials)
            .collect()
    }
}

/// How much of the image's path the scope names, if it covers the image.
fn match_length(scope: &str, image: &Reference) -> Option<usize> {
    let scope = scope.split_once("://").map_or(scope, |(_, rest)| rest);
    let (registry, path) = scope.split_once('/').unwrap_or((scope, ""));
    // `docker login` writes the version of the registry's API where a path would be.
    let path = path.split('/').enumerate().filter(|part| !matches!(part, (0, "v1" | "v2") | (_, "")));
    let path = path.map(|(_, part)| part).collect_vec();
    let [pattern, registry] = [registry, image.registry].map(|registry| match registry {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        other => other,
    });
    let ((pattern, port), (host, wanted_port)) = (split_port(pattern), split_port(registry));
    let covers = port == wanted_port
        && pattern.split('.').count() == host.split('.').count()
        && pattern.split('.').zip(host.split('.')).all(|(pattern, label)| label_matches(pattern, label))
        && image.path.split('/').collect_vec().starts_with(&path);
    covers.then_some(path.len())
}

fn split_port(registry: &str) -> (&str, &str) {
    registry.rsplit_once(':').unwrap_or((registry, ""))
}

fn label_matches(pattern: &str, label: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => label.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern.eq_ignore_ascii_case(label),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::{Value, json};

    use super::*;

    fn secret(config: &Value) -> Secret {
        let data = [(".dockerconfigjson".into(), ByteString(config.to_string().into()))].into();
        Secret { data, ..Secret::default() }
    }

    #[test]
    fn credentials_go_only_to_their_own_registry() {
        let scopes =
            ["https://index.docker.io/v1/", "*.example.com", "eu.example.com/team", "example.com:5000"];
        let auths: BTreeMap<_, _> = scopes.map(|scope| (scope, json!({"username": scope}))).into();
        let mut keyring = Keyring::default();
        keyring.add(&secret(&json!({"auths": auths}))).unwrap();
        for (image, expected) in [
            ("nginx", "https://index.docker.io/v1/"),
            ("eu.example.com/team/web", "eu.example.com/team *.example.com"),
            ("eu.example.com/teammate", "*.example.com"),
            ("example.com:5000/web", "example.com:5000"),
            ("example.com/web", ""),
            ("eu.example.com.test/web", ""),
            ("eu.example.com:5000/web", ""),
        ] {
            let matching = keyring.matching(&Reference::parse(image).unwrap());
            assert_eq!(matching.iter().map(|it| &it.username).join(" "), expected, "{image}");
        }
    }

    #[test]
    fn a_malformed_secret_is_not_quoted() {
        let added = Keyring::default().add(&secret(&json!({"auths": {"example.com": "hunter2"}})));
        assert_eq!(added, Err("it is not a Docker configuration"));
    }
}
