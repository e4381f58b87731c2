//! The names that Kubernetes gives a meaning, and that more than one crate spells.
//!
//! Those of one subject are with its rules: [`placement`](crate::placement), [`rollouts`](crate::rollouts),
//! [`services`](crate::services), [`volumes`](crate::volumes) and [`Taint`](crate::kinds::Taint).

pub mod namespaces {
    pub const DEFAULT: &str = "default";
    /// Holds the Lease that each node renews as its heartbeat.
    pub const NODE_LEASE: &str = "kube-node-lease";
    pub const PUBLIC: &str = "kube-public";
    pub const SYSTEM: &str = "kube-system";
}

/// The Leases of the elected daemons, which are in [`namespaces::SYSTEM`].
pub mod leases {
    pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
    pub const SCHEDULER: &str = "kube-scheduler";
}

pub mod users {
    pub const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";
    pub const SCHEDULER: &str = "system:kube-scheduler";
    /// A node's name follows it.
    pub const NODE_PREFIX: &str = "system:node:";
}

pub mod groups {
    /// Its members are allowed everything, whatever RBAC says.
    pub const MASTERS: &str = "system:masters";
    pub const NODES: &str = "system:nodes";
}

pub mod finalizers {
    /// Has the garbage collector release the object's dependents before the object goes.
    pub const ORPHAN: &str = "orphan";
    /// Has the garbage collector delete the object's dependents before the object goes.
    pub const FOREGROUND: &str = "foregroundDeletion";
    /// In a namespace's `spec.finalizers`, until the namespace is empty.
    pub const KUBERNETES: &str = "kubernetes";
    /// On a pod, until its Job has counted it.
    pub const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";
    /// On a volume, until no claim is bound to it.
    pub const PV_PROTECTION: &str = "kubernetes.io/pv-protection";
    /// On a claim, until no pod uses it.
    pub const PVC_PROTECTION: &str = "kubernetes.io/pvc-protection";
}

pub mod labels {
    /// On a pod of a StatefulSet or DaemonSet: the ControllerRevision that it was made from.
    pub const CONTROLLER_REVISION_HASH: &str = "controller-revision-hash";
    /// On an Endpoints object that a controller keeps.
    pub const ENDPOINTS_MANAGED_BY: &str = "endpoints.kubernetes.io/managed-by";
    /// On a Job's pods, and in its generated selector.
    pub const JOB_CONTROLLER_UID: &str = "batch.kubernetes.io/controller-uid";
    /// On an Endpoints object that is not to be copied into EndpointSlices.
    pub const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";
}

pub mod annotations {
    pub const DAEMON_SET_TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
    pub const DEFAULT_INGRESS_CLASS: &str = "ingressclass.kubernetes.io/is-default-class";
    pub const DEFAULT_STORAGE_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
    pub const BETA_DEFAULT_STORAGE_CLASS: &str = "storageclass.beta.kubernetes.io/is-default-class";
    pub const DEPLOYMENT_REVISION: &str = "deployment.kubernetes.io/revision";
    pub const ENFORCE_MOUNTABLE_SECRETS: &str = "kubernetes.io/enforce-mountable-secrets";
    /// The older form of an Ingress' `spec.ingressClassName`.
    pub const INGRESS_CLASS: &str = "kubernetes.io/ingress.class";
    /// A copy of the manifest, which client-side `kubectl apply` keeps.
    pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    /// The older form of a Service's `spec.loadBalancerSourceRanges`.
    pub const LOAD_BALANCER_SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
    /// On the pod that stands for a kubelet's static pod.
    pub const MIRROR_POD: &str = "kubernetes.io/config.mirror";
    pub const POD_DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
    /// On a Secret of the type [`SERVICE_ACCOUNT_TOKEN`](super::secret_types::SERVICE_ACCOUNT_TOKEN).
    pub const SERVICE_ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
    pub const SERVICE_ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";
    /// The older form of a volume's or claim's `spec.storageClassName`, over which it takes precedence.
    pub const STORAGE_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
}

pub mod secret_types {
    pub const SERVICE_ACCOUNT_TOKEN: &str = "kubernetes.io/service-account-token";
}

/// The sysctls that affect only the pod that sets them, each with the minor version of Kubernetes from which
/// Pod Security allows it.
pub const SAFE_SYSCTLS: [(&str, u64); 12] = [
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
];
