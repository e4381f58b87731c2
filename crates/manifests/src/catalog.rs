//! Turns the names that people and manifests give to resources into the resources themselves.

mod builtin;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use flyball_api::{Resource, ResourceId, proto::ServedResource};
use serde_json::Value;

/// The served resources, in the order in which names are matched.
pub struct Catalog(pub Vec<ServedResource>);

/// The objects that the arguments of a command name.
pub enum Targets<'a> {
    All(Vec<Resource>),
    Named(Vec<(Resource, &'a str)>),
}

impl Catalog {
    /// Reads `TYPE[,TYPE...] [NAME...]` or `TYPE/NAME...`.
    pub fn targets<'a>(&self, words: &'a [String]) -> Result<Targets<'a>> {
        let (types, names) = words.split_first().context("name a type of object, such as pods")?;
        if words.iter().any(|word| word.contains('/')) {
            let pair = |word: &'a String| match word.split_once('/') {
                Some((type_, name)) if !name.is_empty() => Ok((self.by_name(type_)?, name)),
                _ => bail!("expected either TYPE NAME... or TYPE/NAME..., and {word:?} does not fit"),
            };
            return words.iter().map(pair).collect::<Result<_>>().map(Targets::Named);
        }
        let resources = types.split(',').map(|type_| self.by_name(type_)).collect::<Result<Vec<_>>>()?;
        if names.is_empty() {
            return Ok(Targets::All(resources));
        }
        ensure!(names.iter().all(|name| !name.is_empty()), "a name cannot be empty");
        Ok(Targets::Named(itertools::iproduct!(resources, names.iter().map(String::as_str)).collect()))
    }

    /// Reads `TYPE/NAME` or `TYPE NAME`.
    pub fn one<'a>(&self, words: &'a [String]) -> Result<(Resource, &'a str)> {
        match self.targets(words)? {
            Targets::Named(mut named) if named.len() == 1 => Ok(named.remove(0)),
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
        let found =
            self.0.iter().map(Resource::from).find(|resource| resource.is_named_by(api_version, kind));
        let found = found.filter(|_| builtin::removed_in(api_version, kind).is_none());
        let resource = found.ok_or_else(|| self.unserved(api_version, kind))?;
        Ok(Resource { api_version: api_version.into(), ..resource })
    }

    /// Says why the cluster does not serve a kind in a version.
    pub fn unserved(&self, api_version: &str, kind: &str) -> Error {
        let same_kind = self.0.iter().map(Resource::from).filter(|it| it.kind.eq_ignore_ascii_case(kind));
        let nearest = same_kind.min_by_key(|it| it.group() != group_of(api_version));
        let has = nearest.as_ref().map(|it| format!("it has {} in {}", it.kind, it.api_version));
        let is_in_group = nearest.is_some_and(|it| it.group() == group_of(api_version));
        // A custom group has a dot in its name.
        let may_be_custom = !is_builtin(api_version) && group_of(api_version).contains('.') && !is_in_group;
        let custom = "a custom kind needs its CustomResourceDefinition";
        let cause = match (has, builtin::removed_in(api_version, kind)) {
            _ if group_of(api_version) == "kustomize.config.k8s.io" => {
                "it is input for kustomize; apply what `kubectl kustomize` prints".into()
            }
            (Some(has), _) if may_be_custom => format!("{custom}, or else {has}"),
            (None, _) if may_be_custom => custom.into(),
            (Some(has), Some(release)) => format!("Kubernetes removed that version in {release}, and {has}"),
            (Some(has), None) => has,
            (None, _) => builtin::why_absent(kind)
                .unwrap_or("Kubernetes has none either, so check the spelling")
                .into(),
        };
        anyhow!("the cluster has no kind {kind:?} in {api_version:?}; {cause}")
    }

    /// Adds the resource that a CustomResourceDefinition will serve once it is written.
    pub fn add_definition(&mut self, definition: &Value) -> ResourceId {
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

/// Whether the group of an `apiVersion` is one of Kubernetes' own.
pub fn is_builtin(api_version: &str) -> bool {
    builtin::is_builtin(group_of(api_version))
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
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
        match catalog.targets(&line.split(' ').map(String::from).collect_vec()) {
            Ok(Targets::All(resources)) => resources.iter().map(|resource| &resource.id).join(" "),
            Ok(Targets::Named(pairs)) => pairs.iter().map(|(it, name)| format!("{}/{name}", it.id)).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_kind_that_is_not_served_gets_the_true_cause() {
        let served = |resource: &str, api_version: &str, kind: &str| ServedResource {
            resource: resource.into(),
            api_version: api_version.into(),
            kind: kind.into(),
            ..Default::default()
        };
        let catalog = Catalog(vec![
            served("services", "v1", "Service"),
            served("cronjobs.batch", "batch/v1", "CronJob"),
            served("ingresses.networking.k8s.io", "networking.k8s.io/v1", "Ingress"),
        ]);
        for (api_version, kind, cause) in [
            (
                "resource.k8s.io/v1",
                "DeviceClass",
                "it is built into Kubernetes, but Flyball does not have it",
            ),
            (
                "resource.k8s.io/v1",
                "DeviceClass",
                "it is built into Kubernetes, but Flyball does not have it",
            ),
            (
                "policy/v1beta1",
                "PodSecurityPolicy",
                "Kubernetes removed that kind in 1.25, for Pod Security admission",
            ),
            (
                "batch/v1beta1",
                "CronJob",
                "Kubernetes removed that version in 1.25, and it has CronJob in batch/v1",
            ),
            ("extensions/v1beta1", "Ingress", "in 1.22, and it has Ingress in networking.k8s.io/v1"),
            ("authentication.k8s.io/v1", "TokenReview", "it is a request, and no object that can be applied"),
            ("batch/v1", "Cronjob", "; it has CronJob in batch/v1"),
            ("v1", "Servce", "Kubernetes has none either, so check the spelling"),
            ("gateway.networking.k8s.io/v1", "Gateway", "a custom kind needs its CustomResourceDefinition"),
            (
                "serving.knative.dev/v1",
                "Service",
                "needs its CustomResourceDefinition, or else it has Service in v1",
            ),
        ] {
            let said = catalog.by_kind(api_version, kind).unwrap_err().to_string();
            assert!(said.ends_with(cause), "{said}");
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
