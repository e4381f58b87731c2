//! The ConfigMaps and Secrets that a pod cannot start without. Only their keys are decoded, never their values.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    Kind, Meta, ObjectKey, Resource,
    kinds::{ConfigMap, Phase, Secret},
};
use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, Volume};
use serde::{Deserialize, de::IgnoredAny};

use super::{Evidence, Finding, Gap, finding::or_gap, pod::PodState, words};
use crate::session::title;

/// The volume that every pod is given, and that none waits for.
const API_ACCESS: &str = "kube-api-access-";

/// What holds up the containers that have yet to start. One that runs has had all that it needs.
pub fn of_pod(evidence: &Evidence, pod: &PodState, spec: &PodSpec) -> Vec<Finding> {
    let is_held_up = |container: &&Container| {
        pod.container(&container.name).is_none_or(|status| {
            status.state.waiting.as_ref().is_some_and(|it| it.reason != "CrashLoopBackOff")
        })
    };
    let mut needs = Needs::default();
    containers(spec).filter(is_held_up).for_each(|container| needs.add_variables(container));
    if pod.status.phase == Phase::Pending && pod.containers().all(|status| status.state.waiting.is_some()) {
        needs.add_volumes(spec);
    }
    needs.unmet(evidence, &pod.metadata)
}

/// What would hold up a pod that was made from the template.
pub fn of_template(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Vec<Finding> {
    let mut needs = Needs::default();
    containers(spec).for_each(|container| needs.add_variables(container));
    needs.add_volumes(spec);
    needs.unmet(evidence, owner)
}

/// The finding on an object that `user` names, if it does not exist.
pub fn absence(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
    user: &str,
) -> Result<Option<Finding>, Gap> {
    Ok(evidence.get_as::<IgnoredAny>(resource, key)?.is_none().then(|| missing(resource, key, user)))
}

pub fn missing(resource: &Resource, key: &ObjectKey, user: &str) -> Finding {
    let name = title(resource, &key.name);
    let place =
        if resource.is_namespaced() { format!(" in namespace {}", key.namespace) } else { String::new() };
    Finding::fault("NotFound", format!("it does not exist, and {user} names it"))
        .fix(format!("create {name}{place}, or correct the name"))
        .about(name)
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

/// The references that are not optional, by the resource and the name that they refer to.
#[derive(Default)]
struct Needs<'a>(BTreeMap<(&'static Resource, &'a str), Vec<Use<'a>>>);

struct Use<'a> {
    user: String,
    keys: Vec<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    data: BTreeMap<String, IgnoredAny>,
    binary_data: BTreeMap<String, IgnoredAny>,
}

impl<'a> Needs<'a> {
    fn add<K: Kind>(&mut self, name: &'a str, optional: Option<bool>, keys: Vec<&'a str>, user: &str) {
        if optional != Some(true) {
            self.0.entry((K::resource(), name)).or_default().push(Use { user: user.into(), keys });
        }
    }

    fn add_variables(&mut self, container: &'a Container) {
        let user = format!("envFrom of container {}", container.name);
        for source in container.env_from.iter().flatten() {
            if let Some(it) = &source.config_map_ref {
                self.add::<ConfigMap>(&it.name, it.optional, Vec::new(), &user);
            }
            if let Some(it) = &source.secret_ref {
                self.add::<Secret>(&it.name, it.optional, Vec::new(), &user);
            }
        }
        for variable in container.env.iter().flatten() {
            let Some(source) = &variable.value_from else { continue };
            let user = format!("variable {} of container {}", variable.name, container.name);
            if let Some(it) = &source.config_map_key_ref {
                self.add::<ConfigMap>(&it.name, it.optional, vec![it.key.as_str()], &user);
            }
            if let Some(it) = &source.secret_key_ref {
                self.add::<Secret>(&it.name, it.optional, vec![it.key.as_str()], &user);
            }
        }
    }

    /// A volume that no container mounts is never set up.
    fn add_volumes(&mut self, spec: &'a PodSpec) {
        let mounts = containers(spec).flat_map(|container| container.volume_mounts.iter().flatten());
        let mounted: BTreeSet<&String> = mounts.map(|mount| &mount.name).collect();
        for volume in spec.volumes.iter().flatten() {
            if mounted.contains(&volume.name) && !volume.name.starts_with(API_ACCESS) {
                self.add_volume(volume);
            }
        }
    }

    fn add_volume(&mut self, volume: &'a Volume) {
        fn keys(items: &Option<Vec<KeyToPath>>) -> Vec<&str> {
            items.iter().flatten().map(|item| item.key.as_str()).collect()
        }
        let user = format!("volume {}", volume.name);
        if let Some(it) = &volume.config_map {
            self.add::<ConfigMap>(&it.name, it.optional, keys(&it.items), &user);
        }
        if let Some(it) = &volume.secret {
            self.add::<Secret>(
                it.secret_name.as_deref().unwrap_or_default(),
                it.optional,
                keys(&it.items),
                &user,
            );
        }
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            if let Some(it) = &source.config_map {
                self.add::<ConfigMap>(&it.name, it.optional, keys(&it.items), &user);
            }
            if let Some(it) = &source.secret {
                self.add::<Secret>(&it.name, it.optional, keys(&it.items), &user);
            }
        }
    }

    fn unmet(&self, evidence: &Evidence, beside: &Meta) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (&(resource, name), uses) in &self.0 {
            findings.extend(or_gap(check(evidence, resource, &beside.key().sibling(name), uses)));
        }
        findings
    }
}

fn check(
    evidence: &Evidence,
    resource: &Resource,
    key: &ObjectKey,
    uses: &[Use],
) -> Result<Vec<Finding>, Gap> {
    let Some(object) = evidence.get_as::<Keys>(resource, key)? else {
        return Ok(uses.iter().take(1).map(|first| missing(resource, key, &first.user)).collect());
    };
    let present: BTreeSet<&str> =
        object.data.keys().chain(object.binary_data.keys()).map(String::as_str).collect();
    let has = if present.is_empty() { "none".into() } else { words::some_of(&present) };
    let name = title(resource, &key.name);
    let mut findings = Vec::new();
    for Use { user, keys } in uses {
        for absent in keys.iter().filter(|key| !present.contains(**key)) {
            let summary = format!("it has no key {absent}, which {user} needs (its keys: {has})");
            let fix = format!("add {absent} to {name}, or correct the key");
            findings.push(Finding::fault("KeyNotFound", summary).about(name.as_str()).fix(fix));
        }
    }
    Ok(findings)
}
