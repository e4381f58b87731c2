//! Translates a pod into the descriptions that runtimes take.

use flyball_api::kinds::RestartPolicy;
use flyball_runtime::{
    ContainerSecurity, ContainerSpec, Namespaces, Profile, RecoveredPod, RunId, Sandbox, SandboxSecurity,
    SandboxSpec, SeLinuxLabel, StdioConfig,
};
use k8s_openapi::api::core::v1::{PodSecurityContext, SELinuxOptions, SecurityContext, Sysctl};

use super::{Container, Pod};

/// The priority of the class `system-node-critical`.
const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;

impl Pod {
    /// `domain` is the cluster's, such as `cluster.local`.
    pub fn sandbox_spec(&self, domain: &str) -> SandboxSpec {
        let (meta, spec, hostname) = (&self.metadata, &self.spec, self.hostname());
        let fqdn = spec
            .subdomain
            .as_ref()
            .map(|subdomain| format!("{hostname}.{subdomain}.{}.svc.{domain}", meta.namespace));
        let view = spec.view();
        let ports = view.lasting_containers().flat_map(|container| &container.ports);
        SandboxSpec {
            uid: meta.uid.clone(),
            key: meta.key(),
            labels: meta.labels.clone(),
            annotations: meta.annotations.clone(),
            runtime_class: spec.runtime_class_name.clone(),
            namespaces: Namespaces {
                host_network: spec.host_network,
                host_ipc: spec.host_ipc,
                host_pid: spec.host_pid,
                shared_pid: spec.share_process_namespace,
                own_users: spec.host_users == Some(false),
            },
            hostname: fqdn.clone().filter(|_| spec.set_hostname_as_fqdn).unwrap_or(hostname.into()),
            own_names: fqdn.into_iter().chain([hostname.into()]).collect(),
            host_aliases: spec.host_aliases.to_vec(),
            host_ports: ports.filter(|port| port.host_port.is_some()).cloned().collect(),
            qos_class: self.status.qos_class,
            is_node_critical: spec.priority >= NODE_CRITICAL_PRIORITY,
            resources: self.resources(),
            security: self.sandbox_security(),
        }
    }

    /// Without what needs other objects or the node: it has no variables, mounts or devices, and the references
    /// in its command are not expanded.
    pub fn container_spec(&self, index: usize, attempt: u32) -> ContainerSpec {
        let container = self.container(index);
        ContainerSpec {
            id: RunId { pod: self.metadata.uid.clone(), container: container.name.clone(), attempt },
            image: container.image.clone(),
            command: container.command.to_vec(),
            args: container.args.to_vec(),
            working_dir: container.working_dir.clone(),
            ports: container.ports.to_vec(),
            resources: container.resources.clone(),
            security: self.container_security(container),
            stdio: StdioConfig {
                stdin: container.stdin,
                stdin_once: container.stdin_once,
                tty: container.tty,
            },
            termination_message_path: container.termination_message_path.clone(),
            termination_message_policy: container.termination_message_policy,
            target_container: container.target_container_name.clone(),
            is_long_running: self.restart_policy(index) == RestartPolicy::Always,
            ..ContainerSpec::default()
        }
    }

    /// The spec of each container's first run.
    pub fn container_specs(&self) -> Vec<ContainerSpec> {
        (0..self.containers().count()).map(|index| self.container_spec(index, 0)).collect()
    }

    /// What the status says is on the node, if it says that the pod has a sandbox.
    pub fn as_reported(&self) -> Option<RecoveredPod> {
        let (uid, status) = (&self.metadata.uid, &self.status);
        let address = status.pod_ip.filter(|_| !status.is_finished())?;
        Some(RecoveredPod {
            uid: uid.clone(),
            key: self.metadata.key(),
            sandbox: Some(Sandbox { address, folder: None }),
            runs: status.containers().filter_map(|container| container.latest_run(uid)).collect(),
        })
    }

    fn security_context(&self) -> PodSecurityContext {
        self.spec.security_context.as_deref().cloned().unwrap_or_default()
    }

    fn sandbox_security(&self) -> SandboxSecurity {
        let shared = self.security_context();
        let mut contexts = self.containers().filter_map(|container| container.security_context.as_ref());
        SandboxSecurity {
            user: shared.run_as_user,
            group: shared.run_as_group,
            se_linux: shared.se_linux_options.map(se_linux_label),
            fs_group: shared.fs_group,
            supplemental_groups: shared.supplemental_groups.unwrap_or_default(),
            strict_groups: shared.supplemental_groups_policy.as_deref() == Some("Strict"),
            sysctls: shared.sysctls.into_iter().flatten().map(sysctl).collect(),
            privileged: contexts.any(|context| context.privileged == Some(true)),
        }
    }

    fn container_security(&self, container: &Container) -> ContainerSecurity {
        let own: SecurityContext = container.security_context.as_deref().cloned().unwrap_or_default();
        let (shared, capabilities) = (self.security_context(), own.capabilities.unwrap_or_default());
        let seccomp = own.seccomp_profile.or(shared.seccomp_profile);
        let app_armor = own.app_armor_profile.or(shared.app_armor_profile);
        ContainerSecurity {
            user: own.run_as_user.or(shared.run_as_user),
            group: own.run_as_group.or(shared.run_as_group),
            run_as_non_root: own.run_as_non_root.or(shared.run_as_non_root) == Some(true),
            privileged: own.privileged == Some(true),
            no_new_privileges: own.allow_privilege_escalation == Some(false),
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
            read_only_root: own.read_only_root_filesystem == Some(true),
            unmasked_proc: own.proc_mount.as_deref() == Some("Unmasked"),
            seccomp: seccomp.map(|it| profile(&it.type_, it.localhost_profile)).unwrap_or_default(),
            app_armor: app_armor.map(|it| profile(&it.type_, it.localhost_profile)),
            se_linux: own.se_linux_options.or(shared.se_linux_options).map(se_linux_label),
        }
    }
}

fn profile(type_: &str, localhost_profile: Option<String>) -> Profile {
    match type_ {
        "Unconfined" => Profile::Unconfined,
        "Localhost" => Profile::Localhost(localhost_profile.unwrap_or_default()),
        _ => Profile::RuntimeDefault,
    }
}

fn se_linux_label(SELinuxOptions { user, role, type_, level }: SELinuxOptions) -> SeLinuxLabel {
    let [user, role, type_, level] = [user, role, type_, level].map(Option::unwrap_or_default);
    SeLinuxLabel { user, role, type_, level }
}

/// A name may divide its parts with slashes, and a dot then belongs to a part. Runtimes take the reverse.
fn sysctl(Sysctl { name, value }: Sysctl) -> (String, String) {
    if name.matches(['.', '/']).next() != Some("/") {
        return (name, value);
    }
    (name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join("."), value)
}

#[cfg(test)]
mod tests {
    use flyball_api::Kind;
    use serde_json::{Value, json};

    use super::*;

    fn pod(spec: Value) -> Pod {
        Pod::decode(&json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": spec}).to_string())
            .unwrap()
    }

    #[test]
    fn a_containers_security_settings_override_the_pods() {
        let shared = json!({"runAsUser": 1, "runAsGroup": 2, "seccompProfile": {"type": "RuntimeDefault"}});
        let own = json!({"runAsUser": 3, "seccompProfile": {"type": "Localhost", "localhostProfile": "a"}});
        let pod = pod(json!({"securityContext": shared, "containers": [{}, {"securityContext": own}]}));
        let found =
            pod.container_specs().into_iter().map(|it| it.security).map(|it| (it.user, it.group, it.seccomp));
        assert_eq!(
            found.collect::<Vec<_>>(),
            [(Some(1), Some(2), Profile::RuntimeDefault), (Some(3), Some(2), Profile::Localhost("a".into()))]
        );
    }

    #[test]
    fn the_hostname_is_fully_qualified_only_on_request() {
        for (as_fqdn, hostname) in [(false, "web"), (true, "web.all.shop.svc.k")] {
            let spec = pod(json!({"subdomain": "all", "setHostnameAsFQDN": as_fqdn})).sandbox_spec("k");
            assert_eq!((&*spec.hostname, &*spec.own_names.join(" ")), (hostname, "web.all.shop.svc.k web"));
        }
    }
}
