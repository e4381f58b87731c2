//! Which ConfigMaps, Secrets and claims a pod uses, and which of them it cannot start without.
//!
//! Authorization and admission go by [`all`] and [`claims`], and restarts by [`read_by_containers`]. [`required`]
//! follows the node agent, which sets up only the volumes that a container mounts, and tries a pull even if a pull
//! secret is missing. It leaves out the volume of API credentials, which the control plane supplies.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVar, KeyToPath, PodSpec, Volume};
use serde::{Deserialize, de::IgnoredAny};
use smol_str::format_smolstr;

use self::SourceKind::{ConfigMap, Secret};
use crate::{
    Kind, Meta, ObjectKey, Resource,
    kinds::{self, Pod, StatefulSet},
};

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
    /// The Secret of one of Kubernetes' in-tree volume plugins, which no Flyball node has.
    InTreeDriver {
        volume: &'a str,
    },
    ImagePullSecrets,
}

/// A volume that is backed by a PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimReference<'a> {
    pub volume: &'a str,
    pub claim: ObjectKey,
}

/// The keys of a ConfigMap or Secret, decoded without their values.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Keys {
    data: BTreeMap<String, IgnoredAny>,
    binary_data: BTreeMap<String, IgnoredAny>,
}

/// Every ConfigMap and Secret that the spec names.
pub fn all(spec: &PodSpec) -> Vec<Reference<'_>> {
    let mut found: Vec<_> = of_containers(spec).collect();
    found.extend(of_ephemeral_containers(spec));
    found.extend(spec.volumes.iter().flatten().flat_map(of_volume));
    let pull_secrets = spec.image_pull_secrets.iter().flatten();
    found.extend(pull_secrets.map(|it| Site::ImagePullSecrets.names(Secret, &it.name, None)));
    found
}

/// The references whose data ends up in variables or files, as opposed to those that only the node reads.
pub fn read_by_containers(spec: &PodSpec) -> Vec<Reference<'_>> {
    let mut found = all(spec);
    found.retain(|it| matches!(it.site, Site::EnvFrom { .. } | Site::Variable { .. } | Site::Volume(_)));
    found
}

/// The references that a pod waits for.
pub fn required(spec: &PodSpec) -> Vec<Reference<'_>> {
    let volumes = mounted_volumes(spec).flat_map(of_volume);
    let is_required = |it: &Reference| !it.optional && !matches!(it.site, Site::InTreeDriver { .. });
    of_containers(spec).chain(volumes).filter(is_required).collect()
}

pub fn of_ephemeral_containers(spec: &PodSpec) -> Vec<Reference<'_>> {
    let containers = spec.ephemeral_containers.iter().flatten();
    containers.flat_map(|it| of_environment(&it.name, &it.env_from, &it.env)).collect()
}

/// Every claim of the pod, those of its ephemeral volumes included.
pub fn claims(pod: &Pod) -> impl Iterator<Item = ClaimReference<'_>> {
    pod.spec.volumes.iter().flatten().filter_map(|volume| claim(&pod.metadata, volume))
}

/// The claims that a pod waits for.
pub fn required_claims<'a>(pod: &Meta, spec: &'a PodSpec) -> Vec<ClaimReference<'a>> {
    volumes_to_wait_for(spec).into_iter().filter_map(|volume| claim(pod, volume)).collect()
}

/// The claims that must exist before a pod of this template can start. Those of ephemeral volumes come with the pod.
pub fn required_claims_of_template<'a>(owner: &Meta, spec: &'a PodSpec) -> Vec<ClaimReference<'a>> {
    let volumes = volumes_to_wait_for(spec).into_iter().filter(|volume| volume.ephemeral.is_none());
    volumes.filter_map(|volume| claim(owner, volume)).collect()
}

/// The claim that is made for an ephemeral volume is named after its pod and the volume.
pub fn ephemeral_claim(pod: &Meta, volume: &str) -> ObjectKey {
    ObjectKey::new(pod.namespace.clone(), format_smolstr!("{}-{volume}", pod.name))
}

/// Drops the volumes of a StatefulSet's pod template that a claim template of the same name replaces.
pub fn drop_replaced_volumes(set: &StatefulSet, volumes: &mut Vec<Volume>) {
    let templates = || set.spec.volume_claim_templates.iter().flatten();
    volumes
        .retain(|volume| templates().all(|template| template.metadata.name.as_ref() != Some(&volume.name)));
}

fn claim<'a>(pod: &Meta, volume: &'a Volume) -> Option<ClaimReference<'a>> {
    let claim = match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(source), _) => ObjectKey::new(pod.namespace.clone(), source.claim_name.as_str()),
        (None, Some(_)) => ephemeral_claim(pod, &volume.name),
        (None, None) => return None,
    };
    Some(ClaimReference { volume: &volume.name, claim })
}

/// The scheduler waits for the claims of all volumes, and a node only for those that it sets up.
fn volumes_to_wait_for(spec: &PodSpec) -> Vec<&Volume> {
    match spec.node_name.as_deref() {
        None | Some("") => spec.volumes.iter().flatten().collect(),
        Some(_) => mounted_volumes(spec).collect(),
    }
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

fn mounted_volumes(spec: &PodSpec) -> impl Iterator<Item = &Volume> {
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

fn of_containers(spec: &PodSpec) -> impl Iterator<Item = Reference<'_>> {
    containers(spec).flat_map(|it| of_environment(&it.name, &it.env_from, &it.env))
}

fn of_environment<'a>(
    container: &'a str,
    env_from: &'a Option<Vec<EnvFromSource>>,
    env: &'a Option<Vec<EnvVar>>,
) -> Vec<Reference<'a>> {
    let mut found = Vec::new();
    let site = Site::EnvFrom { container };
    for from in env_from.iter().flatten() {
        found.extend(from.config_map_ref.iter().map(|it| site.names(ConfigMap, &it.name, it.optional)));
        found.extend(from.secret_ref.iter().map(|it| site.names(Secret, &it.name, it.optional)));
    }
    for variable in env.iter().flatten() {
        let Some(from) = &variable.value_from else { continue };
        let site = Site::Variable { container, name: &variable.name };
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
    let in_tree = Site::InTreeDriver { volume: &volume.name };
    found.extend(in_tree_secrets(volume).map(|name| in_tree.names(Secret, name, None)));
    found
}

fn in_tree_secrets(volume: &Volume) -> impl Iterator<Item = &str> {
    let references = [
        volume.cephfs.as_ref().map(|it| &it.secret_ref),
        volume.cinder.as_ref().map(|it| &it.secret_ref),
        volume.flex_volume.as_ref().map(|it| &it.secret_ref),
        volume.iscsi.as_ref().map(|it| &it.secret_ref),
        volume.rbd.as_ref().map(|it| &it.secret_ref),
        volume.storageos.as_ref().map(|it| &it.secret_ref),
    ];
    let names = references.into_iter().flatten().flatten().map(|it| it.name.as_str());
    let names = names.chain(volume.scale_io.iter().map(|it| it.secret_ref.name.as_str()));
    names.chain(volume.azure_file.iter().map(|it| it.secret_name.as_str()))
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
    /// The container that has the reference. The other sites belong to the whole pod.
    pub fn container(self) -> Option<&'a str> {
        match self {
            Self::EnvFrom { container } | Self::Variable { container, .. } => Some(container),
            _ => None,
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
            Self::InTreeDriver { volume } => write!(f, "the driver of volume {volume}"),
            Self::ImagePullSecrets => f.write_str("imagePullSecrets"),
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use itertools::Itertools;
    use serde_json::json;

    use super::*;
    use crate::rollouts::{Need, sources};

    fn spec() -> PodSpec {
        let mounts = ["one", "block", "both", "driven", "kube-api-access-x"]
            .map(|it| json!({"name": it, "mountPath": it}));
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
            "ephemeralContainers": [{"name": "debug", "envFrom": [{"secretRef": {"name": "f"}}]}],
            "volumes": [
                {"name": "scratch", "ephemeral": {}},
                {"name": "block", "rbd": {"secretRef": {"name": "g"}}},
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
    fn all_includes_ephemeral_containers_and_what_only_the_node_reads() {
        let spec = spec();
        let secrets = all(&spec).into_iter().filter(|it| it.source.kind == Secret);
        assert_eq!(secrets.map(|it| it.source.name).sorted().dedup().join(" "), "a c d e f g registry");
    }

    #[test]
    fn an_unused_claim_holds_up_the_scheduler_and_not_the_node() {
        let names = |claims: Vec<ClaimReference>| claims.iter().map(|it| &it.claim.name).join(" ");
        let (web, bound) =
            (Meta::named(&ObjectKey::new("shop", "web")), PodSpec { node_name: Some("n0".into()), ..spec() });
        assert_eq!(names(required_claims_of_template(&web, &spec())), "disk spare");
        assert_eq!(names(required_claims(&web, &spec())), "web-scratch disk spare");
        assert_eq!(names(required_claims(&web, &bound)), "disk");
    }

    #[test]
    fn a_claim_template_replaces_the_volume_of_its_name() {
        let set = json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "disk"}}]}});
        let mut volumes =
            ["disk", "spare"].map(|name| Volume { name: name.into(), ..Volume::default() }).to_vec();
        drop_replaced_volumes(&StatefulSet::decode(&set.to_string()).unwrap(), &mut volumes);
        assert_eq!(volumes.iter().map(|it| &it.name).join(" "), "spare");
    }

    #[test]
    fn a_restart_follows_all_but_the_nodes_own_secrets() {
        let template = k8s_openapi::api::core::v1::PodTemplateSpec {
            metadata: None,
            spec: Some(PodSpec { ephemeral_containers: None, ..spec() }),
        };
        let mark = |need| if need == Need::Optional { "?" } else { "" };
        assert_eq!(
            sources(&template).into_iter().map(|(source, need)| format!("{source}{}", mark(need))).join(", "),
            "ConfigMap a?, ConfigMap b, ConfigMap c, ConfigMap d, ConfigMap root, Secret a, Secret c, Secret d"
        );
    }
}
