//! The ConfigMaps, Secrets and claims that a pod names, and which of them it cannot start without.
//!
//! The rules are the node agent's. It sets up only the volumes that a container uses, and tries a pull without
//! a pull secret that is missing. The volume of API credentials is left out, since the control plane supplies it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, Volume};
use serde::{Deserialize, de::IgnoredAny};

use self::SourceKind::{ConfigMap, Secret};
use crate::{Kind, Resource, kinds};

/// Begins the name of the volume of API credentials that the API server adds to a pod.
pub const API_ACCESS_PREFIX: &str = "kube-api-access-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceKind {
    ConfigMap,
    Secret,
}

/// A ConfigMap or Secret in the pod's namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source<'a> {
    pub kind: SourceKind,
    pub name: &'a str,
}

/// One place in a pod's spec that names a source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference<'a> {
    pub source: Source<'a>,
    pub site: Site<'a>,
    /// Empty if it takes whatever keys there are.
    pub keys: Vec<&'a str>,
    /// Covers the keys as well as the source.
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site<'a> {
    EnvFrom {
        container: &'a str,
    },
    Variable {
        container: &'a str,
        name: &'a str,
    },
    Volume(&'a str),
    /// The `nodePublishSecretRef` of an inline CSI volume, which goes to the driver and not to the containers.
    CsiDriver {
        volume: &'a str,
    },
}

/// The keys of a ConfigMap or Secret, decoded without their values.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Keys {
    data: BTreeMap<String, IgnoredAny>,
    binary_data: BTreeMap<String, IgnoredAny>,
}

/// Every reference of the containers, init containers and volumes. Pull secrets are not among them.
pub fn all(spec: &PodSpec) -> Vec<Reference<'_>> {
    let volumes = spec.volumes.iter().flatten();
    containers(spec).flat_map(of_container).chain(volumes.flat_map(of_volume)).collect()
}

/// The references that a pod waits for.
pub fn required(spec: &PodSpec) -> Vec<Reference<'_>> {
    let volumes = awaited_volumes(spec).flat_map(of_volume);
    containers(spec).flat_map(of_container).chain(volumes).filter(|reference| !reference.optional).collect()
}

/// The volumes whose claims, if they have any, a pod waits for. The scheduler asks for all, and a node only for
/// those that it sets up.
pub fn volumes_that_need_their_claims(spec: &PodSpec) -> Vec<&Volume> {
    match spec.node_name.as_deref() {
        None | Some("") => spec.volumes.iter().flatten().collect(),
        Some(_) => awaited_volumes(spec).collect(),
    }
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

fn awaited_volumes(spec: &PodSpec) -> impl Iterator<Item = &Volume> {
    let own = containers(spec).map(|it| (&it.volume_mounts, &it.volume_devices));
    let ephemeral =
        spec.ephemeral_containers.iter().flatten().map(|it| (&it.volume_mounts, &it.volume_devices));
    let mut used = BTreeSet::new();
    for (mounts, devices) in own.chain(ephemeral) {
        used.extend(mounts.iter().flatten().map(|mount| &mount.name));
        used.extend(devices.iter().flatten().map(|device| &device.name));
    }
    let volumes = spec.volumes.iter().flatten();
    volumes.filter(move |volume| used.contains(&volume.name) && !volume.name.starts_with(API_ACCESS_PREFIX))
}

fn of_container(container: &Container) -> Vec<Reference<'_>> {
    let mut found = Vec::new();
    let site = Site::EnvFrom { container: &container.name };
    for from in container.env_from.iter().flatten() {
        found.extend(from.config_map_ref.iter().map(|it| site.names(ConfigMap, &it.name, it.optional)));
        found.extend(from.secret_ref.iter().map(|it| site.names(Secret, &it.name, it.optional)));
    }
    for variable in container.env.iter().flatten() {
        let Some(from) = &variable.value_from else { continue };
        let site = Site::Variable { container: &container.name, name: &variable.name };
        if let Some(it) = &from.config_map_key_ref {
            found.push(Reference { keys: vec![&it.key], ..site.names(ConfigMap, &it.name, it.optional) });
        }
        if let Some(it) = &from.secret_key_ref {
            found.push(Reference { keys: vec![&it.key], ..site.names(Secret, &it.name, it.optional) });
        }
    }
    found
}

fn of_volume<'a>(volume: &'a Volume) -> Vec<Reference<'a>> {
    let files = |kind, name: &'a str, optional, items: &'a Option<Vec<KeyToPath>>| Reference {
        keys: items.iter().flatten().map(|item| item.key.as_str()).collect(),
        ..Site::Volume(&volume.name).names(kind, name, optional)
    };
    let mut found = Vec::new();
    found.extend(volume.config_map.iter().map(|it| files(ConfigMap, &it.name, it.optional, &it.items)));
    if let Some(it) = &volume.secret {
        found.extend(it.secret_name.iter().map(|name| files(Secret, name, it.optional, &it.items)));
    }
    for from in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        found.extend(from.config_map.iter().map(|it| files(ConfigMap, &it.name, it.optional, &it.items)));
        found.extend(from.secret.iter().map(|it| files(Secret, &it.name, it.optional, &it.items)));
    }
    if let Some(it) = volume.csi.as_ref().and_then(|csi| csi.node_publish_secret_ref.as_ref()) {
        found.push(Site::CsiDriver { volume: &volume.name }.names(Secret, &it.name, None));
    }
    found
}

impl SourceKind {
    pub fn resource(self) -> &'static Resource {
        match self {
            ConfigMap => kinds::ConfigMap::resource(),
            Secret => kinds::Secret::resource(),
        }
    }
}

impl<'a> Site<'a> {
    /// The only container that it holds up. A volume holds up all of them.
    pub fn container(self) -> Option<&'a str> {
        match self {
            Self::EnvFrom { container } | Self::Variable { container, .. } => Some(container),
            Self::Volume(_) | Self::CsiDriver { .. } => None,
        }
    }

    fn names(self, kind: SourceKind, name: &'a str, optional: Option<bool>) -> Reference<'a> {
        Reference {
            source: Source { kind, name },
            site: self,
            keys: Vec::new(),
            optional: optional == Some(true),
        }
    }
}

impl Keys {
    pub fn contains(&self, key: &str) -> bool {
        self.data.contains_key(key) || self.binary_data.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.data.keys().chain(self.binary_data.keys()).map(String::as_str)
    }
}

/// Such as `ConfigMap prices`.
impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.name)
    }
}

impl fmt::Display for Site<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EnvFrom { container } => write!(f, "envFrom of container {container}"),
            Self::Variable { container, name } => write!(f, "variable {name} of container {container}"),
            Self::Volume(name) => write!(f, "volume {name}"),
            Self::CsiDriver { volume } => write!(f, "nodePublishSecretRef of volume {volume}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use itertools::Itertools;
    use serde_json::json;

    use super::*;
    use crate::{
        kinds::Pod,
        rollouts::{Need, sources},
    };

    fn spec() -> PodSpec {
        let mounts =
            ["one", "both", "driven", "kube-api-access-x"].map(|it| json!({"name": it, "mountPath": it}));
        let spec = json!({
            "imagePullSecrets": [{"name": "registry"}],
            "initContainers": [{"name": "first", "envFrom": [
                {"configMapRef": {"name": "a", "optional": true}},
                {"secretRef": {"name": "a"}},
            ]}],
            "containers": [{
                "name": "main",
                "env": [
                    {"name": "B", "valueFrom": {"configMapKeyRef": {"name": "b", "key": "k"}}},
                    {"name": "C", "valueFrom": {"secretKeyRef": {"name": "a", "key": "k", "optional": true}}},
                ],
                "volumeMounts": mounts,
                "volumeDevices": [{"name": "disk", "devicePath": "/dev/a"}],
            }],
            "volumes": [
                {"name": "one", "configMap": {"name": "c", "items": [{"key": "k", "path": "p"}]}},
                {"name": "unmounted", "secret": {"secretName": "c"}},
                {"name": "both", "projected": {"sources": [{"configMap": {"name": "d"}}, {"secret": {"name": "d"}}]}},
                {"name": "driven", "csi": {"driver": "x", "nodePublishSecretRef": {"name": "e"}}},
                {"name": "kube-api-access-x", "projected": {"sources": [{"configMap": {"name": "root"}}]}},
                {"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}},
                {"name": "spare", "persistentVolumeClaim": {"claimName": "spare"}},
            ],
        });
        Pod::decode(&json!({"spec": spec}).to_string()).unwrap().spec
    }

    #[test]
    fn a_pod_waits_only_for_what_its_node_reads() {
        let spec = spec();
        let lines =
            required(&spec).iter().map(|it| format!("{} {:?}: {}", it.source, it.keys, it.site)).join("\n");
        expect![[r#"
            Secret a []: envFrom of container first
            ConfigMap b ["k"]: variable B of container main
            ConfigMap c ["k"]: volume one
            ConfigMap d []: volume both
            Secret d []: volume both
            Secret e []: nodePublishSecretRef of volume driven"#]]
        .assert_eq(&lines);
    }

    #[test]
    fn an_unused_claim_holds_up_the_scheduler_and_not_the_node() {
        let claims = |spec: &PodSpec| {
            let volumes = volumes_that_need_their_claims(spec).into_iter();
            volumes.filter(|it| it.persistent_volume_claim.is_some()).map(|it| &it.name).join(" ")
        };
        assert_eq!(claims(&spec()), "disk spare");
        assert_eq!(claims(&PodSpec { node_name: Some("n0".into()), ..spec() }), "disk");
    }

    #[test]
    fn a_restart_follows_all_but_the_nodes_own_secrets() {
        let template = k8s_openapi::api::core::v1::PodTemplateSpec { metadata: None, spec: Some(spec()) };
        let mark = |need| if need == Need::Optional { "?" } else { "" };
        assert_eq!(
            sources(&template).into_iter().map(|(source, need)| format!("{source}{}", mark(need))).join(", "),
            "ConfigMap a?, ConfigMap b, ConfigMap c, ConfigMap d, ConfigMap root, Secret a, Secret c, Secret d"
        );
    }
}
