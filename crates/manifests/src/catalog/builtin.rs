//! What Kubernetes has, or once had, and a Flyball cluster does not list.

const GROUPS: &[&str] = &["", "apps", "autoscaling", "batch", "extensions", "policy"];
/// Each is followed by `.k8s.io`. Other groups with that ending, such as the Gateway API's, are custom.
const QUALIFIED_GROUPS: &[&str] = &[
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
    "storagemigration",
];

/// The kinds of Kubernetes 1.34 that Flyball lacks.
const ABSENT: &[&str] = &[
    "ClusterTrustBundle",
    "ComponentStatus",
    "DeviceClass",
    "DeviceTaintRule",
    "LeaseCandidate",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "PodCertificateRequest",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "StorageVersion",
    "StorageVersionMigration",
];

/// Those that are answered, and not stored.
const REQUESTS: &[&str] = &[
    "Binding",
    "Eviction",
    "LocalSubjectAccessReview",
    "Scale",
    "SelfSubjectAccessReview",
    "SelfSubjectReview",
    "SelfSubjectRulesReview",
    "SubjectAccessReview",
    "TokenRequest",
    "TokenReview",
];

pub fn is_builtin(group: &str) -> bool {
    GROUPS.contains(&group)
        || group.strip_suffix(".k8s.io").is_some_and(|name| QUALIFIED_GROUPS.contains(&name))
}

/// Why no version of this kind of a built-in group can be applied.
pub fn why_absent(kind: &str) -> Option<&'static str> {
    match kind {
        "PodSecurityPolicy" => Some("Kubernetes removed that kind in 1.25, for Pod Security admission"),
        _ if ABSENT.contains(&kind) => Some("it is built into Kubernetes, but Flyball does not have it"),
        _ if REQUESTS.contains(&kind) => Some("it is a request, and no object that can be applied"),
        _ => None,
    }
}

/// The release of Kubernetes that stopped serving this version of a kind.
pub fn removed_in(api_version: &str, kind: &str) -> Option<&'static str> {
    Some(match (api_version.replace(".k8s.io", "").as_str(), kind) {
        ("extensions/v1beta1", "Ingress") => "1.22",
        ("storage/v1beta1", "CSIStorageCapacity") => "1.27",
        (_, "VolumeAttributesClass") => return None,
        ("apps/v1beta1" | "apps/v1beta2" | "extensions/v1beta1", _) => "1.16",
        ("admissionregistration/v1beta1" | "apiextensions/v1beta1" | "coordination/v1beta1", _) => "1.22",
        (
            "networking/v1beta1" | "rbac.authorization/v1beta1" | "scheduling/v1beta1" | "storage/v1beta1",
            _,
        ) => "1.22",
        ("apiregistration/v1beta1", _) | ("certificates/v1beta1", "CertificateSigningRequest") => "1.22",
        ("flowcontrol.apiserver/v1beta1", _) => "1.26",
        ("flowcontrol.apiserver/v1beta2", _) => "1.29",
        ("flowcontrol.apiserver/v1beta3", _) => "1.32",
        ("autoscaling/v2beta1" | "batch/v1beta1" | "policy/v1beta1", _) => "1.25",
        ("discovery/v1beta1" | "events/v1beta1" | "node/v1beta1", _) => "1.25",
        ("autoscaling/v2beta2", _) => "1.26",
        _ => return None,
    })
}
