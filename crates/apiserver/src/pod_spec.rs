//! What access control and admission read in a pod that is held as JSON.

use flyball_api::{ApiError, Kind, kinds::Pod, well_known::annotations::MIRROR_POD};
use serde_json::Value;

use crate::json::{items, text};

/// For the rules of [`flyball_api::references`].
pub fn decode(pod: &Value) -> Result<Pod, ApiError> {
    Pod::decode(&pod.to_string())
        .map_err(|error| ApiError::bad_request(format_args!("cannot decode the pod: {error}")))
}

/// Whether the pod is a kubelet's copy of a static pod, which may refer to no other object.
pub fn is_mirror(pod: &Value) -> bool {
    !pod["metadata"]["annotations"][MIRROR_POD].is_null()
}

/// The audience of each ServiceAccount token that the pod mounts. Empty means the API server.
pub fn token_audiences(spec: &Value) -> impl Iterator<Item = &str> {
    let sources = items(&spec["volumes"]).iter().flat_map(|volume| items(&volume["projected"]["sources"]));
    sources.filter_map(|source| source.get("serviceAccountToken")).map(|token| text(&token["audience"]))
}

/// The drivers of the pod's inline CSI volumes.
pub fn csi_drivers(spec: &Value) -> impl Iterator<Item = &str> {
    items(&spec["volumes"]).iter().filter_map(|volume| volume["csi"]["driver"].as_str())
}
