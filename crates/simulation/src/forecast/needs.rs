//! What a pod needs from the cluster before it can start.

use std::collections::BTreeSet;

use flyball_api::{
    Kind, ObjectKey, SmolStr,
    kinds::{Pod, PodView},
    rollouts::{Need, Source, SourceKind, sources},
};
use flyball_apiserver::{Cache, Detail};
use k8s_openapi::api::core::v1::{KeyToPath, PodSpec, PodTemplateSpec};
use serde_json::{Value, json};

use super::coverage::{CLAIMS, CONFIG_MAPS, Coverage, PODS, SECRETS};

/// What the copy knows of ConfigMaps, Secrets and claims.
pub struct Supplies {
    pub cache: Cache,
    pub coverage: Coverage,
    /// The Secrets that came with their keys, or that the proposal writes.
    pub opened: BTreeSet<ObjectKey>,
}

/// The spec of a pod, or of a workload's pods.
pub fn template(object: &Value) -> Option<PodTemplateSpec> {
    let pod = if object["kind"] == "Pod" { object } else { object.pointer("/spec/template")? };
    Some(as_template(Pod::decode(&json!({"spec": pod["spec"]}).to_string()).ok()?))
}

fn as_template(pod: Pod) -> PodTemplateSpec {
    PodTemplateSpec { metadata: None, spec: Some(pod.spec) }
}

impl Supplies {
    /// The first thing that the pod is known to lack.
    pub fn lack(&self, pod: &PodView) -> Option<String> {
        let key = pod.metadata.key();
        let whole = self.cache.get(&PODS.into(), &key)?.to_json(Detail::WithoutManagedFields);
        let template = as_template(Pod::decode(&whole).ok()?);
        let is_absent = |resource: &str, name: &str| {
            self.coverage.covers(resource, &key.namespace)
                && self.cache.get(&resource.into(), &key.sibling(name)).is_none()
        };
        let mut required = sources(&template).into_iter().filter(|(_, need)| *need == Need::Required);
        if let Some((source, _)) = required.find(|(source, _)| is_absent(resource_of(source), source.name)) {
            return Some(format!("{source} does not exist"));
        }
        if let Some(claim) = pod.claims().find(|claim| is_absent(CLAIMS, &claim.name)) {
            return Some(format!("PersistentVolumeClaim {} does not exist", claim.name));
        }
        let mut keys = required_keys(template.spec.as_ref()?).into_iter();
        let (source, entry) = keys.find(|(source, entry)| self.lacks_key(&key.namespace, source, entry))?;
        Some(format!("{source} has no key {entry}"))
    }

    fn lacks_key(&self, namespace: &SmolStr, source: &Source, entry: &str) -> bool {
        let key = ObjectKey::new(namespace.clone(), source.name);
        let is_known = source.kind == SourceKind::ConfigMap || self.opened.contains(&key);
        let object = self.cache.get(&resource_of(source).into(), &key).filter(|_| is_known);
        object.is_some_and(|object| {
            let object = object.to_value(Detail::WithoutManagedFields);
            object["data"][entry].is_null() && object["binaryData"][entry].is_null()
        })
    }
}

fn resource_of(source: &Source) -> &'static str {
    match source.kind {
        SourceKind::ConfigMap => CONFIG_MAPS,
        SourceKind::Secret => SECRETS,
    }
}

fn required_keys<'a>(spec: &'a PodSpec) -> BTreeSet<(Source<'a>, &'a str)> {
    use SourceKind::{ConfigMap, Secret};
    let mut keys = BTreeSet::new();
    let mut add = |kind, name: &'a str, optional: Option<bool>, entries: Vec<&'a str>| {
        let required = entries.into_iter().filter(|_| optional != Some(true));
        keys.extend(required.map(|entry| (Source { kind, name }, entry)));
    };
    let listed = |items: &'a Option<Vec<KeyToPath>>| -> Vec<&'a str> {
        items.iter().flatten().map(|item| item.key.as_str()).collect()
    };
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    for from in containers.flat_map(|it| it.env.iter().flatten()).filter_map(|it| it.value_from.as_ref()) {
        from.config_map_key_ref
            .iter()
            .for_each(|it| add(ConfigMap, &it.name, it.optional, vec![it.key.as_str()]));
        from.secret_key_ref.iter().for_each(|it| add(Secret, &it.name, it.optional, vec![it.key.as_str()]));
    }
    for volume in spec.volumes.iter().flatten() {
        volume.config_map.iter().for_each(|it| add(ConfigMap, &it.name, it.optional, listed(&it.items)));
        if let Some(it) = &volume.secret {
            add(Secret, it.secret_name.as_deref().unwrap_or_default(), it.optional, listed(&it.items));
        }
        for from in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            from.config_map.iter().for_each(|it| add(ConfigMap, &it.name, it.optional, listed(&it.items)));
            from.secret.iter().for_each(|it| add(Secret, &it.name, it.optional, listed(&it.items)));
        }
    }
    keys
}
