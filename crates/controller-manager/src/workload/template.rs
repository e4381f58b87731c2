//! From a template to a pod, and to the hash that names the template.

use std::hash::Hasher;

use flyball_api::{Meta, SmolStr, kinds::Pod};
use fnv::FnvHasher;
use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::Serialize;

/// No vowels, so that a hash spells no word.
const HASH_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
pub const HASH_LENGTH: usize = 10;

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

/// A short name for a template. A higher `collisions` gives the same template another name.
pub fn hash(template: &impl Serialize, collisions: Option<i32>) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(&collisions.unwrap_or_default().to_le_bytes());
    hasher.write(serde_json::json!(template).to_string().as_bytes());
    let base = HASH_ALPHABET.len() as u64;
    let digits = std::iter::successors(Some(hasher.finish()), |rest| Some(rest / base));
    digits.take(HASH_LENGTH).map(|rest| char::from(HASH_ALPHABET[(rest % base) as usize])).collect()
}
