//! What a plain process cannot be given. A security setting that would not hold keeps the container
//! from starting; the other shortfalls are warnings.

use std::fs;

use flyball_runtime::{
    ContainerSecurity, ContainerSpec, Failure, Profile, SandboxSecurity, SandboxSpec, SeLinuxLabel, host,
};
use itertools::Itertools;
use rustix::process::{getegid, geteuid, getgroups};

/// The user that the agent runs as, and so every container.
pub struct HostUser {
    user: i64,
    group: i64,
    other_groups: Vec<i64>,
    lowest_port: u16,
    has_se_linux: bool,
}

impl HostUser {
    pub fn current() -> Self {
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

    /// Fails if the container cannot start. Otherwise returns whether it must be kept from gaining privileges.
    pub fn admit(&self, pod: &SandboxSpec, container: &ContainerSpec) -> Result<bool, Failure> {
        if container.command.is_empty() {
            let image = &container.image;
            return Err(Failure::needs_cri(format_args!(
                "the container has no command, and running the image {image:?}"
            )));
        }
        let (own, shared) = (&container.security, &pod.security);
        let others = [
            ("hostUsers", pod.namespaces.own_users),
            ("runtimeClassName", pod.runtime_class.is_some()),
            ("volumeDevices", !container.devices.is_empty()),
        ];
        let settings =
            self.identity(own, shared).into_iter().chain(self.confinement(own, shared)).chain(others);
        match settings.filter(|(_, is_unmet)| *is_unmet).map(|(setting, _)| setting).join(", ").as_str() {
            // An ordinary user's process has no capabilities to drop, as long as it cannot gain any.
            "" => Ok(own.no_new_privileges || !own.drop_capabilities.is_empty()),
            unmet => Err(Failure::needs_cri(format_args!("applying {unmet}"))),
        }
    }

    /// Each setting, and whether it asks for something that the agent's user is not.
    fn identity(&self, own: &ContainerSecurity, shared: &SandboxSecurity) -> [(&str, bool); 6] {
        let is_foreign = |group: &i64| *group != self.group && !self.other_groups.contains(group);
        let has_other_groups = self.other_groups.iter().any(|&group| group != self.group);
        [
            ("runAsUser", own.user.is_some_and(|user| user != self.user)),
            ("runAsGroup", own.group.is_some_and(|group| group != self.group)),
            ("runAsNonRoot", own.run_as_non_root && self.is_root()),
            ("fsGroup", shared.fs_group.is_some_and(|group| group != self.group)),
            ("supplementalGroups", shared.supplemental_groups.iter().any(is_foreign)),
            ("supplementalGroupsPolicy", shared.strict_groups && has_other_groups),
        ]
    }

    fn confinement(&self, own: &ContainerSecurity, shared: &SandboxSecurity) -> [(&str, bool); 7] {
        let unmet_capabilities = if self.is_root() { &own.drop_capabilities } else { &own.add_capabilities };
        let has_label = own.se_linux.as_ref().is_some_and(|label| *label != SeLinuxLabel::default());
        [
            ("privileged", own.privileged && !self.is_root()),
            ("capabilities", !unmet_capabilities.is_empty()),
            ("readOnlyRootFilesystem", own.read_only_root),
            ("seccompProfile", own.seccomp != Profile::Unconfined),
            ("appArmorProfile", own.needs_app_armor()),
            ("seLinuxOptions", self.has_se_linux && has_label),
            ("sysctls", !shared.sysctls.is_empty()),
        ]
    }

    pub fn caveats(&self, pod: &SandboxSpec, containers: &[ContainerSpec]) -> Vec<String> {
        let mut unmet = Vec::new();
        for container in containers.iter().filter(|container| !container.command.is_empty()) {
            let name = &container.id.container;
            for port in &container.ports {
                if port.container_port < self.lowest_port {
                    unmet.push(format!("binding the low port {} in {name}", port.container_port));
                }
                if let Some(host_port) = port.host_port.filter(|_| !pod.namespaces.host_network) {
                    unmet.push(format!("forwarding the hostPort {host_port} to {name}"));
                }
            }
            // The agent enforces a limit on storage itself, by eviction.
            if container.resources.limits.iter().any(|(resource, _)| resource != "ephemeral-storage") {
                unmet.push(format!("enforcing the resource limits of {name}"));
            }
        }
        unmet.into_iter().map(|what| Failure::needs_cri(what).message).collect()
    }

    fn is_root(&self) -> bool {
        self.user == 0
    }
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use flyball_node::pod::Pod;
    use serde_json::{Value, json};

    use super::*;

    fn host(user: i64) -> HostUser {
        HostUser { user, group: user, other_groups: Vec::new(), lowest_port: 1024, has_se_linux: false }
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
            let expected = expected.map_err(|unmet| Failure::needs_cri(format!("applying {unmet}")));
            assert_eq!(host(user).admit(&pod.sandbox_spec(""), &pod.container_spec(0, 0)), expected);
        }
    }

    #[test]
    fn an_image_alone_and_a_low_port_point_to_cri() {
        let pod = pod(json!({"containers": [
            {"name": "web", "image": "nginx"},
            {"name": "own", "command": ["serve"], "ports": [{"containerPort": 80}, {"containerPort": 8080}]},
        ]}));
        assert_eq!(
            host(1000).admit(&pod.sandbox_spec(""), &pod.container_spec(0, 0)).unwrap_err().message,
            "the container has no command, and running the image \"nginx\" needs real containers: use --runtime cri"
        );
        assert_eq!(
            host(1000).caveats(&pod.sandbox_spec(""), &pod.container_specs()),
            ["binding the low port 80 in own needs real containers: use --runtime cri"]
        );
    }
}
