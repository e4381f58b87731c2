//! The ConfigMaps and Secrets whose data reaches a template's containers.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::core::v1::{Container, PodTemplateSpec, Volume};

use self::SourceKind::{ConfigMap, Secret};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceKind {
    ConfigMap,
    Secret,
}

/// A ConfigMap or Secret in the workload's namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source<'a> {
    pub kind: SourceKind,
    pub name: &'a str,
}

/// Whether pods start without a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Optional,
    Required,
}

/// A source's kind and name, and the `optional` beside them.
type Mention<'a> = (SourceKind, &'a str, Option<bool>);

/// Secrets for pulling images or mounting volumes are the node's business, and are left out.
pub fn sources(template: &PodTemplateSpec) -> BTreeMap<Source<'_>, Need> {
    let mut mentions = Vec::new();
    if let Some(spec) = &template.spec {
        for container in spec.init_containers.iter().flatten().chain(&spec.containers) {
            add_environment(container, &mut mentions);
        }
        for volume in spec.volumes.iter().flatten() {
            add_volume(volume, &mut mentions);
        }
    }
    let mut sources = BTreeMap::new();
    for (kind, name, optional) in mentions {
        let need = sources.entry(Source { kind, name }).or_insert(Need::Optional);
        if optional != Some(true) {
            *need = Need::Required;
        }
    }
    sources
}

fn add_environment<'a>(container: &'a Container, mentions: &mut Vec<Mention<'a>>) {
    for from in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
        mentions
            .extend(from.config_map_key_ref.as_ref().map(|it| (ConfigMap, it.name.as_str(), it.optional)));
        mentions.extend(from.secret_key_ref.as_ref().map(|it| (Secret, it.name.as_str(), it.optional)));
    }
    for from in container.env_from.iter().flatten() {
        mentions.extend(from.config_map_ref.as_ref().map(|it| (ConfigMap, it.name.as_str(), it.optional)));
        mentions.extend(from.secret_ref.as_ref().map(|it| (Secret, it.name.as_str(), it.optional)));
    }
}

fn add_volume<'a>(volume: &'a Volume, mentions: &mut Vec<Mention<'a>>) {
    mentions.extend(volume.config_map.as_ref().map(|it| (ConfigMap, it.name.as_str(), it.optional)));
    mentions.extend(
        volume.secret.as_ref().and_then(|it| Some((Secret, it.secret_name.as_deref()?, it.optional))),
    );
    for from in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        mentions.extend(from.config_map.as_ref().map(|it| (ConfigMap, it.name.as_str(), it.optional)));
        mentions.extend(from.secret.as_ref().map(|it| (Secret, it.name.as_str(), it.optional)));
    }
}

/// Such as `ConfigMap prices`.
impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Kind, kinds::Deployment};

    #[test]
    fn every_way_of_use_counts() {
        let spec = json!({
            "imagePullSecrets": [{"name": "registry"}],
            "initContainers": [{"name": "first", "envFrom": [
                {"configMapRef": {"name": "a", "optional": true}},
                {"secretRef": {"name": "a", "optional": true}},
            ]}],
            "containers": [{"name": "main", "env": [
                {"name": "B", "valueFrom": {"configMapKeyRef": {"name": "b", "key": "k"}}},
                {"name": "C", "valueFrom": {"secretKeyRef": {"name": "b", "key": "k"}}},
            ]}],
            "volumes": [
                {"name": "one", "configMap": {"name": "c"}},
                {"name": "two", "secret": {"secretName": "a"}},
                {"name": "both", "projected": {"sources": [{"configMap": {"name": "d"}}, {"secret": {"name": "d"}}]}},
            ],
        });
        let web =
            Deployment::decode(&json!({"spec": {"selector": {}, "template": {"spec": spec}}}).to_string())
                .unwrap();
        let found: Vec<_> =
            sources(&web.spec.template).iter().map(|(source, need)| format!("{source} {need:?}")).collect();
        assert_eq!(
            found.join(", "),
            "ConfigMap a Optional, ConfigMap b Required, ConfigMap c Required, ConfigMap d Required, \
             Secret a Required, Secret b Required, Secret d Required"
        );
    }
}
