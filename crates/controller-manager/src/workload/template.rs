//! From a template to a pod, and to the hash that names the template.

pub use flyball_api::rollouts::{HASH_LENGTH, template_hash as hash};
use flyball_api::{Meta, SmolStr, kinds::Pod};
use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};

/// A pod whose name the server makes from its owner's.
pub fn pod(template: &PodTemplateSpec, owner: &Meta) -> Pod {
    Pod {
        metadata: Meta {
            generate_name: format!("{}-", owner.name).into(),
            ..metadata(template.metadata.as_ref())
        },
        spec: template.spec.clone().unwrap_or_default(),
        ..Pod::default()
    }
}

/// The part of a template's metadata that passes to what is made from it.
pub fn metadata(template: Option<&ObjectMeta>) -> Meta {
    template.map_or_else(Meta::default, |template| Meta {
        labels: template.labels.iter().flatten().collect(),
        annotations: template.annotations.clone().unwrap_or_default(),
        finalizers: template.finalizers.iter().flatten().map(SmolStr::from).collect(),
        ..Meta::default()
    })
}
