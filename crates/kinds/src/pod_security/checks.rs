//! The checks of the `baseline` and `restricted` levels, in every version up to 1.34.
//!
//! A pod with `hostUsers: false` is judged like any other, as under 1.34's default feature gates.

use std::iter::once;

use flyball_api::well_known::SAFE_SYSCTLS;
use serde_json::Value;

use super::policy::{Level, Standard, Version};
use super::violations::{Findings, PodPart, Violations};
use crate::json::{self, at, items, text};
use crate::pod_spec::{APPARMOR_PREFIX, SECCOMP_POD, SECCOMP_PREFIX};

/// `None` if the pod, or pod template, meets the standard.
pub fn check(Standard { level, version }: Standard, pod: &Value) -> Option<Violations<'_>> {
    let pod = Pod { annotations: &pod["metadata"]["annotations"], spec: &pod["spec"], version };
    let failed = CHECKS.iter().filter(|check| check.applies(level, &pod)).filter_map(|check| {
        let mut found = Findings::default();
        (check.find)(&pod, &mut found);
        match found.problems() {
            0 => None,
            1 => Some((check.name, found)),
            _ => Some((check.plural, found)),
        }
    });
    Some(Violations(failed.collect())).filter(|violations| !violations.0.is_empty())
}

/// In the order in which Kubernetes reports them. The numbers are minor versions.
const CHECKS: [Check; 18] = [
    Check { plural: "forbidden AppArmor profiles", ..baseline("forbidden AppArmor profile", app_armor) },
    Check { replaced_since: Some(22), ..baseline("non-default capabilities", default_capabilities) },
    baseline("host namespaces", host_namespaces),
    Check { replaced_since: Some(0), ..baseline("hostPath volumes", host_path_volumes) },
    baseline("hostPort", host_ports),
    Check { since: 34, ..baseline("probe or lifecycle host", handler_hosts) },
    baseline("privileged", privileged),
    baseline("procMount", proc_mount),
    baseline("seLinuxOptions", se_linux),
    Check { replaced_since: Some(19), ..baseline("seccompProfile", seccomp_not_unconfined) },
    baseline("forbidden sysctls", sysctls),
    baseline("hostProcess", host_process),
    Check { is_linux_only: true, ..restricted(8, "allowPrivilegeEscalation != false", privilege_escalation) },
    Check { is_linux_only: true, ..restricted(22, "unrestricted capabilities", dropped_capabilities) },
    restricted(0, "restricted volume types", volume_types),
    restricted(0, "runAsNonRoot != true", run_as_non_root),
    restricted(23, "runAsUser=0", run_as_user),
    Check { is_linux_only: true, ..restricted(19, "seccompProfile", seccomp_confined) },
];

const WINDOWS_EXEMPT_SINCE: u64 = 25;
const SECCOMP_FIELDS_SINCE: u64 = 19;

const DEFAULT_CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// Each with the minor version that first allowed it.
const SE_LINUX_TYPES: [(&str, u64); 5] = [
    ("", 0),
    ("container_t", 0),
    ("container_init_t", 0),
    ("container_kvm_t", 0),
    ("container_engine_t", 31),
];

const RESTRICTED_VOLUME_TYPES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

type Find = for<'a> fn(&Pod<'a>, &mut Findings<'a>);

struct Check {
    name: &'static str,
    /// Its name when it has found several problems.
    plural: &'static str,
    level: Level,
    since: u64,
    /// From this version on, `restricted` has a stricter check in its place.
    replaced_since: Option<u64>,
    /// It asks for a field that a Windows pod may not have.
    is_linux_only: bool,
    find: Find,
}

const fn baseline(name: &'static str, find: Find) -> Check {
    Check {
        name,
        plural: name,
        level: Level::Baseline,
        since: 0,
        replaced_since: None,
        is_linux_only: false,
        find,
    }
}

const fn restricted(since: u64, name: &'static str, find: Find) -> Check {
    Check { level: Level::Restricted, since, ..baseline(name, find) }
}

impl Check {
    fn applies(&self, level: Level, pod: &Pod) -> bool {
        let is_replaced =
            level == Level::Restricted && self.replaced_since.is_some_and(|it| pod.is_since(it));
        let is_exempt =
            self.is_linux_only && pod.is_since(WINDOWS_EXEMPT_SINCE) && pod.spec["os"]["name"] == "windows";
        level >= self.level && pod.is_since(self.since) && !is_replaced && !is_exempt
    }
}

/// A pod, and the version by which it is judged.
struct Pod<'a> {
    annotations: &'a Value,
    spec: &'a Value,
    version: Version,
}

impl<'a> Pod<'a> {
    fn is_since(&self, minor: u64) -> bool {
        self.version >= Version::V1(minor)
    }

    fn allows(&self, list: &[(&str, u64)], name: &str) -> bool {
        list.iter().any(|&(allowed, since)| allowed == name && self.is_since(since))
    }

    fn containers(&self) -> impl Iterator<Item = (PodPart<'a>, &'a Value)> + use<'a> {
        json::containers(self.spec).map(|it| (PodPart::Container(text(&it["name"])), it))
    }

    fn volumes(&self) -> impl Iterator<Item = (PodPart<'a>, &'a Value)> + use<'a> {
        items(&self.spec["volumes"]).iter().map(|it| (PodPart::Volume(text(&it["name"])), it))
    }

    /// What the pod and its containers have set at `path` of their `securityContext`.
    fn settings(&self, path: &'static str) -> impl Iterator<Item = (PodPart<'a>, &'a Value)> + use<'a> {
        let holders = once((PodPart::Pod, self.spec)).chain(self.containers());
        let values = holders.map(move |(part, holder)| (part, at(&holder["securityContext"], path)));
        values.filter(|(_, value)| !value.is_null())
    }

    /// Finds each setting at `path` that `is_allowed` does not hold for.
    fn limit(&self, found: &mut Findings<'a>, path: &'static str, is_allowed: impl Fn(&Value) -> bool) {
        for (part, value) in self.settings(path).filter(|(_, value)| !is_allowed(value)) {
            found.add(part, format_args!("securityContext.{path} may not be {value}"));
        }
    }

    /// Like [`Self::limit`], and finds each container that neither has the setting nor inherits it.
    fn require(
        &self,
        found: &mut Findings<'a>,
        path: &'static str,
        is_allowed: fn(&Value) -> bool,
        wanted: &str,
    ) {
        self.limit(found, path, is_allowed);
        let is_unset = |holder: &Value| at(&holder["securityContext"], path).is_null();
        for (part, _) in self.containers().filter(|(_, it)| is_unset(it) && is_unset(self.spec)) {
            found.add(part, format_args!("set securityContext.{path} to {wanted}, here or in the pod"));
        }
    }

    fn limit_added_capabilities(&self, found: &mut Findings<'a>, allowed: &[&str]) {
        for (part, added) in self.settings("capabilities.add") {
            for capability in items(added).iter().filter(|it| !allowed.contains(&text(it))) {
                found.add(part, format_args!("securityContext.capabilities.add may not have {capability}"));
            }
        }
    }
}

fn is_confining_type(profile_type: &Value) -> bool {
    matches!(text(profile_type), "RuntimeDefault" | "Localhost")
}

fn is_confining_annotation(profile: &Value) -> bool {
    profile == "runtime/default" || text(profile).starts_with("localhost/")
}

fn app_armor<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "appArmorProfile.type", is_confining_type);
    for (key, profile) in pod.annotations.as_object().into_iter().flatten() {
        if key.starts_with(APPARMOR_PREFIX) && profile != "" && !is_confining_annotation(profile) {
            found.add(PodPart::Pod, format_args!("the annotation {key} may not be {profile}"));
        }
    }
}

fn default_capabilities<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit_added_capabilities(found, &DEFAULT_CAPABILITIES);
}

fn host_namespaces<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    for field in ["hostNetwork", "hostPID", "hostIPC"].into_iter().filter(|field| pod.spec[field] == true) {
        found.add(PodPart::Pod, format_args!("{field} may not be true"));
    }
}

fn host_path_volumes<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    for (part, _) in pod.volumes().filter(|(_, volume)| !volume["hostPath"].is_null()) {
        found.add(part, "the type hostPath is not allowed");
    }
}

fn host_ports<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    for (part, container) in pod.containers() {
        let ports = items(&container["ports"]).iter().filter_map(|port| port["hostPort"].as_i64());
        for port in ports.filter(|&port| port != 0) {
            found.add(part, format_args!("hostPort {port} is not allowed"));
        }
    }
}

fn handler_hosts<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    const HANDLERS: [&str; 5] =
        ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop"];
    for (part, container) in pod.containers() {
        for (handler, action) in itertools::iproduct!(HANDLERS, ["httpGet", "tcpSocket"]) {
            if !text(&at(container, handler)[action]["host"]).is_empty() {
                found.add(part, format_args!("{handler}.{action}.host may not be set"));
            }
        }
    }
}

fn privileged<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "privileged", |value| value == false);
}

fn proc_mount<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "procMount", |value| value == "Default");
}

fn se_linux<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "seLinuxOptions.type", |value| pod.allows(&SE_LINUX_TYPES, text(value)));
    pod.limit(found, "seLinuxOptions.user", |value| value == "");
    pod.limit(found, "seLinuxOptions.role", |value| value == "");
}

fn seccomp_not_unconfined<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    if pod.is_since(SECCOMP_FIELDS_SINCE) {
        return pod.limit(found, "seccompProfile.type", is_confining_type);
    }
    let of_containers = pod.containers().map(|(_, it)| format!("{SECCOMP_PREFIX}{}", text(&it["name"])));
    for key in once(SECCOMP_POD.to_owned()).chain(of_containers) {
        let profile = &pod.annotations[&key];
        if !profile.is_null() && profile != "docker/default" && !is_confining_annotation(profile) {
            found.add(PodPart::Pod, format_args!("the annotation {key} may not be {profile}"));
        }
    }
}

fn sysctls<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    let names = items(&pod.spec["securityContext"]["sysctls"]).iter().map(|sysctl| text(&sysctl["name"]));
    for name in names.filter(|name| !pod.allows(&SAFE_SYSCTLS, name)) {
        found.add(PodPart::Pod, format_args!("{name} may not be set"));
    }
}

fn host_process<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "windowsOptions.hostProcess", |value| value == false);
}

fn privilege_escalation<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    for (part, container) in pod.containers() {
        if container["securityContext"]["allowPrivilegeEscalation"] != false {
            found.add(part, "set securityContext.allowPrivilegeEscalation to false");
        }
    }
}

fn dropped_capabilities<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit_added_capabilities(found, &["NET_BIND_SERVICE"]);
    for (part, container) in pod.containers() {
        if !items(at(container, "securityContext.capabilities.drop")).iter().any(|it| it == "ALL") {
            found.add(part, r#"set securityContext.capabilities.drop to ["ALL"]"#);
        }
    }
}

fn volume_types<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    for (part, volume) in pod.volumes() {
        let types = volume.as_object().into_iter().flatten().map(|(field, _)| field.as_str());
        for type_ in types.filter(|it| *it != "name" && !RESTRICTED_VOLUME_TYPES.contains(it)) {
            found.add(part, format_args!("the type {type_} is not allowed"));
        }
    }
}

fn run_as_non_root<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.require(found, "runAsNonRoot", |value| value == true, "true");
}

fn run_as_user<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.limit(found, "runAsUser", |user| user != 0);
}

fn seccomp_confined<'a>(pod: &Pod<'a>, found: &mut Findings<'a>) {
    pod.require(found, "seccompProfile.type", is_confining_type, "RuntimeDefault or Localhost");
}
