//! The descriptions that `kubectl explain` prints. They come from `k8s-openapi`, and cost no memory until a
//! document is asked for.

use std::borrow::Cow;

use k8s_openapi::api::{
    admissionregistration, apps, authentication, authorization, autoscaling, batch, certificates,
    coordination, core, discovery, events, flowcontrol, networking, node, policy, rbac, scheduling, storage,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions;
use k8s_openapi::apimachinery::pkg::apis::meta;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value};

use super::KINDS;

/// Describes those of `schemas` that `k8s-openapi` knows, and their properties.
pub fn add_to(schemas: &mut Map<String, Value>) {
    let mut generator = SchemaGenerator::default();
    for source in SOURCES.iter().filter(|source| schemas.contains_key((source.name)().as_ref())) {
        (source.generate)(&mut generator);
    }
    for (name, described) in generator.definitions() {
        let Some(schema) = schemas.get_mut(name) else { continue };
        copy_description(described, schema);
        for (field, property) in
            schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten()
        {
            copy_description(&described["properties"][field], property);
        }
    }

    // Custom kinds and lists take the descriptions of what every resource has from a built-in kind.
    let object = core::v1::ConfigMap::json_schema(&mut generator).to_value();
    let list = meta::v1::Status::json_schema(&mut generator).to_value();
    let is_unknown = |name: &str| !generator.definitions().contains_key(name);
    for (_, schema) in
        schemas.iter_mut().filter(|(name, schema)| is_unknown(name) && !schema[KINDS].is_null())
    {
        let metadata = schema["properties"]["metadata"]["allOf"][0]["$ref"].as_str().unwrap_or_default();
        let model = if metadata.ends_with("ListMeta") { &list } else { &object };
        for field in ["apiVersion", "kind", "metadata"] {
            copy_description(&model["properties"][field], &mut schema["properties"][field]);
        }
    }
}

fn copy_description(from: &Value, to: &mut Value) {
    if let (Some(description), Value::Object(to)) = (from.get("description"), to) {
        to.insert("description".to_owned(), description.clone());
    }
}

/// A type whose schema brings with it those of all the types it uses.
struct Source {
    name: fn() -> Cow<'static, str>,
    generate: fn(&mut SchemaGenerator) -> schemars::Schema,
}

const fn source<T: JsonSchema>() -> Source {
    Source { name: T::schema_name, generate: SchemaGenerator::subschema_for::<T> }
}

const SOURCES: &[Source] = &[
    source::<admissionregistration::v1::MutatingWebhookConfiguration>(),
    source::<admissionregistration::v1::ValidatingAdmissionPolicy>(),
    source::<admissionregistration::v1::ValidatingAdmissionPolicyBinding>(),
    source::<admissionregistration::v1::ValidatingWebhookConfiguration>(),
    source::<apiregistration::v1::APIService>(),
    source::<apps::v1::ControllerRevision>(),
    source::<apps::v1::DaemonSet>(),
    source::<apps::v1::Deployment>(),
    source::<apps::v1::ReplicaSet>(),
    source::<apps::v1::StatefulSet>(),
    source::<authentication::v1::SelfSubjectReview>(),
    source::<authentication::v1::TokenRequest>(),
    source::<authentication::v1::TokenReview>(),
    source::<authorization::v1::LocalSubjectAccessReview>(),
    source::<authorization::v1::SelfSubjectAccessReview>(),
    source::<authorization::v1::SelfSubjectRulesReview>(),
    source::<authorization::v1::SubjectAccessReview>(),
    source::<autoscaling::v1::HorizontalPodAutoscaler>(),
    source::<autoscaling::v1::Scale>(),
    source::<autoscaling::v2::HorizontalPodAutoscaler>(),
    source::<batch::v1::CronJob>(),
    source::<batch::v1::Job>(),
    source::<certificates::v1::CertificateSigningRequest>(),
    source::<coordination::v1::Lease>(),
    source::<core::v1::Binding>(),
    source::<core::v1::ConfigMap>(),
    source::<core::v1::Endpoints>(),
    source::<core::v1::Event>(),
    source::<core::v1::LimitRange>(),
    source::<core::v1::Namespace>(),
    source::<core::v1::Node>(),
    source::<core::v1::PersistentVolume>(),
    source::<core::v1::PersistentVolumeClaim>(),
    source::<core::v1::Pod>(),
    source::<core::v1::PodTemplate>(),
    source::<core::v1::ReplicationController>(),
    source::<core::v1::ResourceQuota>(),
    source::<core::v1::Secret>(),
    source::<core::v1::Service>(),
    source::<core::v1::ServiceAccount>(),
    source::<discovery::v1::EndpointSlice>(),
    source::<events::v1::Event>(),
    source::<flowcontrol::v1::FlowSchema>(),
    source::<flowcontrol::v1::PriorityLevelConfiguration>(),
    source::<networking::v1::IPAddress>(),
    source::<networking::v1::Ingress>(),
    source::<networking::v1::IngressClass>(),
    source::<networking::v1::NetworkPolicy>(),
    source::<networking::v1::ServiceCIDR>(),
    source::<node::v1::RuntimeClass>(),
    source::<policy::v1::Eviction>(),
    source::<policy::v1::PodDisruptionBudget>(),
    source::<rbac::v1::ClusterRole>(),
    source::<rbac::v1::ClusterRoleBinding>(),
    source::<rbac::v1::Role>(),
    source::<rbac::v1::RoleBinding>(),
    source::<scheduling::v1::PriorityClass>(),
    source::<storage::v1::CSIDriver>(),
    source::<storage::v1::CSINode>(),
    source::<storage::v1::CSIStorageCapacity>(),
    source::<storage::v1::StorageClass>(),
    source::<storage::v1::VolumeAttachment>(),
    source::<storage::v1::VolumeAttributesClass>(),
    source::<apiextensions::v1::CustomResourceDefinition>(),
    source::<meta::v1::DeleteOptions>(),
    source::<meta::v1::ListMeta>(),
    source::<meta::v1::ObjectMeta>(),
    source::<meta::v1::Status>(),
];
