//! Security contexts. Each setting is passed to the runtime or keeps the pod from running. SELinux labels
//! mean nothing to a kernel without SELinux, and the runtime passes over them there.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::{PodSecurityContext, SELinuxOptions, SecurityContext};
use rustix::thread::CapabilitySet;

use super::{
    api::{self, Int64Value, NamespaceMode, SupplementalGroupsPolicy, security_profile::Kind},
    features::Features,
};
use crate::{
    files,
    pod::{Container, Hindrance, Pod},
};

/// Each holds for one pod alone, and cannot harm the others.
const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];
const MASKED_PATHS: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// A setting of the pod, or of one of these containers, that this node cannot apply.
pub fn objection<'a>(
    pod: &Pod,
    mut containers: impl Iterator<Item = &'a Container>,
    features: &Features,
) -> Option<Hindrance> {
    let unsupported =
        |reason, what: &str| Some(Hindrance::new(reason, format!("this node cannot apply {what}")));
    if pod.spec.host_users == Some(false) {
        return unsupported("UserNamespacesNotSupported", "hostUsers: false");
    }
    if groups_policy(&shared(pod)) == SupplementalGroupsPolicy::Strict && !features.strict_groups {
        return unsupported("SupplementalGroupsPolicyNotSupported", "supplementalGroupsPolicy: Strict");
    }
    if let Some((name, _)) = sysctls(pod).find(|(name, _)| !is_allowed(name, &features.unsafe_sysctls)) {
        let message = format!("forbidden sysctl: {name:?} is not among the node's --allowed-unsafe-sysctls");
        return Some(Hindrance::new("SysctlForbidden", message));
    }
    let needs_app_armor = |container: &Container| {
        effective(pod, container).app_armor_profile.is_some_and(|it| it.type_ != "Unconfined")
    };
    unsupported("AppArmor", "appArmorProfile")
        .filter(|_| !features.app_armor && containers.any(needs_app_armor))
}

fn is_allowed(sysctl: &str, allowed: &[String]) -> bool {
    let covers =
        |pattern: &String| pattern.strip_suffix('*').map_or(sysctl == pattern, |it| sysctl.starts_with(it));
    SAFE_SYSCTLS.contains(&sysctl) || allowed.iter().any(covers)
}

/// Where a name's parts are divided by slashes, a dot belongs to a part, and the runtime wants the reverse.
pub fn sysctls(pod: &Pod) -> impl Iterator<Item = (String, String)> {
    pod.spec.security_context.iter().flat_map(|shared| shared.sysctls.iter().flatten()).map(|sysctl| {
        let is_path = sysctl.name.matches(['.', '/']).next() == Some("/");
        let parts = sysctl.name.split('/').map(|part| part.replace('.', "/"));
        let name = if is_path { parts.collect::<Vec<_>>().join(".") } else { sysctl.name.clone() };
        (name, sysctl.value.clone())
    })
}

pub fn of_sandbox(pod: &Pod) -> api::LinuxSandboxSecurityContext {
    let shared = shared(pod);
    api::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod, None)),
        selinux_options: shared.se_linux_options.clone().map(se_linux),
        run_as_user: shared.run_as_user.map(number),
        run_as_group: shared.run_as_user.and(shared.run_as_group).map(number),
        supplemental_groups: groups(&shared),
        readonly_rootfs: true,
        privileged: pod.containers().any(|container| effective(pod, container).privileged == Some(true)),
        seccomp: Some(profile("RuntimeDefault", String::new())),
    }
}

/// `target` is the id of the container whose processes this one sees.
pub fn of_container(
    pod: &Pod,
    container: &Container,
    image: &api::Image,
    target: Option<String>,
    seccomp_root: &Path,
) -> anyhow::Result<api::LinuxContainerSecurityContext> {
    let (context, shared) = (effective(pod, container), shared(pod));
    let (user, username) = user(&context, image)?;
    let capabilities = context.capabilities.unwrap_or_default();
    let seccomp = match context.seccomp_profile {
        Some(asked) => {
            let file = asked.localhost_profile.map(|file| files::confined(&file)).transpose()?;
            profile(&asked.type_, file.map(|file| files::text(&seccomp_root.join(file))).unwrap_or_default())
        }
        None => profile("Unconfined", String::new()),
    };
    let is_masked = context.proc_mount.as_deref() != Some("Unmasked");
    let if_masked = |paths: &[&str]| paths.iter().filter(|_| is_masked).map(|&path| path.into()).collect();
    Ok(api::LinuxContainerSecurityContext {
        capabilities: Some(api::Capability {
            add_capabilities: capability_names(capabilities.add)?,
            drop_capabilities: capability_names(capabilities.drop)?,
        }),
        privileged: context.privileged == Some(true),
        namespace_options: Some(namespaces(pod, target)),
        selinux_options: context.se_linux_options.map(se_linux),
        run_as_user: user.map(number),
        run_as_username: username,
        run_as_group: context.run_as_group.map(number),
        supplemental_groups: groups(&shared),
        supplemental_groups_policy: groups_policy(&shared).into(),
        readonly_rootfs: context.read_only_root_filesystem == Some(true),
        no_new_privs: context.allow_privilege_escalation == Some(false),
        masked_paths: if_masked(&MASKED_PATHS),
        readonly_paths: if_masked(&READ_ONLY_PATHS),
        seccomp: Some(seccomp),
        apparmor: context
            .app_armor_profile
            .map(|it| profile(&it.type_, it.localhost_profile.unwrap_or_default())),
    })
}

fn shared(pod: &Pod) -> PodSecurityContext {
    pod.spec.security_context.as_deref().cloned().unwrap_or_default()
}

/// The container's settings, and the pod's where it has none.
fn effective(pod: &Pod, container: &Container) -> SecurityContext {
    let (own, shared) = (container.security_context.as_deref().cloned().unwrap_or_default(), shared(pod));
    SecurityContext {
        run_as_user: own.run_as_user.or(shared.run_as_user),
        run_as_group: own.run_as_group.or(shared.run_as_group),
        run_as_non_root: own.run_as_non_root.or(shared.run_as_non_root),
        se_linux_options: own.se_linux_options.or(shared.se_linux_options),
        seccomp_profile: own.seccomp_profile.or(shared.seccomp_profile),
        app_armor_profile: own.app_armor_profile.or(shared.app_armor_profile),
        ..own
    }
}

/// A number or, if the image names its user, that name.
fn user(context: &SecurityContext, image: &api::Image) -> anyhow::Result<(Option<i64>, String)> {
    let number = context.run_as_user.or(image.uid.map(|uid| uid.value));
    let number = number.or(image.username.is_empty().then_some(0));
    match (context.run_as_non_root, number) {
        (Some(true), Some(0)) if context.run_as_user.is_some() => {
            bail!("container's runAsUser breaks non-root policy")
        }
        (Some(true), Some(0)) => bail!("container has runAsNonRoot and image will run as root"),
        (Some(true), None) => {
            bail!("container has runAsNonRoot and image has non-numeric user ({})", image.username)
        }
        (Some(true), Some(number)) => ensure!(
            i32::try_from(number).is_ok_and(i32::is_positive),
            "the image's user {number} is out of range"
        ),
        _ => {}
    }
    Ok((number, if number.is_some() { String::new() } else { image.username.clone() }))
}

/// The runtime passes over a name that it does not know, and would leave a misspelt capability in place.
fn capability_names(asked: Option<Vec<String>>) -> anyhow::Result<Vec<String>> {
    let name = |asked: String| {
        let name = asked.to_uppercase().trim_start_matches("CAP_").to_owned();
        let is_known = name == "ALL" || CapabilitySet::from_name(&name).is_some();
        is_known.then_some(name).with_context(|| format!("there is no capability {asked:?}"))
    };
    asked.into_iter().flatten().map(name).collect()
}

fn namespaces(pod: &Pod, target: Option<String>) -> api::NamespaceOption {
    let spec = &pod.spec;
    let node_if = |is_shared| if is_shared { NamespaceMode::Node } else { NamespaceMode::Pod }.into();
    let (pid, target_id) = match target {
        _ if spec.host_pid => (NamespaceMode::Node, String::new()),
        _ if spec.share_process_namespace => (NamespaceMode::Pod, String::new()),
        Some(target) => (NamespaceMode::Target, target),
        None => (NamespaceMode::Container, String::new()),
    };
    api::NamespaceOption {
        network: node_if(spec.host_network),
        ipc: node_if(spec.host_ipc),
        pid: pid.into(),
        target_id,
    }
}

fn groups(shared: &PodSecurityContext) -> Vec<i64> {
    shared.fs_group.iter().chain(shared.supplemental_groups.iter().flatten()).copied().collect()
}

fn groups_policy(shared: &PodSecurityContext) -> SupplementalGroupsPolicy {
    match shared.supplemental_groups_policy.as_deref() {
        Some("Strict") => SupplementalGroupsPolicy::Strict,
        _ => SupplementalGroupsPolicy::Merge,
    }
}

fn profile(type_: &str, localhost_ref: String) -> api::SecurityProfile {
    let kind = match type_ {
        "Unconfined" => Kind::Unconfined,
        "Localhost" => Kind::Localhost,
        _ => Kind::RuntimeDefault,
    };
    api::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

fn se_linux(options: SELinuxOptions) -> api::SeLinuxOption {
    let SELinuxOptions { user, role, type_, level } = options;
    let [user, role, r#type, level] = [user, role, type_, level].map(Option::unwrap_or_default);
    api::SeLinuxOption { user, role, r#type, level }
}

fn number(value: i64) -> Int64Value {
    Int64Value { value }
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use serde_json::{Value, json};

    use super::*;

    fn pod(shared: Value, own: Value) -> Pod {
        let spec = json!({"securityContext": shared, "containers": [{"securityContext": own}]});
        Pod::decode(&json!({"spec": spec}).to_string()).unwrap()
    }

    #[test]
    fn what_the_node_cannot_apply_is_refused() {
        let features = Features { unsafe_sysctls: vec!["net.core.*".into()], ..Features::default() };
        let sysctl = |name| json!({"sysctls": [{"name": name, "value": "1"}]});
        for (shared, reason) in [
            (sysctl("net/ipv4/tcp_syncookies"), None),
            (sysctl("net.core.somaxconn"), None),
            (sysctl("kernel.msgmax"), Some("SysctlForbidden")),
            (json!({"supplementalGroupsPolicy": "Strict"}), Some("SupplementalGroupsPolicyNotSupported")),
            (json!({"appArmorProfile": {"type": "RuntimeDefault"}}), Some("AppArmor")),
            (json!({"appArmorProfile": {"type": "Unconfined"}, "seLinuxOptions": {}}), None),
            (json!({"seLinuxOptions": {"level": "s0"}}), None),
        ] {
            let pod = pod(shared, json!({}));
            assert_eq!(objection(&pod, pod.containers(), &features).map(|it| it.reason).as_deref(), reason);
        }
    }

    #[test]
    fn a_user_that_may_be_root_is_not_taken_for_another() {
        let image = |uid: Option<i64>, name: &str| api::Image {
            uid: uid.map(number),
            username: name.into(),
            ..Default::default()
        };
        for (own, image, expected) in [
            (json!({}), image(Some(5), ""), Some(5)),
            (json!({"runAsUser": 7}), image(None, "www"), Some(7)),
            (json!({"runAsNonRoot": false}), image(None, ""), Some(0)),
            (json!({}), image(None, ""), None),
            (json!({}), image(None, "www"), None),
            (json!({}), image(Some(1 << 32), ""), None),
            (json!({"runAsUser": 0}), image(Some(5), ""), None),
        ] {
            let pod = pod(json!({"runAsNonRoot": true}), own);
            let user = user(&effective(&pod, pod.container(0)), &image);
            assert_eq!(user.ok().and_then(|(number, _)| number), expected);
        }
    }

    #[test]
    fn a_misspelt_capability_is_an_error() {
        assert_eq!(
            capability_names(Some(vec!["all".into(), "CAP_NET_RAW".into()])).unwrap(),
            ["ALL", "NET_RAW"]
        );
        assert!(capability_names(Some(vec!["NETRAW".into()])).is_err());
    }
}
