//! Checks whether the ConfigMaps, Secrets, claims and classes that a pod needs are in the copy.

use std::collections::BTreeSet;

use flyball_api::{
    Kind, Meta, ObjectKey,
    kinds::{PersistentVolume, PersistentVolumeClaim, Pod, PodView, StatefulSet},
    references::{self, Keys, Reference, SourceKind},
    volumes::FOLDER_MISSING,
};
use flyball_apiserver::{Cache, Detail, Object};
use flyball_kinds::pod_security::pod_security_refusal;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use crate::coverage::{
    CLAIMS, Coverage, NAMESPACES, PODS, PRIORITY_CLASSES, RUNTIME_CLASSES, SERVICE_ACCOUNTS,
};
use crate::decode;

/// The copy's objects, and how far their absence can be trusted.
pub struct Prerequisites {
    pub cache: Cache,
    pub coverage: Coverage,
    /// The Secrets that came with their keys, or that the proposal writes.
    pub secrets_with_keys: BTreeSet<ObjectKey>,
}

/// The spec of a pod, or of a workload's pods.
pub fn pod_spec(object: &Value) -> Option<PodSpec> {
    let pod = if object["kind"] == "Pod" { object } else { object.pointer("/spec/template")? };
    Some(Pod::decode(&json!({"spec": pod["spec"]}).to_string()).ok()?.spec)
}

/// The resources and keys of the objects that admission looks up for a pod.
pub fn looked_up(
    spec: &PodSpec,
    beside: &ObjectKey,
) -> impl Iterator<Item = (&'static str, ObjectKey)> + use<> {
    let stated = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
    let named = [
        (PRIORITY_CLASSES, stated(&spec.priority_class_name).map(ObjectKey::cluster_wide)),
        (RUNTIME_CLASSES, stated(&spec.runtime_class_name).map(ObjectKey::cluster_wide)),
        (SERVICE_ACCOUNTS, stated(&spec.service_account_name).map(|name| beside.sibling(name))),
    ];
    named.into_iter().filter_map(|(resource, key)| Some((resource, key?)))
}

impl Prerequisites {
    /// The first thing that the pod is known to lack.
    pub fn missing_for_pod(&self, pod: &PodView) -> Option<String> {
        let key = pod.metadata.key();
        let spec = decode::<Pod>(&self.cache.get(&PODS.into(), &key)?)?.spec;
        self.missing_source(&spec, &key).or_else(|| {
            let claims = references::required_claims(&pod.metadata, &spec);
            claims.iter().find_map(|it| {
                self.absent_claim(&it.claim).or_else(|| pod.node().and(self.unusable(&it.claim)))
            })
        })
    }

    /// The first thing that is known to keep a further pod of this workload from starting.
    pub fn missing_for_next_pod(&self, workload: &Object) -> Option<String> {
        let (key, object) = (workload.key(), workload.to_value(Detail::WithoutManagedFields));
        let mut spec = pod_spec(&object)?;
        if let Some(volumes) = &mut spec.volumes
            && workload.served().resource() == StatefulSet::resource()
        {
            references::drop_replaced_volumes(&decode(workload)?, volumes);
        }
        let claims = references::required_claims_of_template(&Meta::named(key), &spec);
        let absent = |(resource, key): (&str, ObjectKey)| {
            let kind = &self.coverage.resources.get(resource)?.0.kind;
            self.is_absent(resource, &key).then(|| format!("{kind} {} does not exist", key.name))
        };
        self.missing_source(&spec, key)
            .or_else(|| claims.iter().find_map(|it| self.absent_claim(&it.claim)))
            .or_else(|| looked_up(&spec, key).filter(|(_, key)| key.name != "default").find_map(absent))
            .or_else(|| {
                let namespace =
                    self.cache.get(&NAMESPACES.into(), &ObjectKey::cluster_wide(key.namespace.clone()))?;
                pod_security_refusal(namespace.labels(), &object["spec"]["template"])
            })
    }

    fn missing_source(&self, spec: &PodSpec, beside: &ObjectKey) -> Option<String> {
        references::required(spec).into_iter().find_map(|Reference { source, keys, .. }| {
            let (resource, key) = (&source.kind.resource().id, beside.sibling(source.name));
            if self.is_absent(resource.as_str(), &key) {
                return Some(format!("{source} does not exist"));
            }
            let are_keys_known =
                source.kind == SourceKind::ConfigMap || self.secrets_with_keys.contains(&key);
            let object = self.cache.get(resource, &key).filter(|_| are_keys_known && !keys.is_empty())?;
            let present: Keys = serde_json::from_str(&object.to_json(Detail::WithoutManagedFields)).ok()?;
            let absent = keys.into_iter().find(|key| !present.contains(key))?;
            Some(format!("{source} has no key {absent}"))
        })
    }

    fn absent_claim(&self, key: &ObjectKey) -> Option<String> {
        self.is_absent(CLAIMS, key).then(|| format!("PersistentVolumeClaim {} does not exist", key.name))
    }

    /// Why a node cannot mount the claim. Claims are bound only in a copy that has the nodes and the volumes.
    fn unusable(&self, key: &ObjectKey) -> Option<String> {
        let claim = self.cache.get(&CLAIMS.into(), key).filter(|_| self.coverage.can_schedule())?;
        let Some(volume) = decode::<PersistentVolumeClaim>(&claim)?.volume() else {
            return Some(format!("PersistentVolumeClaim {} is not bound", key.name));
        };
        let volume: PersistentVolume = decode(&self.cache.get(&PersistentVolume::resource().id, &volume)?)?;
        volume.metadata.annotation(FOLDER_MISSING)?;
        Some(format!("the folder of PersistentVolumeClaim {} is missing from its node", key.name))
    }

    fn is_absent(&self, resource: &str, key: &ObjectKey) -> bool {
        self.coverage.covers(resource, &key.namespace) && self.cache.get(&resource.into(), key).is_none()
    }
}
