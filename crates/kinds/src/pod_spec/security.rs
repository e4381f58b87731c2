//! Security contexts, and the namespaces that a pod shares with its host.

use std::ops::RangeInclusive;

use flyball_api::names::{self, FormatResult};

use super::all_containers;
use crate::{Field, formats};

const UNIX_IDS: RangeInclusive<i64> = 0..=i32::MAX as i64;
pub const MAX_PATH_BYTES: usize = 4095;
const IPC_SYSCTLS: [&str; 11] = [
    "kernel.sem",
    "kernel.shm",
    "kernel.shmall",
    "kernel.shmmax",
    "kernel.shmmni",
    "kernel.shm_rmid_forced",
    "kernel.msg",
    "kernel.msgmax",
    "kernel.msgmnb",
    "kernel.msgmni",
    "fs.mqueue",
];

pub fn validate_pod_level(spec: Field) {
    let context = spec.get("securityContext");
    validate_common(context);
    context.get("fsGroup").in_range(UNIX_IDS);
    for group in context.get("supplementalGroups").items() {
        group.in_range(UNIX_IDS);
    }
    context.get("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    context.get("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    context.get("seLinuxChangePolicy").one_of(&["Recursive"]);
    for sysctl in context.get("sysctls").unique("name").items() {
        let name = sysctl.get("name").required().format(sysctl_name);
        if let Some(sharing) = host_namespace_of(name.str()) {
            name.must(
                !spec.get(sharing).is_true(),
                format_args!("may not be specified when '{sharing}' is true"),
            );
        }
    }

    if spec.get("hostPID").is_true() {
        spec.get("shareProcessNamespace")
            .unless_zero()
            .must(false, "cannot be enabled together with hostPID");
    }
    if has_own_users(spec) {
        let shared = ["hostNetwork", "hostPID", "hostIPC"].map(|name| spec.get(name));
        for field in all_containers(spec).map(|container| container.get("volumeDevices")).chain(shared) {
            field.forbidden("when `hostUsers` is false");
        }
    }
}

pub fn validate_container_level(context: Field, spec: Field) {
    validate_common(context);
    let proc_mount = context.get("procMount").one_of(&["Default", "Unmasked"]);
    proc_mount.must(
        proc_mount.str() != "Unmasked" || has_own_users(spec),
        "`hostUsers` must be false to use `Unmasked`",
    );
    if context.get("allowPrivilegeEscalation").as_bool() == Some(false) {
        let is_admin = context.at("capabilities.add").strs().any(|capability| capability == "CAP_SYS_ADMIN");
        context.must(
            !is_admin && !context.get("privileged").is_true(),
            "cannot set `allowPrivilegeEscalation` to false together with `privileged` or CAP_SYS_ADMIN",
        );
    }
}

fn has_own_users(spec: Field) -> bool {
    spec.get("hostUsers").as_bool() == Some(false)
}

fn validate_common(context: Field) {
    context.get("runAsUser").in_range(UNIX_IDS);
    context.get("runAsGroup").in_range(UNIX_IDS);
    if let Some(file) = local_profile(context.get("seccompProfile")) {
        file.format(formats::descending_path);
    }
    if let Some(name) = local_profile(context.get("appArmorProfile")) {
        name.required()
            .max_bytes(MAX_PATH_BYTES)
            .must(name.str().trim() == name.str(), "must not be padded with whitespace");
    }
}

/// Validates what seccomp and AppArmor profiles share, and gives the name of a local one.
fn local_profile(profile: Field<'_>) -> Option<Field<'_>> {
    let kind =
        profile.present()?.get("type").required().one_of(&["Localhost", "RuntimeDefault", "Unconfined"]);
    let name = profile.get("localhostProfile");
    if kind.str() != "Localhost" {
        name.must(false, "can only be set when the type is Localhost");
        return None;
    }
    if !name.is_set() {
        name.missing("must be set when the type is Localhost");
    }
    name.present()
}

fn sysctl_name(name: &str) -> FormatResult {
    let as_subdomain = name.replace('/', ".").replace('_', "-");
    formats::require(
        names::dns_subdomain(&as_subdomain).is_ok(),
        "expected a kernel parameter, such as net.core.somaxconn",
    )
}

/// The field of a pod's spec with which this parameter would be the host's own.
fn host_namespace_of(sysctl: &str) -> Option<&'static str> {
    let dotted = sysctl.replace('/', ".");
    if dotted.starts_with("net.") {
        return Some("hostNetwork");
    }
    (IPC_SYSCTLS.contains(&dotted.as_str()) || dotted.starts_with("fs.mqueue.")).then_some("hostIPC")
}
