//! A volume's specification.

pub use flyball_api::references::API_ACCESS_PREFIX;
use flyball_api::{Quantity, SmolStr, kinds::null_as_default};
use k8s_openapi::api::core::v1::CSIVolumeSource;
use serde::{Deserialize, Serialize};

use super::{FieldRef, ResourceRef};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub name: SmolStr,
    /// Unset for a type that the agent does not know.
    #[serde(flatten)]
    pub source: Option<VolumeSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum VolumeSource {
    EmptyDir(EmptyDir),
    HostPath(HostPath),
    PersistentVolumeClaim {
        claim_name: SmolStr,
        #[serde(default)]
        read_only: bool,
    },
    Ephemeral {},
    Csi(Box<CSIVolumeSource>),
    ConfigMap(KeyFiles),
    Secret(KeyFiles),
    #[serde(rename = "downwardAPI")]
    DownwardApi(FieldFiles),
    Projected {
        #[serde(default, deserialize_with = "null_as_default")]
        sources: Box<[Projection]>,
        default_mode: Option<u32>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    /// Empty for the node's disk.
    pub medium: SmolStr,
    size_limit: Quantity,
}

impl EmptyDir {
    /// In bytes.
    pub fn limit(&self) -> Option<u64> {
        self.size_limit.units().try_into().ok().filter(|bytes| *bytes > 0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostPath {
    pub path: String,
    #[serde(rename = "type")]
    pub type_: SmolStr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Projection {
    ConfigMap(KeyFiles),
    Secret(KeyFiles),
    #[serde(rename = "downwardAPI")]
    DownwardApi(FieldFiles),
    ServiceAccountToken(TokenFile),
    #[serde(untagged)]
    Unknown {},
}

/// The keys of a ConfigMap or a Secret, as files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeyFiles {
    #[serde(alias = "secretName")]
    pub name: SmolStr,
    pub optional: bool,
    /// Empty for every key, each under its own name.
    pub items: Box<[KeyFile]>,
    pub default_mode: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyFile {
    pub key: SmolStr,
    pub path: SmolStr,
    pub mode: Option<u32>,
}

/// Fields of the pod, as files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldFiles {
    pub items: Box<[FieldFile]>,
    pub default_mode: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldFile {
    pub path: SmolStr,
    pub mode: Option<u32>,
    pub field_ref: Option<FieldRef>,
    pub resource_field_ref: Option<Box<ResourceRef>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenFile {
    pub path: SmolStr,
    pub audience: Option<SmolStr>,
    pub expiration_seconds: Option<i64>,
}
