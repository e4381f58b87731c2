//! What a plain process cannot be given. A security setting that would not hold keeps the container
//! from starting; the other shortfalls are warnings.

use std::{fmt::Display, fs};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PodSecurityContext, SELinuxOptions, SecurityContext};
use rustix::process::{getegid, geteuid, getgroups};

use crate::{
    pod::{Container, Hindrance, Pod, Volume, VolumeSource},
    runtime::host,
};

/// Who the agent runs as, and so every container.
pub struct Host {
    user: i64,
    group: i64,
    other_groups: Vec<i64>,
    lowest_port: u16,
    has_se_linux: bool,
}

pub fn needs_cri(what: impl Display) -> Hindrance {
    Hindrance::new("NeedsCriRuntime", format!("{what} needs real containers: use --runtime cri"))
}

impl Host {
    pub fn this() -> Self {
        let lowest_port = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
        let lowest_port = lowest_port.ok().and_then(|port| port.trim().parse().ok()).unwrap_or(1024);
        Self {
            user: geteuid().as_raw().into(),
            group: getegid().as_raw().into(),
            other_groups: getgroups().unwrap_or_default().iter().map(|group| group.as_raw().into()).collect(),
            lowest_port: if geteuid().is_root() { 0 } else { lowest_port },
            has_se_linux: host::has_se_linux(),
        }
    }

    /// If the container may start: whether it must be kept from gaining privileges.
    pub fn admit(&self, pod: &Pod, container: &Container) -> Result<bool, Hindrance> {
        if container.command.is_empty() {
            let image = &container.image;
            return Err(needs_cri(format_args!(
                "the container has no command, and running the image {image:?}"
            )));
        }
        let own = container.security_context.as_deref().cloned().unwrap_or_default();
        let shared = pod.spec.security_context.as_deref().cloned().unwrap_or_default();
        let others = [
            ("hostUsers", pod.spec.host_users == Some(false)),
            ("runtimeClassName", pod.spec.runtime_class_name.is_some()),
            ("volumeDevices", !container.volume_devices.is_empty()),
        ];
        let settings =
            self.identity(&own, &shared).into_iter().chain(self.confinement(&own, &shared)).chain(others);
        match settings.filter(|(_, is_unmet)| *is_unmet).map(|(setting, _)| setting).join(", ").as_str() {
            "" => Ok(own.allow_privilege_escalation == Some(false) || drops_capabilities(&own)),
            unmet => Err(needs_cri(format_args!("applying {unmet}"))),
        }
    }

    /// Each setting, and whether it asks for something that the agent's user is not.
    fn identity(&self, own: &SecurityContext, shared: &PodSecurityContext) -> [(&str, bool); 6] {
        let is_foreign = |group: &i64| *group != self.group && !self.other_groups.contains(group);
        let is_strict = shared.supplemental_groups_policy.as_deref() == Some("Strict");
        [
            ("runAsUser", own.run_as_user.or(shared.run_as_user).is_some_and(|user| user != self.user)),
            ("runAsGroup", own.run_as_group.or(shared.run_as_group).is_some_and(|group| group != self.group)),
            ("runAsNonRoot", own.run_as_non_root.or(shared.run_as_non_root) == Some(true) && self.is_root()),
            ("fsGroup", shared.fs_group.is_some_and(|group| group != self.group)),
            ("supplementalGroups", shared.supplemental_groups.iter().flatten().any(is_foreign)),
            (
                "supplementalGroupsPolicy",
                is_strict && self.other_groups.iter().any(|&group| group != self.group),
            ),
        ]
    }

    fn confinement(&self, own: &SecurityContext, shared: &PodSecurityContext) -> [(&str, bool); 7] {
        let adds = own.capabilities.iter().any(|change| change.add.iter().flatten().next().is_some());
        let seccomp = own.seccomp_profile.as_ref().or(shared.seccomp_profile.as_ref());
        let app_armor = own.app_armor_profile.as_ref().or(shared.app_armor_profile.as_ref());
        let se_linux = own.se_linux_options.as_ref().or(shared.se_linux_options.as_ref());
        [
            ("privileged", own.privileged == Some(true) && !self.is_root()),
            ("capabilities", if self.is_root() { drops_capabilities(own) } else { adds }),
            ("readOnlyRootFilesystem", own.read_only_root_filesystem == Some(true)),
            ("seccompProfile", seccomp.is_some_and(|profile| profile.type_ != "Unconfined")),
            ("appArmorProfile", app_armor.is_some_and(|profile| profile.type_ != "Unconfined")),
            (
                "seLinuxOptions",
                self.has_se_linux && se_linux.is_some_and(|it| *it != SELinuxOptions::default()),
            ),
            ("sysctls", shared.sysctls.iter().flatten().next().is_some()),
        ]
    }

    pub fn caveats(&self, pod: &Pod) -> Vec<String> {
        let mut wants = Vec::new();
        for container in pod.containers().filter(|container| !container.command.is_empty()) {
            let name = &container.name;
            for port in &container.ports {
                if port.container_port < self.lowest_port {
                    wants.push(format!("binding the low port {} in {name}", port.container_port));
                }
                if let Some(host_port) = port.host_port.filter(|_| !pod.spec.host_network) {
                    wants.push(format!("forwarding the hostPort {host_port} to {name}"));
                }
            }
            for mount in
                container.volume_mounts.iter().filter(|mount| mount.read_only && !mount.is_automatic())
            {
                wants.push(format!("keeping {name} from writing to {:?}", mount.mount_path));
            }
            if !container.resources.limits.is_empty() {
                wants.push(format!("enforcing the resource limits of {name}"));
            }
        }
        wants.extend(pod.spec.volumes.iter().flat_map(volume_wants));
        wants.into_iter().map(|want| needs_cri(want).message).collect()
    }

    fn is_root(&self) -> bool {
        self.user == 0
    }
}

/// Every volume is a plain folder.
fn volume_wants(Volume { name, source }: &Volume) -> Vec<String> {
    match source {
        Some(VolumeSource::EmptyDir(folder)) => {
            let in_memory = (folder.medium == "Memory").then(|| format!("keeping volume {name:?} in memory"));
            let limited = folder.limit().map(|_| format!("enforcing the sizeLimit of volume {name:?}"));
            in_memory.into_iter().chain(limited).collect()
        }
        Some(VolumeSource::PersistentVolumeClaim { read_only: true, .. }) => {
            vec![format!("keeping volume {name:?} read-only")]
        }
        _ => Vec::new(),
    }
}

/// An ordinary user's process has none to drop, as long as it cannot gain any.
fn drops_capabilities(context: &SecurityContext) -> bool {
    context.capabilities.iter().any(|change| change.drop.iter().flatten().next().is_some())
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use serde_json::{Value, json};

    use super::*;

    fn host(user: i64) -> Host {
        Host { user, group: user, other_groups: Vec::new(), lowest_port: 1024, has_se_linux: false }
    }

    fn pod(spec: Value) -> Pod {
        Pod::decode(&json!({"spec": spec}).to_string()).unwrap()
    }

    #[test]
    fn a_security_setting_holds_or_the_container_is_refused() {
        let drop_all = json!({"capabilities": {"drop": ["ALL"]}});
        for (user, shared, own, expected) in [
            (1000, json!({}), json!({}), Ok(false)),
            (1000, json!({"runAsNonRoot": true, "runAsUser": 5}), json!({"runAsUser": 1000}), Ok(false)),
            (1000, json!({}), json!({"allowPrivilegeEscalation": false}), Ok(true)),
            (1000, json!({"seLinuxOptions": {"type": "spc_t"}}), json!({}), Ok(false)),
            (1000, json!({}), drop_all.clone(), Ok(true)),
            (0, json!({"runAsNonRoot": true}), drop_all, Err("runAsNonRoot, capabilities")),
            (1000, json!({"runAsUser": 5, "fsGroup": 5}), json!({}), Err("runAsUser, fsGroup")),
            (1000, json!({"seccompProfile": {"type": "RuntimeDefault"}}), json!({}), Err("seccompProfile")),
            (1000, json!({}), json!({"readOnlyRootFilesystem": true}), Err("readOnlyRootFilesystem")),
        ] {
            let containers = json!([{"command": ["true"], "securityContext": own}]);
            let pod = pod(json!({"securityContext": shared, "containers": containers}));
            let expected = expected.map_err(|unmet| needs_cri(format!("applying {unmet}")));
            assert_eq!(host(user).admit(&pod, pod.container(0)), expected);
        }
    }

    #[test]
    fn what_a_plain_folder_cannot_do_is_named() {
        let pod = pod(json!({"volumes": [
            {"name": "plain", "emptyDir": {}},
            {"name": "fast", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            {"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}},
        ]}));
        let wants = [
            r#"keeping volume "fast" in memory"#,
            r#"enforcing the sizeLimit of volume "fast""#,
            r#"keeping volume "data" read-only"#,
        ];
        assert_eq!(host(1000).caveats(&pod), wants.map(|want| needs_cri(want).message));
    }

    #[test]
    fn an_image_alone_and_a_low_port_point_to_cri() {
        let pod = pod(json!({"containers": [
            {"name": "web", "image": "nginx"},
            {"name": "own", "command": ["serve"], "ports": [{"containerPort": 80}, {"containerPort": 8080}]},
        ]}));
        assert_eq!(
            host(1000).admit(&pod, pod.container(0)).unwrap_err().message,
            "the container has no command, and running the image \"nginx\" needs real containers: use --runtime cri"
        );
        assert_eq!(
            host(1000).caveats(&pod),
            ["binding the low port 80 in own needs real containers: use --runtime cri"]
        );
    }
}
