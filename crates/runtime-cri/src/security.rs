//! Security contexts. Each setting is passed to the runtime or keeps the pod from running. SELinux labels
//! mean nothing to a kernel without SELinux, and the runtime passes over them there.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use flyball_api::well_known::SAFE_SYSCTLS;
use flyball_files as files;
use flyball_runtime::{
    ContainerSecurity, ContainerSpec, Failure, Namespaces, Profile, SandboxSecurity, SandboxSpec,
    SeLinuxLabel,
};
use rustix::thread::CapabilitySet;

use crate::{
    api::{self, Int64Value, NamespaceMode, SupplementalGroupsPolicy, security_profile::Kind},
    features::Features,
};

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

/// Fails if this node cannot apply a setting of the pod, or of one of these containers.
pub fn admit(pod: &SandboxSpec, containers: &[ContainerSpec], features: &Features) -> Result<(), Failure> {
    let unsupported =
        |reason, what: &str| Err(Failure::new(reason, format!("this node cannot apply {what}")));
    if pod.namespaces.own_users {
        return unsupported("UserNamespacesNotSupported", "hostUsers: false");
    }
    if pod.security.strict_groups && !features.strict_groups {
        return unsupported("SupplementalGroupsPolicyNotSupported", "supplementalGroupsPolicy: Strict");
    }
    let mut sysctls = pod.security.sysctls.iter().map(|(name, _)| name);
    if let Some(name) = sysctls.find(|name| !is_allowed(name, &features.unsafe_sysctls)) {
        let message = format!("forbidden sysctl: {name:?} is not among the node's --allowed-unsafe-sysctls");
        return Err(Failure::new("SysctlForbidden", message));
    }
    if !features.app_armor && containers.iter().any(|container| container.security.needs_app_armor()) {
        return unsupported("AppArmor", "appArmorProfile");
    }
    Ok(())
}

fn is_allowed(sysctl: &str, allowed: &[String]) -> bool {
    let covers =
        |pattern: &String| pattern.strip_suffix('*').map_or(sysctl == pattern, |it| sysctl.starts_with(it));
    SAFE_SYSCTLS.iter().any(|(safe, _)| *safe == sysctl) || allowed.iter().any(covers)
}

pub fn of_sandbox(pod: &SandboxSpec) -> api::LinuxSandboxSecurityContext {
    let security = &pod.security;
    api::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod.namespaces, None)),
        selinux_options: security.se_linux.clone().map(se_linux),
        run_as_user: security.user.map(number),
        run_as_group: security.user.and(security.group).map(number),
        supplemental_groups: groups(security),
        readonly_rootfs: true,
        privileged: security.privileged,
        seccomp: Some(profile(Profile::RuntimeDefault)),
    }
}

/// `target` is the id of the container whose processes this one sees.
pub fn of_container(
    pod: &SandboxSpec,
    security: &ContainerSecurity,
    image: &api::Image,
    target: Option<String>,
    seccomp_root: &Path,
) -> anyhow::Result<api::LinuxContainerSecurityContext> {
    let (user, username) = user(security, image)?;
    let seccomp = match &security.seccomp {
        Profile::Localhost(file) => {
            Profile::Localhost(files::text(&seccomp_root.join(files::relative_path(file)?)))
        }
        other => other.clone(),
    };
    let groups_policy = match pod.security.strict_groups {
        true => SupplementalGroupsPolicy::Strict,
        false => SupplementalGroupsPolicy::Merge,
    };
    let if_masked =
        |paths: &[&str]| paths.iter().filter(|_| !security.unmasked_proc).map(|&path| path.into()).collect();
    Ok(api::LinuxContainerSecurityContext {
        capabilities: Some(api::Capability {
            add_capabilities: capability_names(&security.add_capabilities)?,
            drop_capabilities: capability_names(&security.drop_capabilities)?,
        }),
        privileged: security.privileged,
        namespace_options: Some(namespaces(pod.namespaces, target)),
        selinux_options: security.se_linux.clone().map(se_linux),
        run_as_user: user.map(number),
        run_as_username: username,
        run_as_group: security.group.map(number),
        supplemental_groups: groups(&pod.security),
        supplemental_groups_policy: groups_policy.into(),
        readonly_rootfs: security.read_only_root,
        no_new_privs: security.no_new_privileges,
        masked_paths: if_masked(&MASKED_PATHS),
        readonly_paths: if_masked(&READ_ONLY_PATHS),
        seccomp: Some(profile(seccomp)),
        apparmor: security.app_armor.clone().map(profile),
    })
}

/// A number or, if the image names its user, that name.
fn user(security: &ContainerSecurity, image: &api::Image) -> anyhow::Result<(Option<i64>, String)> {
    let number = security.user.or(image.uid.map(|uid| uid.value));
    let number = number.or(image.username.is_empty().then_some(0));
    match (security.run_as_non_root, number) {
        (true, Some(0)) if security.user.is_some() => {
            bail!("container's runAsUser breaks non-root policy")
        }
        (true, Some(0)) => bail!("container has runAsNonRoot and image will run as root"),
        (true, None) => {
            bail!("container has runAsNonRoot and image has non-numeric user ({})", image.username)
        }
        (true, Some(number)) => ensure!(
            i32::try_from(number).is_ok_and(i32::is_positive),
            "the image's user {number} is out of range"
        ),
        _ => {}
    }
    Ok((number, if number.is_some() { String::new() } else { image.username.clone() }))
}

/// The runtime passes over a name that it does not know, and would leave a misspelt capability in place.
fn capability_names(asked: &[String]) -> anyhow::Result<Vec<String>> {
    let name = |asked: &String| {
        let name = asked.to_uppercase().trim_start_matches("CAP_").to_owned();
        let is_known = name == "ALL" || CapabilitySet::from_name(&name).is_some();
        is_known.then_some(name).with_context(|| format!("there is no capability {asked:?}"))
    };
    asked.iter().map(name).collect()
}

fn namespaces(spec: Namespaces, target: Option<String>) -> api::NamespaceOption {
    let node_if = |is_shared| if is_shared { NamespaceMode::Node } else { NamespaceMode::Pod }.into();
    let (pid, target_id) = match target {
        _ if spec.host_pid => (NamespaceMode::Node, String::new()),
        _ if spec.shared_pid => (NamespaceMode::Pod, String::new()),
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

fn groups(security: &SandboxSecurity) -> Vec<i64> {
    security.fs_group.iter().chain(&security.supplemental_groups).copied().collect()
}

fn profile(profile: Profile) -> api::SecurityProfile {
    let (kind, localhost_ref) = match profile {
        Profile::Unconfined => (Kind::Unconfined, String::new()),
        Profile::RuntimeDefault => (Kind::RuntimeDefault, String::new()),
        Profile::Localhost(name) => (Kind::Localhost, name),
    };
    api::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

fn se_linux(SeLinuxLabel { user, role, type_, level }: SeLinuxLabel) -> api::SeLinuxOption {
    api::SeLinuxOption { user, role, r#type: type_, level }
}

fn number(value: i64) -> Int64Value {
    Int64Value { value }
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use flyball_node::pod::Pod;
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
            let admitted = admit(&pod.sandbox_spec(""), &pod.container_specs(), &features);
            assert_eq!(admitted.err().map(|it| it.reason).as_deref(), reason);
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
            let user = user(&pod.container_spec(0, 0).security, &image);
            assert_eq!(user.ok().and_then(|(number, _)| number), expected);
        }
    }

    #[test]
    fn a_misspelt_capability_is_an_error() {
        assert_eq!(capability_names(&["all".into(), "CAP_NET_RAW".into()]).unwrap(), ["ALL", "NET_RAW"]);
        assert!(capability_names(&["NETRAW".into()]).is_err());
    }
}
