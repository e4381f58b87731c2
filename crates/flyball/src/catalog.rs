//! Turns the names that people and manifests give to resources into the resources themselves.

use anyhow::{Context, Result, bail, ensure};
use flyball_api::{Resource, ResourceId, proto::ServedResource};
use serde_json::Value;

/// The served resources, in the order in which names are matched.
pub struct Catalog(pub Vec<ServedResource>);

/// What the words of a command line ask for.
pub enum Wanted<'a> {
    Every(Vec<Resource>),
    Named(Vec<(Resource, &'a str)>),
}

impl Catalog {
    /// Reads `TYPE[,TYPE...] [NAME...]` or `TYPE/NAME...`.
    pub fn wanted<'a>(&self, words: &'a [String]) -> Result<Wanted<'a>> {
        let (types, names) = words.split_first().context("name a type of object, such as pods")?;
        if words.iter().any(|word| word.contains('/')) {
            let pair = |word: &'a String| match word.split_once('/') {
                Some((type_, name)) if !name.is_empty() => Ok((self.by_name(type_)?, name)),
                _ => bail!("expected either TYPE NAME... or TYPE/NAME..., and {word:?} does not fit"),
            };
            return words.iter().map(pair).collect::<Result<_>>().map(Wanted::Named);
        }
        let resources = types.split(',').map(|type_| self.by_name(type_)).collect::<Result<Vec<_>>>()?;
        if names.is_empty() {
            return Ok(Wanted::Every(resources));
        }
        ensure!(names.iter().all(|name| !name.is_empty()), "a name cannot be empty");
        Ok(Wanted::Named(itertools::iproduct!(resources, names.iter().map(String::as_str)).collect()))
    }

    /// Reads `TYPE/NAME` or `TYPE NAME`.
    pub fn one<'a>(&self, words: &'a [String]) -> Result<(Resource, &'a str)> {
        match self.wanted(words)? {
            Wanted::Named(mut named) if named.len() == 1 => Ok(named.remove(0)),
            _ => bail!("name one object, as in deployment/web"),
        }
    }

    /// Finds `deployments`, `deployment`, `deploy` or `Deployment`, each alone or with `.apps` or `.v1.apps`.
    pub fn by_name(&self, word: &str) -> Result<Resource> {
        let (name, group) = word.split_once('.').map_or((word, None), |(name, group)| (name, Some(group)));
        let is_meant = |served: &&ServedResource| {
            let id = ResourceId::from(served.resource.as_str());
            let short_names = served.short_names.iter().map(String::as_str);
            let mut names = [id.plural(), &served.singular, &served.kind].into_iter().chain(short_names);
            let version = served.api_version.rsplit('/').next().unwrap_or_default();
            let is_own =
                |group: &str| group == id.group() || group.split_once('.') == Some((version, id.group()));
            group.is_none_or(is_own) && names.any(|known| known.eq_ignore_ascii_case(name))
        };
        let served = self.0.iter().find(is_meant);
        served.map(Resource::from).with_context(|| format!("the cluster has no resource type {word:?}"))
    }

    /// The resource of a manifest, in the manifest's own version.
    pub fn by_kind(&self, api_version: &str, kind: &str) -> Result<Resource> {
        let resources = || self.0.iter().map(Resource::from);
        if let Some(resource) = resources().find(|resource| resource.is_named_by(api_version, kind)) {
            return Ok(Resource { api_version: api_version.into(), ..resource });
        }
        let hint = match resources().find(|resource| resource.kind.eq_ignore_ascii_case(kind)) {
            Some(near) => format!("it has {} in {}", near.kind, near.api_version),
            None => "a custom kind needs its CustomResourceDefinition".into(),
        };
        bail!("the cluster has no kind {kind:?} in {api_version:?}; {hint}")
    }

    /// Adds the resource that a CustomResourceDefinition will serve once it is written.
    pub fn anticipate(&mut self, definition: &Value) -> ResourceId {
        let text = |path| definition.pointer(path).and_then(Value::as_str).unwrap_or_default();
        let id = ResourceId::new(text("/spec/group"), text("/spec/names/plural"));
        self.0.push(ServedResource {
            resource: id.to_string(),
            api_version: format!("{}/{}", text("/spec/group"), text("/spec/versions/0/name")),
            kind: text("/spec/names/kind").into(),
            namespaced: text("/spec/scope") == "Namespaced",
            ..Default::default()
        });
        id
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn read(line: &str) -> String {
        let served = |resource: &str, kind: &str, short: &str| ServedResource {
            resource: resource.into(),
            api_version: "v1".into(),
            kind: kind.into(),
            short_names: vec![short.into()],
            ..Default::default()
        };
        let catalog = Catalog(vec![
            served("events", "Event", "ev"),
            served("deployments.apps", "Deployment", "deploy"),
            served("events.events.k8s.io", "Event", "ev"),
        ]);
        match catalog.wanted(&line.split(' ').map(String::from).collect_vec()) {
            Ok(Wanted::Every(resources)) => resources.iter().map(|resource| &resource.id).join(" "),
            Ok(Wanted::Named(pairs)) => pairs.iter().map(|(it, name)| format!("{}/{name}", it.id)).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn words_are_read_as_kubectl_reads_them() {
        for (line, expected) in [
            ("deploy,ev", "deployments.apps events"),
            ("Event.events.k8s.io", "events.events.k8s.io"),
            ("deployment a b", "deployments.apps/a deployments.apps/b"),
            ("deployments.apps/a ev/b", "deployments.apps/a events/b"),
            ("deployments.v1.apps/a", "deployments.apps/a"),
            ("deploy.batch", r#"the cluster has no resource type "deploy.batch""#),
            ("deploy ev/a", r#"expected either TYPE NAME... or TYPE/NAME..., and "deploy" does not fit"#),
            ("deploy ", "a name cannot be empty"),
        ] {
            assert_eq!(read(line), expected);
        }
    }
}
